"""The time from a folder of token files to the first batch, at ten times the files, with 1,024 descriptors."""

import argparse
import resource
import sys
import tempfile
import time

import numpy as np

from gpt_static.data.mixture import open_mixture

VOCABULARY = 50_000


def write_files(folder: str, count: int) -> None:
    """Each of another size, so that their weights differ."""
    random = np.random.default_rng(0)
    for number in range(count):
        lens = random.integers(20, 100, 40, np.int32)
        np.save(f"{folder}/{number}_ids.npy", random.integers(0, VOCABULARY, lens.sum(), np.uint16))
        np.savez(f"{folder}/{number}_idx.npz", lens=lens)


def time_start(folder: str) -> tuple[float, float]:
    """Seconds on the clock and of the CPU. Imports and building the model, which would flatter the ratio, are out."""
    clock, cpu = time.perf_counter(), time.process_time()
    mixture = open_mixture(folder)
    mixture.check_ids(VOCABULARY)
    train = mixture.split((8, 1, 1), 16, 0).train
    assert train and mixture.fingerprint
    train.windows(np.arange(64))
    return time.perf_counter() - clock, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    print("| Datasets | Seconds | CPU seconds |\n|---|---|---|")
    times = []
    for count in (flags.datasets, 10 * flags.datasets):
        with tempfile.TemporaryDirectory() as folder:
            write_files(folder, count)
            clock, cpu = min(time_start(folder) for _ in range(flags.rounds))
        print(f"| {count:,} | {clock:.2f} | {cpu:.2f} |")
        times.append(cpu)
    print(f"Ten times the files take {times[1] / times[0]:.1f} times the CPU time.")
    if times[1] > 12 * times[0]:
        sys.exit("Missed the target: at most 12 times.")


if __name__ == "__main__":
    main()
