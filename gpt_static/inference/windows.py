"""Which tokens the model sees at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpt_static.data.store import Ids


class Window(NamedTuple):
    """The model reads `ids[start : stop - 1]`, and the last `scored` of `ids[start:stop]` are scored."""

    start: int
    stop: int
    scored: int


def sliding_windows(tokens: int, length: int, stride: int) -> Iterator[Window]:
    """Score every token but the first once. The model reads `length` tokens each time, if there are so many."""
    done = 1
    while done < tokens:
        stop = min(tokens, length + 1 if done == 1 else done + stride)
        yield Window(max(0, stop - length - 1), stop, stop - done)
        done = stop


def common_length(first: Ids, second: Ids) -> int:
    """How many ids the two begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length
