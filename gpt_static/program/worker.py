"""Everything that decides one worker's programs."""

from dataclasses import dataclass
from functools import cached_property

from gpt_static.backend.device import Device
from gpt_static.model.table import Model, Segment
from gpt_static.parallel.schedule import layers_of_stages
from gpt_static.parallel.strategy import Strategy
from gpt_static.parallel.topology import Rings
from gpt_static.program.buckets import Bucket, make_buckets


@dataclass(frozen=True)
class Worker:
    model: Model
    seq_len: int
    strategy: Strategy
    rings: Rings
    device: Device

    @property
    def is_first(self) -> bool:
        return self.rings.stage == 0

    @property
    def is_last(self) -> bool:
        return self.rings.stage == self.strategy.layout.pp - 1

    @cached_property
    def body(self) -> list[Segment]:
        """This stage's segments, without the head."""
        layers = layers_of_stages(len(self.model.blocks), self.strategy.layout.pp)[self.rings.stage]
        return [self.model.embedding] * self.is_first + [self.model.blocks[layer] for layer in layers]

    @cached_property
    def buckets(self) -> list[Bucket]:
        return make_buckets(self.model, self.body + [self.model.head] * self.is_last, self.strategy, self.rings)

    @property
    def stream_shape(self) -> tuple[int, int]:
        """Of the activations that pass from one segment or stage to the next."""
        return self.strategy.layout.micro_batch_size * self.seq_len, self.model.config.hidden_size
