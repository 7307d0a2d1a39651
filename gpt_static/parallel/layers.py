"""The layers that models are written in. They hide collectives, precision and dropout seeds.

Activations are [tokens, features], where tokens is the micro-batch's samples times their length.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from gpt_static.backend import collectives, ops
from gpt_static.backend.collectives import Ring
from gpt_static.backend.device import Device
from gpt_static.backend.graph import Value, dtype_of
from gpt_static.parallel.strategy import Precision


class Inputs(Protocol):
    """The data holders of one micro-batch."""

    seq_len: int
    """-1 where there is one sample, whose length changes from run to run. The number of tokens is then -1 too."""

    def ids(self, name: str) -> Value:
        """`tokens` or `position_ids`, as [tokens]."""

    def seed(self, site: str, *, per_shard: bool, flash: bool = False) -> Value | None:
        """The seed of a dropout site, or None where dropout is off. `per_shard`: it differs across the model ring."""


class Past(Protocol):
    """The keys and values of tokens that earlier runs saw."""

    def attend(self, q: Value, k: Value, v: Value) -> Value:
        """Add `k` and `v` to a cache of this call's own, and attend over it. All are [1, seq, heads, head_size]."""


@dataclass(frozen=True)
class Layers:
    weights: Mapping[str, Value]
    inputs: Inputs
    ring: Ring
    precision: Precision
    device: Device
    past: Past | None = None

    def words(self, name: str) -> Value:
        """Embed the tokens. Each rank has some rows of the table."""
        found = collectives.embedding(self.weights[f"{name}.weight"], self.inputs.ids("tokens"), self.ring)
        return self._stream(collectives.all_reduce(found, self.ring))

    def positions(self, name: str) -> Value:
        return self._stream(ops.embedding(self.weights[f"{name}.weight"], self.inputs.ids("position_ids")))

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        return ops.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], epsilon)

    def gelu(self, x: Value) -> Value:
        return ops.gelu(x)

    def column(self, x: Value, name: str) -> Value:
        """A linear layer of which each rank computes some output features."""
        return self._biased(ops.matmul(self._spread(x), self.weights[f"{name}.weight"]), name)

    def row(self, x: Value, name: str) -> Value:
        """A linear layer that reads each rank's features, and gives all ranks the whole output."""
        partial = ops.matmul(x, self.weights[f"{name}.weight"])
        return self._biased(collectives.all_reduce(partial, self.ring), name)

    def logits(self, x: Value, name: str) -> Value:
        """Score this rank's rows of an embedding table."""
        table = ops.cast(self.weights[f"{name}.weight"], self.precision.compute)
        return ops.cast(ops.matmul(self._spread(x), table, transpose_y=True), "float32")

    def attention(self, qkv: Value, site: str, head_size: int, dropout: float, query_scale: float = 1.0) -> Value:
        """Causal self-attention over this rank's heads. The features of `qkv` run: head, q/k/v, place in the head."""
        tokens, heads = qkv.shape[0], qkv.shape[1] // (3 * head_size)
        packed = ops.reshape(qkv, [tokens // self.inputs.seq_len, self.inputs.seq_len, heads, 3 * head_size])
        q, k, v = ops.split(packed, [head_size] * 3, axis=3)
        mixed = self._attend(ops.scale(q, query_scale), k, v, site, dropout)
        return ops.reshape(mixed, [tokens, heads * head_size])

    def dropout(self, x: Value, site: str, probability: float) -> Value:
        seed = self.inputs.seed(site, per_shard=False) if probability else None
        return x if seed is None else ops.dropout(x, probability, seed)

    def add(self, x: Value, branch: Value) -> Value:
        """Add to the residual stream."""
        return ops.add(x, self._stream(branch))

    def _attend(self, q: Value, k: Value, v: Value, site: str, dropout: float) -> Value:
        """Every kind of attention ends here, and so gets a cache in inference. All are [batch, seq, heads, size]."""
        if self.past is not None:
            return self.past.attend(q, k, v)
        flash = self.device.has_flash_attention(dtype_of(q), q.shape[3])
        attend: Callable[..., Value] = ops.flash_attention if flash else ops.plain_attention
        seed = self.inputs.seed(site, per_shard=True, flash=flash) if dropout else None
        return attend(q, k, v, 0.0 if seed is None else dropout, seed)

    def _stream(self, x: Value) -> Value:
        return ops.cast(x, self.precision.storage)

    def _spread(self, x: Value) -> Value:
        return collectives.replicate(ops.cast(x, self.precision.compute), self.ring)

    def _biased(self, x: Value, name: str) -> Value:
        bias = self.weights.get(f"{name}.bias")
        return x if bias is None else ops.add(x, bias)
