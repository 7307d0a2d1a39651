"""A run's inputs, opened and checked against each other. None of it needs Paddle."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from gpt_static.checkpoint.manifest import SampleStream
from gpt_static.checkpoint.tensors import check_shapes
from gpt_static.config.layout import Layout, choose_layout
from gpt_static.config.model import ModelConfig
from gpt_static.config.profiler import ProfilerOptions, parse_profiler_options
from gpt_static.config.train import DEFAULT_SEQ_LEN, TrainConfig, parse_split
from gpt_static.data.mixture import Blends, Mixture, open_mixture
from gpt_static.errors import InputError
from gpt_static.interchange.origin import Origin, open_model
from gpt_static.model.families import build_model
from gpt_static.model.table import Model
from gpt_static.planning.fit import fit_layout
from gpt_static.tokenizer.loading import has_tokenizer, load_tokenizer
from gpt_static.tokenizer.spec import TokenizerSpec


@dataclass(frozen=True)
class RunInputs:
    config: TrainConfig
    origin: Origin
    model: Model
    layout: Layout
    data: Mixture
    splits: Blends
    stream: SampleStream
    tokenizer: TokenizerSpec | None
    profiler: ProfilerOptions | None

    @property
    def seq_len(self) -> int:
        return self.stream.max_seq_len


def open_origin(config: TrainConfig, workers: int | None) -> Origin:
    """The model, unless the flags ask for a layout that is impossible for it."""
    origin = open_model(config.model.model_name_or_path)
    choose_layout(origin.config, sequence_length(config, origin.config), config.parallel, config.batch, workers)
    return origin


def open_inputs(config: TrainConfig, workers: int | None, origin: Origin | None = None) -> RunInputs:
    origin = origin or open_model(config.model.model_name_or_path)
    seq_len = sequence_length(config, origin.config)
    layout = choose_layout(origin.config, seq_len, config.parallel, config.batch, workers)
    data = open_mixture(config.files.input_dir, config.files.blend)
    data.check_ids(origin.config.vocab_size)
    sizes = model_config(config, origin.config)
    model = build_model(sizes if data.eos_id is None else replace(sizes, eos_token_id=data.eos_id))
    if origin.weights is not None:
        check_shapes(origin.weights.shapes, model.shapes, config.model.model_name_or_path)
    weights = parse_split(config.files.split)
    shares = ",".join(f"{weight / sum(weights):.9g}" for weight in weights)
    splits = data.split(weights, seq_len, config.loop.seed)
    if epochs := config.loop.num_train_epochs:
        assert splits.train is not None
        steps = math.ceil(Fraction(str(epochs)) * splits.train.samples_per_epoch / layout.global_batch_size)
        config = replace(config, loop=replace(config.loop, max_steps=steps, num_train_epochs=None))
    return RunInputs(
        config,
        origin,
        model,
        fit_layout(config, model, seq_len, layout, workers),
        data,
        splits,
        SampleStream(data.fingerprint, shares, seq_len, config.loop.seed),
        _tokenizer(config, data, origin),
        _profiler(config),
    )


def sequence_length(config: TrainConfig, model: ModelConfig) -> int:
    seq_len = config.model.max_seq_len or min(DEFAULT_SEQ_LEN, model.max_position_embeddings)
    if seq_len > model.max_position_embeddings:
        raise InputError(
            f"--max_seq_len {seq_len} is longer than the model's {model.max_position_embeddings} positions. "
            "Lower it, or raise max_position_embeddings in a config.json."
        )
    return seq_len


def model_config(config: TrainConfig, model: ModelConfig) -> ModelConfig:
    """The model's own config, with the dropout that the flags ask for."""
    flags = config.model
    if flags.model_type and flags.model_type.split("-")[0] != model.model_type.split("-")[0]:
        raise InputError(
            f"--model_type is {flags.model_type}, but the model is a {model.model_type}. "
            "Drop the flag, name another model, or set model_type in its config.json."
        )
    hidden, attention = flags.hidden_dropout_prob, flags.attention_probs_dropout_prob
    if config.loop.check_accuracy:
        hidden = attention = 0.0
    return replace(
        model,
        model_type=flags.model_type or model.model_type,
        hidden_dropout_prob=model.hidden_dropout_prob if hidden is None else hidden,
        attention_probs_dropout_prob=model.attention_probs_dropout_prob if attention is None else attention,
    )


def _tokenizer(config: TrainConfig, data: Mixture, origin: Origin) -> TokenizerSpec | None:
    """The one that the flag names, or else the dataset's, or else the one that came with the model."""
    name, model = config.model.tokenizer_name_or_path, origin.config
    if name is None:
        if data.tokenizer is None and origin.folder and has_tokenizer(origin.folder):
            return load_tokenizer(str(origin.folder)).spec
        return data.tokenizer
    tokenizer = load_tokenizer(name)
    if tokenizer.vocab_size > model.vocab_size:
        raise InputError(
            f"--tokenizer_name_or_path {name} has {tokenizer.vocab_size} tokens, more than the model's vocabulary of "
            f"{model.vocab_size}. Name the tokenizer that made the dataset."
        )
    return tokenizer.spec


def _profiler(config: TrainConfig) -> ProfilerOptions | None:
    if config.loop.profiler_options is None:
        return None
    options = parse_profiler_options(config.loop.profiler_options)
    if options.steps[-1] > config.loop.max_steps:
        raise InputError(
            f"--profiler_options: batch_range {options.batch_range} ends after --max_steps {config.loop.max_steps}."
        )
    return options
