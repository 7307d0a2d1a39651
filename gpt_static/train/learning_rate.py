"""The learning rate as a function of the step."""

import math

from gpt_static.config.train import OptimizerOptions


def learning_rate(options: OptimizerOptions, max_steps: int, step: int, batch_size: int) -> float:
    """The rate of `step`, counted from 1, at a global batch of `batch_size`."""
    return _scheduled(options, max_steps, step) * (batch_size / (options.lr_reference_batch_size or batch_size))


def _scheduled(options: OptimizerOptions, max_steps: int, step: int) -> float:
    """A linear warm-up, perhaps a plateau, the decay, and then the floor."""
    style, decay_steps = options.lr_decay_style, options.decay_steps or max_steps
    if style == "none":
        return options.max_lr
    warmup = options.warmup_rate * decay_steps if options.warmup_steps is None else options.warmup_steps
    if step <= warmup:
        return options.max_lr * step / warmup
    start = max(warmup, decay_steps * (1 - options.wsd_decay_rate)) if style == "wsd" else warmup
    if style == "constant" or step <= start:
        return options.max_lr
    if step >= decay_steps:
        return options.min_lr
    done = (step - start) / (decay_steps - start)
    remaining = (1 + math.cos(math.pi * done)) / 2 if style == "cosine" else 1 - done
    return options.min_lr + remaining * (options.max_lr - options.min_lr)
