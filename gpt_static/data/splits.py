"""Cutting a dataset into its training, validation and test parts."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from gpt_static.data.samples import Samples
from gpt_static.data.store import TokenStore
from gpt_static.errors import InputError

_PARTS = ("training", "validation", "test")


@dataclass(frozen=True)
class Splits:
    """A part whose weight is 0 is None. `notes` are lines for the log."""

    train: Samples | None
    valid: Samples | None
    test: Samples | None
    notes: tuple[str, ...]


def cut_points(weights: tuple[float, float, float], size: int) -> list[int]:
    """Four boundaries from 0 to `size`. As in PaddleNLP, the first part absorbs the rounding of the others."""
    counts = [round(weight / sum(weights) * size) for weight in weights]
    first = next(part for part, weight in enumerate(weights) if weight > 0)
    counts[first] += size - sum(counts)
    return [max(point, 0) for point in accumulate(counts, initial=0)]


def split_store(store: TokenStore, weights: tuple[float, float, float], seq_len: int, seed: int) -> Splits:
    """Cut at documents or, where that leaves a wanted part without a sample, at token positions."""
    flag = "--split " + ",".join(f"{weight:g}" for weight in weights)
    if min(weights) < 0 or not 0 < sum(weights) < float("inf"):
        raise InputError(f"{flag} needs finite weights of 0 or more, and one above 0.")

    def first_too_small(parts: list[TokenStore]) -> int | None:
        return next((i for i, part in enumerate(parts) if weights[i] > 0 and part.tokens <= seq_len), None)

    notes: tuple[str, ...] = ()
    parts = [store.document_range(*span) for span in pairwise(cut_points(weights, store.documents))]
    if (small := first_too_small(parts)) is not None:
        notes = (f"{flag} cuts at token positions: whole documents leave the {_PARTS[small]} part without a sample.",)
        parts = [store.token_range(*span) for span in pairwise(cut_points(weights, store.tokens))]
    if (small := first_too_small(parts)) is not None:
        fix = "Lower --max_seq_len or use more text"
        if store.tokens > seq_len:
            fix = "Raise that part's weight, set it to 0 to turn the part off, lower --max_seq_len or use more text"
        raise InputError(
            f"{flag} gives the {_PARTS[small]} part {parts[small].tokens:,} of the dataset's {store.tokens:,} tokens, "
            f"but one sample takes {seq_len + 1:,}. {fix}."
        )
    train, valid, test = (Samples(part, seq_len, seed) if weights[i] > 0 else None for i, part in enumerate(parts))
    return Splits(train, valid, test, notes)
