"""What is to be trained, one way to lay it out, and the parameters that each worker then holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpt_static.config.layout import Layout
from gpt_static.config.train import DeviceOptions
from gpt_static.model.table import Model, Parameter
from gpt_static.optim.optimizer import Optimizer
from gpt_static.parallel.schedule import layers_of_stages


@dataclass(frozen=True)
class Choice:
    layout: Layout
    sharding_level: int = 0
    """0 without sharding."""
    recompute: bool = False

    def flags(self) -> dict[str, int]:
        """The training flags that select it."""
        layout = self.layout
        degrees = {"dp": layout.dp, "sharding": layout.sharding, "pp": layout.pp, "mp": layout.mp}
        flags = {f"{axis}_degree": degree for axis, degree in degrees.items() if degree > 1}
        flags |= {"sharding_stage": self.sharding_level} if self.sharding_level else {}
        flags |= {"virtual_pp_degree": layout.chunks} if layout.chunks > 1 else {}
        flags |= {"sequence_parallel": True} if layout.sequence_parallel else {}
        flags |= {"use_recompute": True} if self.recompute else {}
        return flags | {"micro_batch_size": layout.micro_batch_size, "global_batch_size": layout.global_batch_size}


@dataclass(frozen=True)
class Stage:
    """One worker of a pipeline stage. Sizes count the elements of its tensor-parallel part, before sharding."""

    index: int
    is_last: bool
    layers: int
    block: int
    """The matrices of its largest block."""
    blocks: int
    """Those of all its blocks."""
    words: int
    """The vocabulary table, or 0 on a stage without it."""
    tables: int
    """All embedding tables, with that one."""
    looked_up: int
    """Those that the embedding reads."""
    scored: int
    """Those that the head reads. A tied table may be both."""
    biases: int
    norms: int
    state: int
    """What the optimizer keeps for all of these."""

    @property
    def matrices(self) -> int:
        return self.blocks + self.tables

    @property
    def vectors(self) -> int:
        return self.biases + self.norms


@dataclass(frozen=True)
class Workload:
    model: Model
    optimizer: Optimizer
    seq_len: int
    gpu: bool
    hardware: DeviceOptions
    _stages: dict[tuple[int, ...], list[Stage]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def compute_bytes(self) -> int:
        """Of an element of a matrix product."""
        return 2 if self.hardware.use_amp else 4

    @property
    def storage_bytes(self) -> int:
        """Of an element of the residual stream, and of the tables that are looked up into it."""
        return 2 if self.hardware.use_amp and self.hardware.amp_level == "O2" else 4

    @property
    def fused(self) -> bool:
        return not self.gpu and self.hardware.cpu_kernels

    @property
    def flash(self) -> bool:
        """As `Device.has_flash_attention`, for a GPU of compute capability 8.0."""
        size = self.model.config.head_size
        return (self.hardware.use_amp and size <= 256 and size % 8 == 0) if self.gpu else self.fused

    def matrix_copies(self, stage: Stage) -> tuple[int, int]:
        """The elements of the stage's matrices that programs read in fp32, and those that they read in 16 bits."""
        if self.compute_bytes == self.storage_bytes:
            return (stage.matrices, 0) if self.compute_bytes == 4 else (0, stage.matrices)
        return stage.looked_up, stage.blocks + stage.scored

    def stages(self, layout: Layout) -> list[Stage]:
        """Kept, because a search asks for each many times."""
        key = layout.pp, layout.mp, layout.chunks
        if key not in self._stages:
            self._stages[key] = _stages(self.model, self.optimizer, *key)
        return self._stages[key]

    def distinct_stages(self, layout: Layout) -> Iterable[Stage]:
        """Of stages with equal parameters, the earliest: it holds the most micro-batches."""
        return {
            (each.layers, each.blocks, each.tables, each.is_last): each for each in reversed(self.stages(layout))
        }.values()


def _stages(model: Model, optimizer: Optimizer, pp: int, mp: int, chunks: int) -> list[Stage]:
    def matrices(parameters: Iterable[Parameter]) -> list[int]:
        return [_local_size(each, mp) for each in parameters if not each.is_vector]

    stages = []
    for index, runs in enumerate(layers_of_stages(len(model.blocks), pp, chunks)):
        blocks, is_last = [model.blocks[layer].parameters for run in runs for layer in run], index == pp - 1
        ends = {*model.embedding.parameters * (index == 0), *model.head.parameters * is_last}
        held = [*ends, *(each for block in blocks for each in block)]
        sizes = [sum(matrices(block)) for block in blocks]
        words = max(matrices(each for each in ends if each.split_axis is not None), default=0)
        biases = sum(_local_size(each, mp) for each in held if each.is_vector and each.role != "norm")
        norms = sum(_local_size(each, mp) for each in held if each.is_vector and each.role == "norm")
        state = sum(_local_size(each, mp) * len(optimizer.state(each)) for each in held)
        looked_up = sum(matrices(model.embedding.parameters)) * (index == 0)
        scored = sum(matrices(model.head.parameters)) * is_last
        counts = max(sizes), sum(sizes), words, sum(matrices(ends)), looked_up, scored, biases, norms, state
        stages.append(Stage(index, is_last, len(blocks), *counts))
    return stages


def _local_size(parameter: Parameter, mp: int) -> int:
    if parameter.split_axis is None:
        return parameter.size
    length = parameter.shape[parameter.split_axis]
    return parameter.size // length * -(-length // mp)
