"""The time and memory from a folder of sparse llm.c shards to the first batch, with 1,024 descriptors."""

import argparse
import resource
import sys
import tempfile
import time

import numpy as np

from gpt_static.data.mixture import open_mixture
from gpt_static.machine import peak_memory

VOCABULARY, SEQ_LEN, BATCH = 50_257, 1024, 512


def write_sparse(folder: str, shards: int, tokens: int) -> None:
    """The first is for validation. All ids are 0."""
    header = np.array([20240520, 1, tokens, *[0] * 253], "<i4").tobytes()
    for number in range(shards):
        with open(f"{folder}/web_{'train' if number else 'val'}_{number:06}.bin", "wb") as stream:
            stream.write(header)
            stream.truncate(len(header) + 2 * tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=int, default=100)
    parser.add_argument("--shards", type=int, default=500)
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with tempfile.TemporaryDirectory() as folder:
        write_sparse(folder, flags.shards, flags.gigabytes * 10**9 // 2 // flags.shards)
        memory, clock, cpu = peak_memory(), time.perf_counter(), time.process_time()
        mixture = open_mixture(folder)
        mixture.check_ids(VOCABULARY)
        train = mixture.split((949, 50, 1), SEQ_LEN, 0).train
        assert train and mixture.fingerprint
        train.windows(np.arange(BATCH))
        clock, cpu, grown = time.perf_counter() - clock, time.process_time() - cpu, (peak_memory() - memory) / 1e6
    print("| Shards | Tokens | Seconds | CPU seconds | Added peak MB |\n|---|---|---|---|---|")
    print(f"| {flags.shards:,} | {mixture.tokens:,} | {clock:.1f} | {cpu:.1f} | {grown:.0f} |")
    if cpu > 10 or grown > 100:
        sys.exit("Missed the target: at most 10 CPU seconds and 100 MB.")


if __name__ == "__main__":
    main()
