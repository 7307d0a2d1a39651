"""A picture of a run: its loss, learning rate and throughput, step by step."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from gpt_static.errors import InputError
from gpt_static.files import atomic_file
from gpt_static.inspection.run import records_of

_BLUE, _ORANGE = "#2a6fb5", "#d9700f"


def plot_run(folder: Path, path: Path) -> None:
    figure = draw_run(folder)
    try:
        with atomic_file(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=100)
    except OSError as error:
        raise InputError(f"Cannot write --plot {path}: {error.strerror}.") from None


def draw_run(folder: Path) -> Figure:
    training, validation = records_of(folder, "train"), records_of(folder, "valid")
    if not training:
        raise InputError(f"{folder} has no record of a training step, so there is nothing to plot.")
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    loss, rate, speed = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    _panel(loss, "Loss", training, "loss")
    _panel(rate, "Learning rate", training, "learning_rate")
    _panel(speed, "Tokens a second", training, "tokens_per_second")
    if validation:
        loss.plot(*_series(validation, "loss"), "o", color=_ORANGE, markersize=5, label="validation")
        loss.legend(frameon=False)
    for axes in (rate, speed):
        axes.update_datalim([(training[0]["step"], 0)])
        axes.set_ylim(bottom=0)
    return figure


def _panel(axes: Axes, title: str, records: list[dict[str, object]], key: str) -> None:
    axes.plot(
        *_series(records, key), color=_BLUE, linewidth=1, marker="." if len(records) < 30 else "", label="training"
    )
    axes.set_title(title, loc="left")
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.9")


def _series(records: list[dict[str, object]], key: str) -> NDArray[np.float64]:
    """[2, records]: steps and values. A value that is no number leaves a gap."""
    values = [value if isinstance(value := record.get(key), int | float) else np.nan for record in records]
    return np.array([[record["step"] for record in records], values], np.float64)
