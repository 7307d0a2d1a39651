"""Sizes, flags and advice, as text."""

import shlex
from collections.abc import Mapping

from gpt_static.config.train import BatchOptions
from gpt_static.planning.memory import USABLE_SHARE, peak_memory
from gpt_static.planning.search import MOST_DEVICES, choices, on_more_devices
from gpt_static.planning.workload import Workload


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f}"


def as_flags(flags: Mapping[str, object]) -> str:
    words = []
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, tuple) else () if value is True else (value,))]
    return shlex.join(words)


def what_would_fit(workload: Workload, devices: int, batch: BatchOptions, capacity: float) -> str:
    """For when no layout of `devices` does, though some are valid."""
    least = min(peak_memory(workload, choice).total for choice in choices(workload, devices, batch))
    advice = f"The leanest layout of {devices} device(s) needs {gigabytes(least / USABLE_SHARE)} GB on each."
    if larger := on_more_devices(workload, devices, batch, capacity):
        count, flags = larger.choice.layout.workers, as_flags(larger.choice.flags())
        return f"{advice} On {count} devices of {gigabytes(capacity)} GB, this fits: {flags}"
    return f"{advice} Doubling them, up to {MOST_DEVICES}, does not help. Use larger ones, or a lower --max_seq_len."
