"""How workers and samples are divided, and why a division is impossible."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpt_static.config.batch_schedule import BatchSchedule
from gpt_static.config.model import ModelConfig
from gpt_static.config.train import DEFAULT_MICRO_BATCH_SIZE, BatchOptions, ParallelOptions
from gpt_static.errors import InputError

MOST_WORKERS = 2**16 - 1
MOST_MICRO_BATCHES = 2**16
"""Of one replica in one update. The schedule lists every one."""


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    sharding: int = 1
    pp: int = 1
    mp: int = 1
    micro_batch_size: int = 1
    micro_batches: int = 1
    """How many micro-batches each replica runs for one update of the whole batch."""
    chunks: int = 1
    """How many runs of layers each pipeline stage holds."""
    sequence_parallel: bool = False

    @property
    def workers(self) -> int:
        return self.replicas * self.pp * self.mp

    @property
    def replicas(self) -> int:
        """How many groups of workers read different samples."""
        return self.dp * self.sharding

    @property
    def stream_shares(self) -> int:
        """Among how many workers the tokens of the residual stream are divided."""
        return self.mp if self.sequence_parallel else 1

    @property
    def global_batch_size(self) -> int:
        return self.replicas * self.micro_batches * self.micro_batch_size

    @property
    def least_batch(self) -> int:
        """A step can take any multiple of this."""
        return self.replicas * self.micro_batch_size * (self.pp if self.chunks > 1 else 1)

    def with_batch(self, size: int) -> "Layout":
        """For a step of `size` samples, which differs only in its number of micro-batches."""
        return replace(self, micro_batches=size // (self.replicas * self.micro_batch_size))

    def __str__(self) -> str:
        return f"dp{self.dp} x sharding{self.sharding} x pp{self.pp} x mp{self.mp}"


def choose_layout(
    model: ModelConfig, seq_len: int, parallel: ParallelOptions, batch: BatchOptions, workers: int | None
) -> Layout:
    """Fit the degrees to `workers`. With None, there will be as many workers as the degrees ask for."""
    sharding, pp, mp = parallel.sharding_degree, parallel.pp_degree, parallel.mp_degree
    _check_splits(model, seq_len, parallel)
    dp = _data_parallel_degree(parallel, workers)
    if (count := dp * sharding * pp * mp) > MOST_WORKERS:
        raise InputError(
            f"The degrees (dp {dp} x sharding {sharding} x pp {pp} x mp {mp}) need {count:,} workers, but the limit "
            f"is {MOST_WORKERS:,}. Lower --dp_degree or --sharding_degree."
        )
    micro, replicas = batch.micro_batch_size, dp * sharding
    total = batch.global_batch_size or (DEFAULT_MICRO_BATCH_SIZE if micro == "auto" else micro) * replicas
    if micro == "auto":
        micro = 1  # Divides any batch. The planning layer, which knows about memory, raises it.
    if total % (micro * replicas):
        step = micro * replicas
        fix = f"Use --global_batch_size {_nearest(total, [total // step * step, (total // step + 1) * step])}"
        if total % replicas == 0:
            fix += f", or --micro_batch_size {_nearest(micro, divisors(total // replicas))}"
        raise InputError(
            f"--global_batch_size {total} is not a multiple of --micro_batch_size {micro} times "
            f"{replicas} data-parallel replica(s). {fix}."
        )
    count, chunks = total // (micro * replicas), parallel.virtual_pp_degree
    if chunks > 1 and count % pp:
        step = micro * replicas * pp
        raise InputError(
            f"--virtual_pp_degree needs each replica's {count} micro-batch(es) to be a multiple of --pp_degree {pp}. "
            f"Use --global_batch_size {_nearest(total, [total // step * step, (total // step + 1) * step])}."
        )
    layout = Layout(dp, sharding, pp, mp, micro, count, chunks, parallel.sequence_parallel and mp > 1)
    _check_ramp(batch.schedule(total), layout)
    return layout


def _check_ramp(schedule: BatchSchedule, layout: Layout) -> None:
    if schedule.ramp is None or schedule.grain % layout.least_batch == 0:
        return
    start, increment, _ = schedule.ramp
    size = start if start % layout.least_batch else start + increment
    stages = f" times --pp_degree {layout.pp}, which --virtual_pp_degree needs" if layout.chunks > 1 else ""
    fix = f"Make START and INCREMENT multiples of {layout.least_batch}"
    sizes, spare = divmod(schedule.grain, layout.least_batch // layout.micro_batch_size)
    if not spare:
        fix += f", or use --micro_batch_size {_nearest(layout.micro_batch_size, divisors(sizes))}"
    raise InputError(
        f"{schedule.ramp} has a batch of {size}, which is not a multiple of --micro_batch_size "
        f"{layout.micro_batch_size} times {layout.replicas} data-parallel replica(s){stages}. {fix}."
    )


def _check_splits(model: ModelConfig, seq_len: int, parallel: ParallelOptions) -> None:
    pp, mp, chunks = parallel.pp_degree, parallel.mp_degree, parallel.virtual_pp_degree
    heads, layers = model.kv_heads, model.num_hidden_layers
    if heads % mp:
        kind = "attention" if heads == model.num_attention_heads else "key-value"
        raise InputError(
            f"--mp_degree {mp} does not divide the model's {heads} {kind} heads. Use {_nearest(mp, divisors(heads))}."
        )
    if parallel.sequence_parallel and seq_len % mp:
        raise InputError(
            f"--sequence_parallel needs --max_seq_len {seq_len} to be a multiple of --mp_degree {mp}. "
            f"Use {max(mp, seq_len // mp * mp)}."
        )
    if beyond := [index for index in parallel.no_recompute_layers if index >= layers]:
        raise InputError(f"--no_recompute_layers has {beyond[0]}, but the model's layers run from 0 to {layers - 1}.")
    if pp > layers:
        raise InputError(f"--pp_degree {pp} is more than the model's {layers} layers. Use {layers} or fewer.")
    if pp * chunks > layers:
        raise InputError(
            f"--virtual_pp_degree {chunks} times --pp_degree {pp} is more than the model's {layers} layers. "
            f"Use {layers // pp} or fewer."
        )


def _data_parallel_degree(parallel: ParallelOptions, workers: int | None) -> int:
    others = parallel.sharding_degree * parallel.pp_degree * parallel.mp_degree
    if workers is None:
        return parallel.dp_degree or 1
    dp = parallel.dp_degree or max(1, workers // others)
    if dp * others == workers:
        return dp
    degrees = f"sharding {parallel.sharding_degree} x pp {parallel.pp_degree} x mp {parallel.mp_degree}"
    counts = [dp * others] if parallel.dp_degree else [dp * others, (dp + 1) * others]
    fix = f"Start {_nearest(workers, counts)} workers"
    if workers % others == 0:
        fix += f", or use --dp_degree {workers // others}"
    raise InputError(
        f"The degrees (dp {dp} x {degrees}) need {dp * others} workers, but there are {workers}. {fix}. "
        "`gpt-static train` starts the right number by itself."
    )


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // each for each in small)})


def _nearest(value: int, valid: Iterable[int]) -> str:
    """The valid values next below and next above, as text."""
    choices = sorted(choice for choice in valid if choice > 0)
    below, above = [c for c in choices if c < value], [c for c in choices if c > value]
    return " or ".join(map(str, below[-1:] + above[:1]))
