"""From windows of ids to the five arrays that a program is fed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpt_static.data import _index
from gpt_static.data.store import Ids
from gpt_static.errors import InputError


@dataclass(frozen=True, eq=False)
class Batch:
    """Each array is [n, seq_len] and C-contiguous."""

    tokens: NDArray[np.int64]
    loss_mask: NDArray[np.float32]
    attention_mask: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    labels: NDArray[np.int64]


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
        check_id_range(windows, vocab_size, "The dataset in --input_dir")
        raise AssertionError("The two checks of the ids disagree.")
    batch = Batch(*arrays)
    if len(end_ids) > 1:
        batch.loss_mask[np.isin(batch.tokens, end_ids)] = 0
    return batch
