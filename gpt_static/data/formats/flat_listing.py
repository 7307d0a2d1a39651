"""Which files make up a flat dataset, and which of them are for validation."""

import glob
import os
import re
from collections.abc import Iterable, Sequence

from gpt_static.errors import InputError

SUFFIXES = (".bin", ".ds", ".npy")
MOST_SHARDS = 100_000
_BESIDE_AN_INDEXED_BIN = (".idx", ".meta.npz", ".lsm")
_OF_A_MODEL = re.compile(r"(pytorch_model.*|training_args)\.bin")
_PARTS = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
}


def is_indexed_bin(path: str) -> bool:
    return any(os.path.lexists(path.removesuffix(".bin") + end) for end in _BESIDE_AN_INDEXED_BIN)


def is_flat(path: str) -> bool:
    """Whether this is a file of ids that belongs to no indexed dataset, whole or damaged."""
    suffix = os.path.splitext(path)[1]
    if suffix.lower() not in SUFFIXES or path.endswith("_ids.npy") or _OF_A_MODEL.fullmatch(os.path.basename(path)):
        return False
    if suffix == ".bin" and is_indexed_bin(path):
        return False
    return os.path.lexists(path) and not os.path.isdir(path)  # A shard whose link is broken must be missed aloud.


def files_in(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if not name.startswith(".")]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None


def find(name: str) -> list[str]:
    """The flat files of a folder, the one that a path names with or without its suffix, or those of a pattern."""
    if os.path.isdir(name):
        paths = list(filter(is_flat, files_in(name)))
    elif not (paths := list(filter(is_flat, [name, *(name + suffix for suffix in SUFFIXES)]))):
        try:
            paths = list(filter(is_flat, glob.glob(name, recursive=True)))
        except ValueError:  # A character that no file's name can have.
            return []
    if len(paths) > MOST_SHARDS:
        raise InputError(
            f"{name} has {len(paths):,} flat token files, and the limit is {MOST_SHARDS:,}. Join them into larger ones."
        )
    return sorted(paths, key=_in_number_order)


def part_of(path: str) -> str | None:
    """By the last word in the file's name that names one."""
    words = re.findall("[a-z]+", os.path.basename(path).lower())
    return next((_PARTS[word] for word in reversed(words) if word in _PARTS), None)


def by_part(name: str) -> tuple[dict[str, list[str]], list[str]]:
    """The files of `train`, and of any of `valid` and `test`; and lines for the log."""
    paths, notes = find(name), []
    named = {path: part_of(path) for path in paths}
    if os.path.isdir(name) and "train" in named.values() and None in named.values():
        notes.append(left_out([path for path in paths if not named[path]], "beside files that are named for training"))
        paths = [path for path in paths if named[path]]
    parts: dict[str, list[str]] = {}
    for path in paths:
        parts.setdefault(named[path] or "train", []).append(path)
    if "train" not in parts:
        if len(parts) > 1:
            raise InputError(f"{name} has validation and test files, but none for training. Name those of one kind.")
        parts = {"train": paths}
    return {part: parts[part] for part in ("train", "valid", "test") if part in parts}, notes


def left_out(paths: Iterable[str], where: str) -> str:
    return f"Left out, {where}: {shown(sorted(paths))}. To use such files, name them in --input_dir."


def shown(paths: Sequence[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")


def _in_number_order(path: str) -> tuple[list[str | int], str]:
    """So that shard 10 follows shard 9. Checkpoints rely on this order."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split("([0-9]+)", path))], path
