"""The learning rate as a function of the step."""

import math

from gpt_static.checkpoint.manifest import Schedule
from gpt_static.config.train import OptimizerOptions

JUMP = 0.1
"""The share of the larger of two rates by which they must differ for a warning."""


def learning_rate(options: OptimizerOptions, max_steps: int, step: int, batch_size: int) -> float:
    """The rate of `step`, counted from 1, at a global batch of `batch_size`."""
    return _scheduled(options, max_steps, step) * (batch_size / (options.lr_reference_batch_size or batch_size))


def schedule_at(options: OptimizerOptions, max_steps: int, step: int) -> Schedule:
    return Schedule(_scheduled(options, max_steps, step), options.decay_steps or max_steps)


def jump_warning(options: OptimizerOptions, max_steps: int, step: int, before: Schedule) -> str | None:
    """For a run that goes on after `step`. Both schedules are read at that step, so that a steep one is no jump."""
    now, following = schedule_at(options, max_steps, step), _scheduled(options, max_steps, step + 1)
    if any(math.isclose(before.rate, rate, rel_tol=JUMP) for rate in (now.rate, following)):
        return None
    jump = f"The learning rate jumps from {before.rate:.3g} at step {step} to {following:.3g} at step {step + 1}"
    if not math.isclose(before.rate, _scheduled(options, before.decay_steps, step), rel_tol=JUMP):
        return f"{jump}, because the flags of its schedule have changed."
    return (
        f"{jump}, because --decay_steps, which follows --max_steps unless it is given, was {before.decay_steps} and is "
        f"now {now.decay_steps}. To keep the old schedule, pass --decay_steps {before.decay_steps}."
    )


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
