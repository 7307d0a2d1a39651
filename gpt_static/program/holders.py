"""What a step is fed: the five data holders, and a seed for each dropout site."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt_static.backend import ops
from gpt_static.backend.graph import Graph, Value

DATA_HOLDERS = {
    "tokens": "int64",
    "loss_mask": "float32",
    "attention_mask": "int64",  # All ones, and read by no op: attention is causal.
    "position_ids": "int64",
    "labels": "int64",
}


@dataclass(frozen=True)
class DropoutSite:
    name: str
    per_shard: bool
    flash: bool

    @property
    def holder(self) -> str:
        return f"{self.name}@seed"


class Holders:
    def __init__(self, graph: Graph, batch_size: int, seq_len: int, *, dropout: bool) -> None:
        self.seq_len = seq_len
        self.sites: dict[DropoutSite, None] = {}
        self._graph = graph
        self._dropout = dropout
        self._data = {name: graph.data(name, (batch_size, seq_len), dtype) for name, dtype in DATA_HOLDERS.items()}

    def ids(self, name: str) -> Value:
        batch_size, seq_len = self._data[name].shape
        return ops.reshape(self._data[name], [batch_size * seq_len])

    def column(self, name: str) -> Value:
        """A data holder as [tokens, 1]."""
        batch_size, seq_len = self._data[name].shape
        return ops.reshape(self._data[name], [batch_size * seq_len, 1])

    def seed(self, site: str, *, per_shard: bool, flash: bool = False) -> Value | None:
        if not self._dropout:
            return None
        entry = DropoutSite(site, per_shard, flash)
        self.sites[entry] = None
        return self._graph.data(entry.holder, [2 if flash else 1], "int64" if flash else "int32", on_host=True)


def dropout_seeds(
    sites: Sequence[DropoutSite], seed: int, step: int, micro_batch: int, shard: int
) -> dict[str, NDArray[Any]]:
    """The seeds of one micro-batch, numbered within the global batch. No generator state is carried."""
    if not sites:
        return {}
    keys = [f"{seed} {step} {micro_batch} {site.name} {shard * site.per_shard}".encode() for site in sites]
    bits = np.frombuffer(b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys), "<u8")
    flash = np.stack([bits >> 1, 0 * bits], axis=1).astype(np.int64)  # seed, offset
    plain = (bits % (2**31 - 1) + 1).astype(np.int32)[:, None]  # Paddle takes 0 to mean "any seed".
    return {site.holder: (flash if site.flash else plain)[index] for index, site in enumerate(sites)}
