"""Two workers on a core each, against one worker on one core and against PyTorch's DDP. They take turns."""

import argparse
import os
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from harness import SHAPES, our_command, speedup, started, write_inputs

SHAPE, MICRO_BATCHES = "small-dropout", 8
DEGREES = ("dp", "sharding", "mp", "pp")


def commands(folder: Path, cores: list[int]) -> dict[str, list[str]]:
    shape = SHAPES[SHAPE]
    write_inputs(shape, folder)

    def ours(name: str, micro_batches: int = MICRO_BATCHES, **degrees: int) -> list[str]:
        return our_command(shape, folder, folder / name, global_batch_size=micro_batches * shape.batch, **degrees)

    def pinned(core: int, command: list[str]) -> list[str]:
        return ["taskset", "-c", str(core), *command]

    # Two runs that never talk, with half the work each, show what the machine's second core is worth.
    quiet, heard = (shlex.join(pinned(core, ours(f"half{core}", MICRO_BATCHES // 2))) for core in cores)
    ddp = [str(Path(__file__).with_name("torch_gpt.py")), SHAPE, "--workers=2", f"--micro_batches={MICRO_BATCHES // 2}"]
    return {
        "one worker": pinned(cores[0], ours("one")),
        "two independent halves": ["sh", "-c", f"{quiet} >/dev/null & {heard}"],
        **{f"{axis}2": ours(axis, **{f"{axis}_degree": 2}) for axis in DEGREES},
        "PyTorch DDP": [sys.executable, *ddp],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as folder, started(commands(Path(folder), cores)) as trainers:
        turns = [{name: trainer.turn(0, at_least=1) for name, trainer in trainers.items()} for _ in range(rounds)]
    times = {name: [turn[name] for turn in turns] for name in trainers}
    print("| Layout | s a step | Against one worker |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {statistics.median(seconds):.2f} | {speedup(seconds, times['one worker'])} |")
    print(f"dp2 against PyTorch DDP: {speedup(times['dp2'], times['PyTorch DDP'])}")


if __name__ == "__main__":
    main()
