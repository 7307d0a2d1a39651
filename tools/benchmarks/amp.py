"""Time our bfloat16 step beside our fp32 one, and beside compiled PyTorch under autocast. They take turns."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from harness import SHAPES, cpu_name, our_command, speedup, started, take_turns, write_inputs

LEVELS = ("O1", "O2")


def compare(name: str, folder: Path, flags: argparse.Namespace) -> None:
    shape = SHAPES[name]
    write_inputs(shape, folder)
    commands = {"fp32": our_command(shape, folder, folder / "fp32")}
    commands |= {level: our_command(shape, folder, folder / level, use_amp=1, amp_level=level) for level in LEVELS}
    if not flags.without_peer:
        script = Path(__file__).with_name("torch_gpt.py")
        commands["PyTorch"] = [sys.executable, str(script), name, "--compiled", "--autocast"]
    with started(commands) as trainers:
        times = take_turns(trainers, flags.rounds, flags.seconds)
    print(f"{shape}:", ", ".join(f"{each} {1000 * statistics.median(turns):.0f} ms" for each, turns in times.items()))
    for level in LEVELS:
        ratios = [f"{speedup(times[level], times[other])} {other}'s speed" for other in times if other not in LEVELS]
        print(f"  {level}: {', '.join(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["small", "base"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="The least length of a turn.")
    parser.add_argument("--without_peer", action="store_true", help="Without bfloat16 hardware, it takes very long.")
    flags = parser.parse_args()
    print(cpu_name())
    for name in flags.shapes:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), flags)


if __name__ == "__main__":
    main()
