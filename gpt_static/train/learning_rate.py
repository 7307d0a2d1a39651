"""The learning rate as a function of the step."""

import math

from gpt_static.config.train import OptimizerOptions


def learning_rate(options: OptimizerOptions, max_steps: int, step: int) -> float:
    """The rate of `step`, counted from 1: a linear warm-up, a half cosine, and then the floor."""
    if options.lr_decay_style == "none":
        return options.max_lr
    decay_steps = options.decay_steps or max_steps
    warmup = options.warmup_rate * decay_steps if options.warmup_steps is None else options.warmup_steps
    if step <= warmup:
        return options.max_lr * step / warmup
    if step >= decay_steps:
        return options.min_lr
    remaining = (1 + math.cos(math.pi * (step - warmup) / (decay_steps - warmup))) / 2
    return options.min_lr + remaining * (options.max_lr - options.min_lr)
