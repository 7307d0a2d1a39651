"""Flat token files, laid out as their writers do."""

import gzip
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SUFFIXES = {"nanogpt": ".bin", "llmc": ".bin", "datatrove": ".ds", "olmo": ".npy", "numpy": ".npy"}


def llmc_header(tokens: int, width: int) -> bytes:
    return np.array([*{2: (20240520, 1), 4: (20240801, 7)}[width], tokens, *[0] * 253], "<i4").tobytes()


def write_file(stem: Path, writer: str, ids: NDArray[Any], ends: Sequence[int] | None = None) -> Path:
    """`ends` are the documents', for the writers that list them. By default there is one."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    path, ends = Path(f"{stem}{SUFFIXES[writer]}"), [len(ids)] if ends is None else ends
    if writer == "numpy":
        np.save(path, ids)
    else:
        path.write_bytes((llmc_header(len(ids), ids.itemsize) if writer == "llmc" else b"") + ids.tobytes())
    if writer == "datatrove":
        np.array(ends, "<u8").tofile(f"{path}.index")
        Path(f"{path}.metadata").write_text(f"gpt2|{ids.itemsize}\n{len(ids)}\n{len(ids)} T")
    if writer == "olmo":
        rows = (f"{start},{end},id,source.jsonl,1\r\n" for start, end in pairwise([0, *ends]))
        Path(f"{stem}.csv.gz").write_bytes(gzip.compress("".join(rows).encode(), mtime=0))
    return path


def write_shards(folder: Path, writer: str, ids: NDArray[Any], cuts: Sequence[int] = (), part: str = "train") -> Path:
    for number, shard in enumerate(np.split(ids, cuts)):
        write_file(folder / f"web_{part}_{number}", writer, shard)
    return folder
