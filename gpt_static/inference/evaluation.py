"""From the flags of `gpt-static evaluate` to a score."""

import math
from collections.abc import Callable, Iterator

from gpt_static.config.evaluate import EvaluateConfig
from gpt_static.errors import InputError, RunError
from gpt_static.inference import material
from gpt_static.inference.pretrained import Pretrained
from gpt_static.inference.scoring import Score, score_passages, score_windows
from gpt_static.inference.windows import sliding_windows


def evaluate(config: EvaluateConfig, progress: Callable[[int, int], None]) -> Score:
    """`progress` is told how many tokens have been scored, and how many will be."""
    options = config.model
    model = Pretrained(
        config.name_or_path,
        options.tokenizer,
        options.device,
        options.plugins,
        options.dtype,
        allow_mismatch=config.allow_tokenizer_mismatch,
    )
    scores, tokens = _scores(model, config)
    total = Score()
    for score in scores:
        total += score
        if not math.isfinite(total.loss):
            raise RunError(
                f"The loss is {total.loss}, so the model's weights have diverged. Use an earlier checkpoint."
            )
        progress(total.tokens, tokens)
    return total


def _scores(model: Pretrained, config: EvaluateConfig) -> tuple[Iterator[Score], int]:
    positions = model.config.max_position_embeddings
    length = config.max_seq_len or positions
    if length > positions:
        raise InputError(f"--max_seq_len is {length}, but the model has only {positions} positions. Lower it.")
    if config.last_word is not None:
        passages = material.last_word_passages(config.last_word, config, model.tokenizer, length)
        tokens = sum(passage.answer for passage in passages)
        return score_passages(model.start(), passages, model.tokenizer.vocab_size), tokens
    stride = config.stride or max(1, length // 2)
    if stride > length:
        raise InputError(f"--stride is {stride}, which would skip tokens. It may be at most the window's {length}.")
    if config.input_dir is not None:
        source = f"--input_dir {config.input_dir}"
        ids = material.dataset_ids(config.input_dir, model, config.allow_tokenizer_mismatch)
    else:
        source, ids = f"--text {config.text}", material.text_ids(str(config.text), config, model)
    if len(ids) < 2:
        raise InputError(f"{source} holds fewer than two tokens, so there is nothing to predict. Use more text.")
    if config.max_tokens is not None:
        ids = ids[: config.max_tokens + 1]
    return score_windows(model.start(), ids, sliding_windows(len(ids), length, stride)), len(ids) - 1
