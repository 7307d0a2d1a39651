"""Time the sample index beside fast-dataindex's, the start on a huge dataset, and reading's share of a step.

fast-dataindex needs NumPy 1, so give it an environment of its own:
    python -m venv .venv-peer && .venv-peer/bin/pip install fast-dataindex==0.1.2
    python tools/benchmarks/index.py --peer_python .venv-peer/bin/python
"""

import argparse
import contextlib
import re
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import SHAPES, Trainer, our_command, speedup, write_inputs

from gpt_static.data import _index

SEQ_LEN = 1024
# One epoch's shuffle and index, as PaddleNLP builds them, for each line of input. Its shuffle of samples is left out.
PEER = """
import sys, time, numpy as np
from fast_dataindex import helpers
lens = np.load(sys.argv[1])
tokens = int(lens.sum(dtype=np.int64))
for line in sys.stdin:
    start = time.perf_counter()
    order = np.arange(len(lens), dtype=np.int32)
    np.random.RandomState(int(line)).shuffle(order)
    shuffled = time.perf_counter()
    helpers.build_sample_idx(lens, order, int(sys.argv[2]), 1, tokens)
    print("seconds", time.perf_counter() - shuffled, time.perf_counter() - start, flush=True)
"""


def compare_index(folder: Path, peer_python: str, documents: int, rounds: int) -> None:
    lens = np.random.default_rng(0).lognormal(6, 1, documents).astype(np.int32) + 1
    np.save(folder / "lens.npy", lens)
    bounds = np.concatenate(([0], np.cumsum(lens, dtype=np.int64)))
    ours, theirs = [], []
    command = [peer_python, "-c", PEER, str(folder / "lens.npy"), str(SEQ_LEN)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        for seed in range(rounds):
            print(seed, file=peer.stdin, flush=True)
            answer = next((line for line in peer.stdout if line.startswith("seconds")), None)
            if answer is None:
                raise SystemExit(f"{peer_python} cannot run fast-dataindex: see --help.")
            theirs.append([float(word) for word in answer.split()[1:]])
            start = time.perf_counter()
            order = _index.shuffled(documents, seed)
            shuffled = time.perf_counter()
            _index.Stream(bounds, order)
            ours.append([time.perf_counter() - shuffled, time.perf_counter() - start])
    for column, name in enumerate(("Index alone", "Shuffle and index")):
        own, other = [row[column] for row in ours], [row[column] for row in theirs]
        print(
            f"{name}, {documents:,} documents of {bounds[-1]:,} tokens: {statistics.median(own):.2f} s against "
            f"{statistics.median(other):.2f} s, {speedup(own, other)}"
        )


def time_start(folder: Path, documents: int, tokens: int) -> None:
    """The .bin is sparse, so this leaves out a disk's time for the blocks that are checked."""
    length, data = tokens // documents, folder / "data"
    data.mkdir()
    with (data / "huge.bin").open("wb") as stream:
        stream.truncate(2 * length * documents)
    with (data / "huge.idx").open("wb") as stream:
        stream.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, documents, documents + 1))
        stream.write(np.full(documents, length, np.int32).data)
        stream.write(np.arange(0, 2 * length * documents, 2 * length).data)
        stream.write(np.arange(documents + 1).data)
    command = our_command(SHAPES["tiny"], folder, folder / "huge_run", input_dir=data)
    with contextlib.closing(Trainer(command)) as trainer:
        print(
            f"First step on {length * documents:,} tokens in {documents:,} documents: "
            f"{trainer.seconds_to_first_step:.1f} s, peak {trainer.peak_bytes() / 1e6:.0f} MB"
        )


def time_reading(folder: Path, steps: int = 120, warm_up: int = 20) -> None:
    command = our_command(SHAPES["tiny"], folder, folder / "run", max_steps=steps)
    log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    costs = re.findall(r"avg_reader_cost: ([\d.]+) sec, avg_batch_cost: ([\d.]+)", log)
    for average in (np.mean, np.median):
        reading, step = 1000 * average(np.array(costs[warm_up:], float), axis=0)
        print(f"Reading at {SHAPES['tiny']}, {average.__name__}: {reading:.3f} of {step:.1f} ms, {reading / step:.2%}")


def main() -> None:
    parts = ["index", "start", "reading"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peer_python", help="A Python that imports fast_dataindex.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--huge_documents", type=int, default=10**8, help="Documents in the 100 billion tokens.")
    flags = parser.parse_args()
    if "index" in flags.parts and not flags.peer_python:
        parser.error("the index part needs --peer_python")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(SHAPES["tiny"], folder)
        if "index" in flags.parts:
            compare_index(folder, flags.peer_python, 20_000_000, flags.rounds)
        if "reading" in flags.parts:
            time_reading(folder)
        if "start" in flags.parts:
            time_start(folder, flags.huge_documents, 10**11)


if __name__ == "__main__":
    main()
