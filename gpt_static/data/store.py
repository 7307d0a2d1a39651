"""Token ids and document boundaries, whichever file format they came from."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt_static.data.mapped import MappedIds

Ids = NDArray[np.integer[Any]]

# Fingerprints are stored in datasets and checkpoints, so these two may never change.
_BLOCK_TOKENS = 1 << 16
_FINGERPRINT_BLOCKS = 256


def block_spans(tokens: int, at_most: int) -> list[tuple[int, int]]:
    """All the tokens in blocks or, if that takes more than `at_most`, blocks spread evenly from first to last."""
    if tokens <= at_most * _BLOCK_TOKENS:
        starts = list(range(0, tokens, _BLOCK_TOKENS))
    else:
        starts = [(tokens - _BLOCK_TOKENS) * block // (at_most - 1) for block in range(at_most)]
    return [(start, start + _BLOCK_TOKENS) for start in starts]


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Document d is `ids[bounds[d] : bounds[d + 1]]`. `ids` is usually a mapped file: never read it whole.

    A .bin file may hold its ids as whole floating-point numbers.
    """

    source: Ids | MappedIds
    bounds: NDArray[np.int64]
    mask: "TokenStore | None" = None
    """The whole dataset's loss mask, with a byte in the place of each id."""

    @property
    def ids(self) -> Ids:
        return self.source.array() if isinstance(self.source, MappedIds) else self.source

    @property
    def trained(self) -> Ids | None:
        """For each of `ids`, 0 if no loss is taken on it. None if there is no mask."""
        return self.mask.ids if self.mask else None

    def release(self) -> None:
        """Keep no file open between reads, here or in any range of this store."""
        if isinstance(self.source, MappedIds):
            self.source.release()
        if self.mask:
            self.mask.release()

    @property
    def documents(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def document_range(self, begin: int, end: int) -> "TokenStore":
        return TokenStore(self.source, self.bounds[begin : end + 1], self.mask)

    def token_range(self, begin: int, end: int) -> "TokenStore":
        """`ids[begin:end]`, with the documents at its edges cut short."""
        inside = self.bounds[np.searchsorted(self.bounds, begin, "right") : np.searchsorted(self.bounds, end)]
        return TokenStore(self.source, np.concatenate(([begin], inside, [end])), self.mask)

    def blocks(self, at_most: int) -> Iterator[Ids]:
        ids = self.ids
        return (ids[start:stop] for start, stop in block_spans(len(ids), at_most))

    def fingerprint(self) -> str:
        """A hash of every boundary and a bounded share of the ids. The file format and id width play no part."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.bounds, "<i8").data)
        for block in self.blocks(_FINGERPRINT_BLOCKS):
            digest.update(block.astype("<u4").data)
        return digest.hexdigest()[:32]
