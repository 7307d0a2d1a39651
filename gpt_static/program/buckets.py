"""Where one worker keeps its parameters: in flat buckets, which are reduced, sharded and updated whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpt_static.backend.collectives import Ring
from gpt_static.backend.graph import Variable
from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.tensors import MOMENTS
from gpt_static.model.table import Model, Parameter, Segment
from gpt_static.parallel.strategy import Strategy
from gpt_static.parallel.topology import Rings

_ALIGNMENT = 64  # elements; every shard starts on a cache line


@dataclass(frozen=True)
class Slot:
    """This worker's tensor-parallel part of a parameter, and its place in a bucket."""

    parameter: Parameter
    box: Box
    """In global coordinates. Where the split does not divide, it reaches past the tensor; that padding is zero."""
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.box.size


class Part(NamedTuple):
    """A stretch of a shard that is one box of one parameter."""

    parameter: Parameter
    box: Box
    start: int


class View(NamedTuple):
    variable: Variable
    buffer: Variable
    start: int


@dataclass(frozen=True)
class Bucket:
    """Parameters that are treated alike: all or none decay, are split over the model ring, and are tied."""

    name: str
    slots: tuple[Slot, ...]
    dtype: str
    """Of the weights that programs read."""
    tied: bool
    ring: Ring
    level: int
    """Of sharding. From 1, the optimizer state is divided over `ring`; from 2, gradients; at 3, weights."""
    sums_gradients: bool = True
    """False where one micro-batch's gradient is all there is to sum. It then goes straight to the update, and needs no
    buffer: it takes the memory that the activations leave."""

    @property
    def decays(self) -> bool:
        return self.slots[0].parameter.decays

    @property
    def is_split(self) -> bool:
        return self.slots[0].parameter.split_axis is not None

    @cached_property
    def shard_size(self) -> int:
        return -(-self.slots[-1].stop // (self.ring.size * _ALIGNMENT)) * _ALIGNMENT

    @property
    def size(self) -> int:
        return self.shard_size * self.ring.size

    @property
    def weights(self) -> Variable:
        """What forward and backward read. It does not exist at level 3."""
        return Variable(f"{self.name}@weights", (self.size,), self.dtype)

    @property
    def gradient(self) -> Variable:
        return Variable(f"{self.name}@gradient", (self.size if self.level < 2 else self.shard_size,))

    @property
    def gradient_shard(self) -> Variable:
        """At level 1, this worker's stretch of `gradient`."""
        return Variable(f"{self.name}@gradient_shard", (self.shard_size,))

    @property
    def master(self) -> Variable:
        """This worker's shard of the fp32 weights."""
        return Variable(f"{self.name}@master", (self.shard_size,))

    @property
    def moments(self) -> tuple[Variable, Variable]:
        first, second = (Variable(f"{self.name}@{moment}", (self.shard_size,)) for moment in MOMENTS)
        return first, second

    @property
    def master_is_view(self) -> bool:
        return self.level < 3 and self.dtype == "float32"

    @property
    def needs_publishing(self) -> bool:
        """Whether `weights` must be rebuilt from the master shards after they change."""
        return self.level < 3 and (self.ring.size > 1 or not self.master_is_view)

    def weight_of(self, slot: Slot) -> Variable:
        return Variable(slot.parameter.name, slot.box.shape, self.dtype)

    def gradient_of(self, slot: Slot) -> Variable:
        return Variable(f"{slot.parameter.name}@gradient", slot.box.shape)

    def state_of(self, slot: Slot) -> list[Variable]:
        """One parameter's stretch of the master weights and of both moments, in its own shape."""
        return [Variable(f"{slot.parameter.name}@{kind}", slot.box.shape) for kind in ("master", *MOMENTS)]

    def buffers(self) -> list[Variable]:
        """The variables that own memory."""
        owned = {self.weights: self.level < 3, self.master: not self.master_is_view, self.gradient: self.sums_gradients}
        return [*(variable for variable, exists in owned.items() if exists), *self.moments]

    def views(self) -> Iterator[View]:
        if self.master_is_view:
            yield View(self.master, self.weights, self.ring.rank * self.shard_size)
        if self.level == 1:
            yield View(self.gradient_shard, self.gradient, self.ring.rank * self.shard_size)
        for slot in self.slots:
            if self.level < 3:
                yield View(self.weight_of(slot), self.weights, slot.start)
            if not self.sums_gradients:
                for variable, buffer in zip(self.state_of(slot), (self.master, *self.moments), strict=True):
                    yield View(variable, buffer, slot.start)
            elif self.level < 2:
                yield View(self.gradient_of(slot), self.gradient, slot.start)

    def parts(self) -> Iterator[Part]:
        """What this worker's shard holds."""
        low = self.ring.rank * self.shard_size
        for slot in self.slots:
            position = max(low, slot.start)
            for box in slot.box.run(position - slot.start, min(low + self.shard_size, slot.stop) - slot.start):
                yield Part(slot.parameter, box, position - low)
                position += box.size


def make_buckets(model: Model, segments: Sequence[Segment], strategy: Strategy, rings: Rings) -> list[Bucket]:
    """Each segment's matrices form a bucket. Vectors are too small for that: the whole stage's go together."""
    tied = model.tied
    groups: dict[str, dict[Parameter, None]] = {}
    for segment in segments:
        for parameter in segment.parameters:
            owner = "tied" if parameter in tied else segment.name if parameter.decays else parameter.role
            groups.setdefault(f"{owner}.{'whole' if parameter.split_axis is None else 'split'}", {})[parameter] = None

    buckets = []
    for name, members in groups.items():
        slots: list[Slot] = []
        for parameter in members:
            slots.append(Slot(parameter, _local_box(parameter, rings.model), slots[-1].stop if slots else 0))
        first = slots[0].parameter
        dtype = "float32" if first.role == "norm" else strategy.precision.storage
        level = strategy.sharding_level if first.decays else min(strategy.sharding_level, 1)
        alone = strategy.layout.replicas == strategy.layout.micro_batches == 1
        direct = alone and first.decays and first.role == "linear"
        buckets.append(Bucket(name, tuple(slots), dtype, first in tied, rings.sharding, level, not direct))
    return buckets


def _local_box(parameter: Parameter, ring: Ring) -> Box:
    start, shape = [0] * len(parameter.shape), list(parameter.shape)
    if parameter.split_axis is not None:
        shape[parameter.split_axis] = -(-shape[parameter.split_axis] // ring.size)
        start[parameter.split_axis] = ring.rank * shape[parameter.split_axis]
    return Box(tuple(start), tuple(shape))
