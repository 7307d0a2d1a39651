"""Train tiny models through the real command on each layout, and compare them with a reference."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt_static.checkpoint.boxes import Box
from gpt_static.config.options import to_arguments
from gpt_static.config.train import OptimizerOptions, train_config
from gpt_static.data.batches import make_batch
from gpt_static.errors import RunError
from gpt_static.files import write_json
from gpt_static.model.family import Family
from gpt_static.optim.optimizer import Optimizer
from gpt_static.registry import Registry, load_plugins
from gpt_static.selfcheck.reference import ReferenceAdamW
from gpt_static.selfcheck.reference_gpt import ReferenceGPT
from gpt_static.selfcheck.reference_llama import ReferenceLlama
from gpt_static.train.inputs import RunInputs, open_inputs
from gpt_static.train.learning_rate import learning_rate
from gpt_static.train.report.metrics import METRICS, read_metrics

_Flags = Mapping[str, Any]
_Curve = list[tuple[float, float]]
"""The loss and gradient norm of each step."""

_REFERENCES = {reference.model_type: reference for reference in (ReferenceGPT, ReferenceLlama)}
_FIRST, _SECOND = _REFERENCES
_SIZES = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
_SIZES |= {"intermediate_size": 64, "max_position_embeddings": 16, "eos_token_id": 60}
_IF_IT_HAS_THEM = {"initializer_range": 0.1, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 100.0}
_SETTINGS = {"split": "1", "micro_batch_size": 2, "global_batch_size": 16, "max_steps": 5, "max_lr": 3e-3}
_TIMEOUT_SECONDS = 600

CASES: tuple[_Flags, ...] = (
    {},
    {"use_recompute": True},
    {"use_amp": True},
    {"use_amp": True, "amp_level": "O2", "amp_dtype": "float16", "scale_loss": 1024},
    {"model_type": _SECOND},
    {"model_type": _SECOND, "use_amp": True, "amp_level": "O2"},
    {"dp_degree": 2},
    *({"sharding_degree": 2, "sharding_stage": level} for level in (1, 2, 3)),
    {"pp_degree": 2},
    {"pp_degree": 2, "virtual_pp_degree": 2},
    {"mp_degree": 2},
    {"mp_degree": 2, "sequence_parallel": True},
    {"mp_degree": 2, "use_amp": True, "amp_level": "O2"},
    {"pp_degree": 2, "mp_degree": 2},
    {"model_type": _SECOND, "pp_degree": 2, "virtual_pp_degree": 2, "mp_degree": 2, "sequence_parallel": True},
    {"dp_degree": 2, "sharding_degree": 2},
    {"dp_degree": 2, "pp_degree": 2, "mp_degree": 2, "use_recompute": True},
    {"sharding_degree": 2, "sharding_stage": 3, "pp_degree": 2, "mp_degree": 2, "use_recompute": True},
)
"""Held against the float64 references."""

_AGAINST_ONE_WORKER: tuple[_Flags, ...] = (
    {"use_recompute": True, "micro_batch_size": 16},
    {"sharding_degree": 2, "sharding_stage": 3},
    {"pp_degree": 2},
    {"mp_degree": 2},
    {"mp_degree": 2, "sequence_parallel": True},
)
"""For each family and optimizer that has no such reference."""


@dataclass(frozen=True)
class Outcome:
    flags: _Flags
    loss_error: float = math.inf
    norm_error: float = math.inf
    """The largest relative errors over the steps."""
    failure: str = ""

    @property
    def passed(self) -> bool:
        loss, norm = (2e-2, 5e-2) if self.flags.get("use_amp") else (1e-5, 1e-4)
        return self.loss_error <= loss and self.norm_error <= norm


def check_layouts(device: str, workers: int, plugins: Sequence[str] = ()) -> Iterator[Outcome]:
    """With `plugins`, only what they register is checked."""
    registry = load_plugins(plugins)
    with tempfile.TemporaryDirectory() as scratch:
        _write_inputs(Path(scratch), registry)
        common = {"input_dir": scratch, "device": device, "plugins": plugins, "check_accuracy": True}
        common |= {**_SETTINGS, "grad_clip": 0.5, "weight_decay": 0.1}

        def flags_of(case: _Flags) -> _Flags:
            model = Path(scratch, "models", case.get("model_type", _FIRST))
            return {**common, **case, "model_name_or_path": model, "output_dir": tempfile.mkdtemp(dir=scratch)}

        def fitting(cases: Sequence[_Flags]) -> list[_Flags]:
            axes = ("dp", "sharding", "pp", "mp")
            return [case for case in cases if math.prod(case.get(f"{axis}_degree", 1) for axis in axes) <= workers]

        for case in () if plugins else fitting(CASES):
            alone = {"model_type": case.get("model_type", _FIRST)}
            yield _compare(case, flags_of(case), _reference_curve(open_inputs(train_config(flags_of(alone)), None)))
        for subject in _without_reference(registry):
            try:
                expected = _train(flags_of(subject))
            except RunError as error:
                yield Outcome(subject, failure=str(error))
                continue
            for case in fitting(_AGAINST_ONE_WORKER):
                yield _compare({**subject, **case}, flags_of({**subject, **case}), expected)


def _without_reference(registry: Registry) -> list[_Flags]:
    families, optimizers = registry.of(Family), registry.of(Optimizer)  # type: ignore[type-abstract]
    if registry.plugins:
        own: list[_Flags] = [{"model_type": name} for name, kind in families.items() if registry.plugin_of(kind)]
        return own + [{"optimizer": name} for name, kind in optimizers.items() if registry.plugin_of(kind)] or [{}]
    others: list[_Flags] = [{"model_type": name} for name in families if name.split("-")[0] not in _REFERENCES]
    return others + [{"optimizer": name} for name in optimizers if name != OptimizerOptions.optimizer]


def _write_inputs(folder: Path, registry: Registry) -> None:
    """Short documents, so that micro-batches have different numbers of unmasked tokens."""
    for name, family in registry.of(Family).items():  # type: ignore[type-abstract]
        own = {key: value for key, value in _IF_IT_HAS_THEM.items() if key in family.__dataclass_fields__}
        (folder / "models" / name).mkdir(parents=True)
        write_json(folder / "models" / name / "config.json", {"model_type": name, **_SIZES, **own})
    random = np.random.default_rng(0)
    documents = [np.append(random.integers(0, 60, random.integers(1, 20)), 60) for _ in range(200)]
    np.save(folder / "check_ids.npy", np.concatenate(documents).astype(np.uint16))
    np.savez(folder / "check_idx.npz", lens=np.array([len(document) for document in documents], np.int32))


def _reference_curve(inputs: RunInputs) -> _Curve:
    options, loop, size = inputs.config.optimizer, inputs.config.loop, inputs.layout.global_batch_size
    config, samples = inputs.model.config, inputs.splits.train
    weights = {name: each.initial(loop.seed, Box.whole(each.shape)) for name, each in inputs.model.parameters.items()}
    model = _REFERENCES[config.model_type](config, weights)
    adam, curve = ReferenceAdamW(model.weights, options), []
    assert samples is not None
    for done in range(loop.max_steps):
        batch = make_batch(samples.windows(done * size + np.arange(size)), inputs.end_ids, config.vocab_size)
        loss, gradients = model.loss_and_gradients(batch.tokens, batch.labels, batch.loss_mask)
        curve.append((loss, adam.update(gradients, learning_rate(options, loop.max_steps, done + 1, size))))
    return curve


def _compare(case: _Flags, flags: _Flags, expected: _Curve) -> Outcome:
    try:
        found = _train(flags)
    except RunError as error:
        return Outcome(case, failure=str(error))
    if len(found) != len(expected):
        return Outcome(case, failure=f"It took {len(found)} steps, not {len(expected)}.")
    loss_error, norm_error = np.abs(np.array(found, np.float64) / np.array(expected, np.float64) - 1).max(axis=0)
    return Outcome(case, loss_error, norm_error)


def _train(flags: _Flags) -> _Curve:
    command = [sys.executable, "-m", "gpt_static", "train", *to_arguments(train_config(flags))]
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}  # TF32 would round fp32 products to 10 bits.
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise RunError(f"It did not finish in {_TIMEOUT_SECONDS} s.") from None
    if done.returncode:
        raise RunError(done.stderr[-2000:])
    records = (record for _, record in read_metrics(Path(flags["output_dir"], METRICS)) if record)
    return [(record["loss"], record["grad_norm"]) for record in records]
