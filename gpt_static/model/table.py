"""Each parameter is declared once. Initialization, gradient reduction, the clip norm and checkpoints follow from it."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from gpt_static.checkpoint.boxes import Box
from gpt_static.config.model import ModelConfig

if TYPE_CHECKING:
    from gpt_static.backend.graph import Value
    from gpt_static.parallel.layers import Layers

# Random weights are drawn in blocks of rows, each from a stream of its own, so that a rank can skip to its rows.
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    """The global shape, whatever the layout."""
    role: Literal["embedding", "linear", "norm"]
    mean: float = 0.0
    std: float = 0.0
    split_axis: int | None = None
    """The axis that tensor parallelism divides. With None, each rank has a copy."""

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def initial(self, seed: int, box: Box) -> NDArray[np.float32]:
        """The first values inside `box`. They depend on the seed and the name alone."""
        values = np.full(box.shape, self.mean, np.float32)
        if self.std:
            key = int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:8], "little")
            for row in range(box.start[0] // _BLOCK_ROWS * _BLOCK_ROWS, box.stop[0], _BLOCK_ROWS):
                block = Box((row, 0), (min(_BLOCK_ROWS, self.shape[0] - row), self.shape[1]))
                drawn = np.random.default_rng([seed, key, row]).standard_normal(block.shape, np.float32)
                common = block.overlap(box)
                values[common.within(box)] += np.float32(self.std) * drawn[common.within(block)]
        return values


@dataclass(frozen=True)
class Segment:
    """A piece of the model that pipelining, sharding and recomputation treat as one."""

    name: str
    parameters: tuple[Parameter, ...]
    forward: Callable[["Layers", "Value"], "Value"]


@dataclass(frozen=True)
class Footprint:
    """The activations of one pass through a block that tensor parallelism divides, in elements a token."""

    kept: int
    """For the backward pass."""
    passing: int
    """The most that the backward pass holds besides."""


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    embedding: Segment
    """Ignores its input, and gives the residual stream."""
    blocks: tuple[Segment, ...]
    head: Segment
    """Gives the logits."""
    footprint: Footprint

    @property
    def segments(self) -> tuple[Segment, ...]:
        return (self.embedding, *self.blocks, self.head)

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """By name. A tied parameter, which two segments list, is here once."""
        return {parameter.name: parameter for segment in self.segments for parameter in segment.parameters}

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters.values())

    @cached_property
    def tied(self) -> frozenset[Parameter]:
        return frozenset(self.embedding.parameters) & frozenset(self.head.parameters)

    def token_flops(self, seq_len: int) -> int:
        """Of the matrix products that train on one token. Masked attention scores and recomputation do not count."""
        config = self.config
        block = sum(each.size for each in self.blocks[0].parameters if each.decays) + seq_len * config.hidden_size
        return 6 * (len(self.blocks) * config.block_passes * block + config.vocab_size * config.hidden_size)


@dataclass(frozen=True)
class RandomWeights:
    """A model's first weights, as a `TensorSource`."""

    model: Model
    seed: int

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self.model.shapes

    def read(self, name: str, box: Box) -> NDArray[np.float32]:
        return self.model.parameters[name].initial(self.seed, box)
