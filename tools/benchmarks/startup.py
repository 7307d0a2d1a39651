"""Time from the command to the end of the first step, by the model's depth. The depths take turns."""

import argparse
import statistics
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from harness import SHAPES, Trainer, cpu_name, our_command, write_inputs

# Thin layers, so that the time is that of the programs and not of the weights.
SHAPE = replace(SHAPES["tiny"], hidden=64, seq_len=32, batch=2, dropout=0.1)


def start(layers: int) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    shape = replace(SHAPE, layers=layers)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(shape, folder)
        with closing(Trainer(our_command(shape, folder, folder / "run"))) as trainer:
            return trainer.seconds_to_first_step, trainer.peak_bytes() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[12, 96, 960])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    depths = sorted(set(flags.layers))
    print(f"{cpu_name()}\n", flush=True)
    rounds = [{layers: start(layers) for layers in depths} for _ in range(flags.rounds)]
    times = {layers: [turns[layers][0] for turns in rounds] for layers in depths}
    medians = {layers: statistics.median(times[layers]) for layers in depths}
    print("| Shape | Seconds | ms for each layer more than the row above | Peak MB |\n|---|---|---|---|")
    for above, layers in zip([0, *depths], depths, strict=False):
        cells = [
            str(replace(SHAPE, layers=layers)),
            f"{medians[layers]:.1f} ({min(times[layers]):.1f} to {max(times[layers]):.1f})",
            f"{1000 * (medians[layers] - medians[above]) / (layers - above):.0f}" if above else "",
            f"{max(turns[layers][1] for turns in rounds):.0f}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
