"""Time and peak memory at each level of recomputation. They take turns."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import cpu_name, our_command, speedup, started, take_turns, write_inputs
from memory import ACTIVATION_HEAVY as SHAPE

LEVELS = ("core_attn", "full_attn", "full")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu_kernels", default="true", help="With false, attention is not flash attention.")
    flags = parser.parse_args()
    variants: dict[str, dict[str, str]] = {"none": {}}
    variants |= {level: {"use_recompute": "1", "recompute_granularity": level} for level in LEVELS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(SHAPE, folder)
        commands = {
            name: our_command(SHAPE, folder, folder / name, cpu_kernels=flags.cpu_kernels, **own)
            for name, own in variants.items()
        }
        with started(commands) as trainers:
            times = take_turns(trainers, flags.rounds, 1.0)
            peaks = {name: trainer.peak_bytes() / 1e6 for name, trainer in trainers.items()}
    print(f"{cpu_name()}. {SHAPE}\n\n| Level | ms a step | Against none | Peak MB | MB saved |\n|---|---|---|---|---|")
    for name, turns in times.items():
        time = f"{1000 * statistics.median(turns):.0f} | {speedup(times['none'], turns)}"
        print(f"| {name} | {time} | {peaks[name]:.0f} | {peaks['none'] - peaks[name]:.0f} |")


if __name__ == "__main__":
    main()
