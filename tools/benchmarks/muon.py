"""Time a step with Muon beside one with AdamW. They take turns."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import SHAPES, cpu_name, our_command, speedup, started, take_turns, write_inputs


def compare(name: str, folder: Path, flags: argparse.Namespace) -> str:
    shape = SHAPES[name]
    write_inputs(shape, folder)
    commands = {each: our_command(shape, folder, folder / each, optimizer=each) for each in ("adamw", "muon")}
    with started(commands) as trainers:
        times = take_turns(trainers, flags.rounds, flags.seconds)
        peaks = " / ".join(f"{each.peak_bytes() / 1e6:.0f}" for each in trainers.values())
    steps = " / ".join(f"{1000 * statistics.median(turns):.1f}" for turns in times.values())
    return f"| {shape} | {steps} | {speedup(times['adamw'], times['muon'])} | {peaks} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["tiny", "small", "base"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="The least length of a turn.")
    flags = parser.parse_args()
    print(cpu_name())
    print("| Shape | ms a step: AdamW / Muon | Muon takes | Peak MB: AdamW / Muon |\n|---|---|---|---|")
    for name in flags.shapes:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(name, Path(folder), flags), flush=True)


if __name__ == "__main__":
    main()
