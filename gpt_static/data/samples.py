"""The endless, shuffled sequence of samples over one part of a dataset."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from gpt_static.data import _index
from gpt_static.data.store import TokenStore


class Samples:
    """Windows of `seq_len + 1` tokens. Sample i depends on the data, `seq_len`, the seed and i, and nothing else."""

    def __init__(self, store: TokenStore, seq_len: int, seed: int) -> None:
        self.tokens = store.tokens
        self.documents = store.documents
        self.samples_per_epoch = (store.tokens - 1) // seq_len
        self._store = store
        self._seq_len = seq_len
        self._seed = seed
        self._latest: tuple[int, _index.Stream] | None = None

    def windows(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """[n] sample numbers, each 0 or more, to [n, seq_len + 1] ids."""
        epochs, places = np.divmod(indices, self.samples_per_epoch)
        if (epochs < 0).any():
            raise IndexError("Samples are numbered from 0.")
        windows = np.empty((len(indices), self._seq_len + 1), np.int64)
        for epoch in sorted(set(epochs.tolist())):
            rows = epochs == epoch
            samples = _index.permute(places[rows], self.samples_per_epoch, self._key("samples", epoch))
            windows[rows] = self._stream(epoch).gather(self._store.ids, samples * self._seq_len, self._seq_len + 1)
        return windows

    def _stream(self, epoch: int) -> _index.Stream:
        # Training only moves forward, so one epoch's index is all that is worth keeping.
        latest = self._latest
        if latest is None or latest[0] != epoch:
            order = _index.shuffled(self.documents, self._key("documents", epoch))
            latest = self._latest = (epoch, _index.Stream(self._store.bounds, order))
        return latest[1]

    def _key(self, purpose: str, epoch: int) -> int:
        return int.from_bytes(hashlib.sha256(f"{purpose} {self._seed} {epoch}".encode()).digest()[:8], "little")
