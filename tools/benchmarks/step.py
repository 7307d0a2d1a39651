"""Time our training step beside eager and compiled PyTorch. They take turns; nothing else should be running."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from harness import SHAPES, cpu_name, our_command, speedup, started, take_turns, write_inputs


def compare(name: str, folder: Path, rounds: int, seconds: float) -> str:
    shape = SHAPES[name]
    write_inputs(shape, folder)
    eager = [sys.executable, str(Path(__file__).with_name("torch_gpt.py")), name]
    commands = {"ours": our_command(shape, folder, folder / "run"), "eager": eager, "compiled": [*eager, "--compiled"]}
    with started(commands) as trainers:
        times = take_turns(trainers, rounds, seconds)
        peaks = {name: trainers[name].peak_bytes() / 1e6 for name in commands}
        first_step = trainers["ours"].seconds_to_first_step
    medians = {name: statistics.median(times[name]) for name in commands}
    rival = min(("eager", "compiled"), key=medians.__getitem__)
    cells = [
        str(shape),
        " / ".join(f"{1000 * median:.1f}" for median in medians.values()),
        speedup(times["ours"], times[rival]),
        " / ".join(f"{peak:.0f}" for peak in peaks.values()),
        f"{first_step:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="The least length of a turn.")
    flags = parser.parse_args()
    print(cpu_name())
    print("| Shape | ms: ours / eager / compiled | Against the faster | Peak MB | First step, s |")
    print("|---|---|---|---|---|", flush=True)
    for name in flags.shapes:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(name, Path(folder), flags.rounds, flags.seconds), flush=True)


if __name__ == "__main__":
    main()
