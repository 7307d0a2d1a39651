"""Token ids in a file that may change, or be one of more than a process can keep open."""

import mmap
import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpt_static.errors import InputError

_FIX = "Restore the file and resume; write new token files under another prefix."


class MappedIds:
    """`count` ids from byte `offset` on. Any thread may call `array`: it changes nothing here."""

    def __init__(self, path: Path, dtype: np.dtype[Any], offset: int, count: int) -> None:
        self._path, self._dtype, self._offset, self._count = os.path.abspath(path), dtype, offset, count
        with open(self._path, "rb", 0) as file:
            status = os.fstat(file.fileno())
            self._size, self._inode, self._modified = status.st_size, status.st_ino, status.st_mtime_ns
            self._kept: NDArray[Any] | None = np.memmap(file, dtype, "r", offset, count)

    def release(self) -> None:
        """Give up the descriptor and the mapping. From here on, each `array` has its own for as long as it lives."""
        self._kept = None

    def array(self) -> NDArray[Any]:
        """Ask anew for each read: touching a mapped page that the file has lost kills the process with SIGBUS."""
        try:
            if (kept := self._kept) is None:
                return self._map_again()
            self._check_size(cast(mmap.mmap, kept.base).size())
            return kept
        except OSError as error:
            raise InputError(f"Cannot read {self._path} any more: {error.strerror}. {_FIX}") from None

    def _map_again(self) -> NDArray[Any]:
        with open(self._path, "rb", 0) as file:
            status = os.fstat(file.fileno())
            self._check_size(status.st_size)
            # Either may change alone: `touch` keeps files from being purged, and some mounts renumber theirs.
            if status.st_size != self._size or (status.st_ino != self._inode and status.st_mtime_ns != self._modified):
                raise InputError(f"{self._path} was replaced while in use. {_FIX}")
            return np.memmap(file, self._dtype, "r", self._offset, self._count)

    def _check_size(self, size: int) -> None:
        if size < self._size:
            raise InputError(
                f"{self._path} was cut short while in use, from {self._size:,} bytes to {size:,}: most likely "
                f"something is copying or writing over it. {_FIX}"
            )
