"""From windows of ids to the arrays of a micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpt_static.data import _index
from gpt_static.data.store import Ids
from gpt_static.errors import InputError

_SOURCE = "The dataset in --input_dir"
_TOKENS_A_READ = 1 << 16


@dataclass(frozen=True, eq=False)
class Batch:
    """Each array is [n, seq_len] and C-contiguous."""

    tokens: NDArray[np.int64]
    loss_mask: NDArray[np.float32]
    attention_mask: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    labels: NDArray[np.int64]

    def rows(self, start: int, stop: int) -> "Batch":
        return Batch(*(array[start:stop] for array in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Windows:
    """Many samples, at two or four bytes a token. A `Batch` takes 36, so it is made for a few rows at a time."""

    ids: NDArray[np.uint16] | NDArray[np.uint32]
    """[n, seq_len + 1]"""
    end_ids: Sequence[int]
    vocab_size: int
    counted: int
    """The rows from this one on are masked."""

    def rows(self, start: int, stop: int) -> Batch:
        batch = make_batch(self.ids[start:stop].astype(np.int64), self.end_ids, self.vocab_size)
        if stop > self.counted:
            batch.loss_mask[max(0, self.counted - start) :] = 0
        return batch


def read_narrow(
    read: Callable[[NDArray[np.int64]], NDArray[np.int64]], samples: range, seq_len: int, vocab_size: int
) -> NDArray[np.uint16] | NDArray[np.uint32]:
    """The windows that `read` gives for `samples`, checked, in the smallest type that holds the vocabulary."""
    ids = np.empty((len(samples), seq_len + 1), np.uint16 if vocab_size <= 1 << 16 else np.uint32)
    rows = max(1, _TOKENS_A_READ // seq_len)
    for row in range(0, len(samples), rows):
        part = samples[row : row + rows]
        wide = read(np.arange(part.start, part.stop))
        check_id_range(wide, vocab_size, _SOURCE)
        ids[row : row + rows] = wide
    return ids


def check_id_range(ids: Ids, vocab_size: int, source: str) -> None:
    """Refuse ids that have no row in the model's embedding."""
    if (smallest := int(ids.min(initial=0))) < 0:
        raise InputError(f"{source} holds the negative token id {smallest}, so it is damaged. Prepare it again.")
    if (largest := int(ids.max(initial=0))) >= vocab_size:
        raise InputError(
            f"{source} holds token id {largest}, but the model's vocabulary has only {vocab_size} entries. Prepare "
            f"the text with the model's tokenizer, or use a model whose vocab_size is at least {largest + 1}."
        )


def make_batch(windows: NDArray[np.int64], end_ids: Sequence[int], vocab_size: int) -> Batch:
    """`windows` is [n, seq_len + 1]. No loss is taken where the input token ends a text."""
    arrays = _index.batch_arrays(windows, end_ids[0] if end_ids else None, vocab_size)
    if arrays is None:
        check_id_range(windows, vocab_size, _SOURCE)
        raise AssertionError("The two checks of the ids disagree.")
    batch = Batch(*arrays)
    if len(end_ids) > 1:
        batch.loss_mask[np.isin(batch.tokens, end_ids)] = 0
    return batch
