"""A picture of a run: its loss, learning rate and throughput, step by step."""

from array import array
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from gpt_static.errors import InputError
from gpt_static.files import atomic_file
from gpt_static.inspection.run import records_of
from gpt_static.train.report.metrics import is_number

_BLUE, _ORANGE = "#2a6fb5", "#d9700f"
_KEYS = {"train": ("step", "loss", "learning_rate", "tokens_per_second"), "valid": ("step", "loss")}
_MOST_STRETCHES = 2000


def plot_run(folder: Path, path: Path) -> None:
    figure = draw_run(folder)
    try:
        with atomic_file(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=100)
    except OSError as error:
        raise InputError(f"Cannot write --plot {path}: {error.strerror}.") from None


def draw_run(folder: Path) -> Figure:
    columns = _columns(folder)
    (steps, losses, rates, speeds), validation = columns["train"], columns["valid"]
    if not steps.size:
        raise InputError(f"{folder} has no record of a training step, so there is nothing to plot.")
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    loss, rate, speed = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    _panel(loss, "Loss", steps, losses)
    _panel(rate, "Learning rate", steps, rates)
    _panel(speed, "Tokens a second", steps, speeds)
    if validation.size:
        loss.plot(*_outline(*validation), "o", color=_ORANGE, markersize=5, label="validation")
        loss.legend(frameon=False)
    for axes in (rate, speed):
        axes.update_datalim([(steps[0], 0)])
        axes.set_ylim(bottom=0)
    return figure


def _panel(axes: Axes, title: str, steps: NDArray[np.float64], values: NDArray[np.float64]) -> None:
    axes.plot(
        *_outline(steps, values), color=_BLUE, linewidth=1, marker="." if len(steps) < 30 else "", label="training"
    )
    axes.set_title(title, loc="left")
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.9")


def _columns(folder: Path) -> dict[str, NDArray[np.float64]]:
    """Of each split, [keys, records]. A value that is no number leaves a gap."""
    rows = {split: array("d") for split in _KEYS}
    for record in records_of(folder):
        if keys := _KEYS.get(record["split"]):
            rows[record["split"]].extend([value if is_number(value := record.get(key, "")) else np.nan for key in keys])
    return {split: np.frombuffer(rows[split]).reshape(-1, len(keys)).T for split, keys in _KEYS.items()}


def _outline(steps: NDArray[np.float64], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """[2, points]: the ends, and the lowest and highest point of each stretch, so that no spike is lost."""
    chosen = {0, len(steps) - 1}
    length = -(-len(steps) // _MOST_STRETCHES)
    for first in range(0, len(steps), length):
        order = np.argsort(stretch := values[first : first + length])  # Gaps come last.
        numbers = np.count_nonzero(~np.isnan(stretch))
        chosen |= {first + int(order[0]), first + int(order[numbers - 1])}
    points = sorted(chosen)
    return np.array([steps[points], values[points]])
