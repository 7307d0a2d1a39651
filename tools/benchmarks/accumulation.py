"""Time a token and peak memory with many micro-batches a step, against few. They take turns."""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import SHAPES, cpu_name, our_command, speedup, started, take_turns, write_inputs

# Small micro-batches, so that what each costs beside its arithmetic shows.
SHAPE = replace(SHAPES["tiny"], batch=1, dropout=0.1)
LAYOUTS = {"single": {}, "pp2": {"pp_degree": 2}, "interleaved": {"pp_degree": 2, "virtual_pp_degree": 2}}


def compare(layout: str, few: int, many: int, folder: Path, rounds: int, seconds: float) -> str:
    write_inputs(SHAPE, folder)
    samples = {"few": few * SHAPE.batch, "many": many * SHAPE.batch}
    commands = {
        name: our_command(SHAPE, folder, folder / name, global_batch_size=size, **LAYOUTS[layout])
        for name, size in samples.items()
    }
    with started(commands) as trainers:
        steps = take_turns(trainers, rounds, seconds)
        peaks = {name: trainer.peak_bytes() / 1e6 for name, trainer in trainers.items()}
    times = {name: [1e6 * step / (size * SHAPE.seq_len) for step in steps[name]] for name, size in samples.items()}
    cells = [
        layout,
        " / ".join(f"{statistics.median(turns):.1f}" for turns in times.values()),
        speedup(times["few"], times["many"]),
        " / ".join(f"{peak:.0f}" for peak in peaks.values()),
        f"{peaks['many'] / peaks['few']:.2f}x",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--micro_batches", nargs=2, type=int, default=[8, 400], metavar=("FEW", "MANY"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="The least length of a turn.")
    flags = parser.parse_args()
    few, many = flags.micro_batches
    print(f"{cpu_name()}. {SHAPE}\n")
    print(f"| Layout | Microseconds a token: {few} / {many} | Ratio | Peak MB: {few} / {many} | Ratio |")
    print("|---|---|---|---|---|", flush=True)
    for layout in flags.layouts:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(layout, few, many, Path(folder), flags.rounds, flags.seconds), flush=True)


if __name__ == "__main__":
    main()
