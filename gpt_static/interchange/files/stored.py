"""A tensor in another toolkit's file: where its bytes lie. Nothing is read, or mapped, before it is asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt_static.checkpoint.dtypes import STORAGE, widened
from gpt_static.errors import InputError

_BAND_VALUES = 1 << 22


@dataclass(frozen=True)
class Span:
    path: Path
    offset: int
    length: int
    as_text: bool = False
    """Pickle's protocol 2 spells each byte as a Latin-1 character, in UTF-8."""

    def read(self, first: int, count: int) -> NDArray[np.uint8]:
        try:
            if self.as_text:
                text = np.fromfile(self.path, np.uint8, self.length, offset=self.offset).tobytes().decode()
                content = np.frombuffer(text.encode("latin-1"), np.uint8)[first : first + count].copy()
            else:
                content = np.fromfile(self.path, np.uint8, count, offset=self.offset + first)
        except (OSError, UnicodeError) as error:
            raise InputError(f"{self.path} is missing or damaged: {error}.") from None
        if content.size != count:
            raise InputError(f"{self.path} is cut off. Copy it again.")
        return content


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: str
    shape: tuple[int, ...]
    span: Span
    column_major: bool = False

    def __post_init__(self) -> None:
        if len(self.shape) > 8 or any(type(length) is not int or length < 0 for length in self.shape):
            raise InputError(f"{self.span.path} is damaged: {self.name} has no valid shape.")
        if self.dtype in STORAGE:
            size = math.prod(self.shape) * np.dtype(STORAGE[self.dtype]).itemsize
            if not size <= self.span.length <= size * (1 + self.span.as_text):
                raise InputError(f"{self.span.path} is cut off or damaged: {self.name} does not fit its shape.")

    def check_dtype(self) -> None:
        if self.dtype not in STORAGE:
            raise InputError(f"{self.span.path}: {self.name} is {self.dtype}, but only {', '.join(STORAGE)} are read.")

    def rows(self, first: int, last: int) -> NDArray[np.float32]:
        """Rows `first` to `last` (exclusive), widened to fp32, which loses nothing."""
        self.check_dtype()
        storage = np.dtype(STORAGE[self.dtype])
        row = math.prod(self.shape[1:]) * storage.itemsize
        if self.column_major:
            values = self.span.read(0, self.shape[0] * row).view(storage).reshape(self.shape, order="F")[first:last]
        else:
            values = self.span.read(first * row, (last - first) * row).view(storage)
        return widened(values.reshape(last - first, *self.shape[1:]))

    def equals(self, other: "Stored") -> bool:
        return self.shape == other.shape and all(
            self.rows(*band).tobytes() == other.rows(*band).tobytes() for band in bands(self.shape)
        )


def bands(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Runs of rows that cover a tensor, each of about 16 MB."""
    step = max(1, _BAND_VALUES // math.prod(shape[1:]))
    return ((first, min(first + step, shape[0])) for first in range(0, shape[0], step))
