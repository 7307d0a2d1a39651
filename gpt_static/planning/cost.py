"""A step's traffic and idle time, and a rough duration by which to rank layouts."""

from dataclasses import dataclass

from gpt_static.config.layout import Layout
from gpt_static.planning.workload import Choice, Stage, Workload

GPUS_IN_A_MACHINE = 8


@dataclass(frozen=True)
class Cost:
    bubble: float
    """The share of a step for which a pipeline stage idles."""
    traffic: int
    """Bytes that the busiest worker sends in a step."""
    seconds: float
    """On nominal hardware. Only ratios mean anything."""


@dataclass(frozen=True)
class _Rates:
    flops: float
    near: float
    far: float
    """Bytes a second, inside a machine and between machines."""
    half_speed_tokens: int
    """The micro-batch at which matrix products reach half of `flops`."""


def step_cost(workload: Workload, choice: Choice) -> Cost:
    layout = choice.layout
    gpu_flops = 150e12 if workload.hardware.use_amp else 20e12
    rates = _Rates(gpu_flops, 150e9, 12e9, 256) if workload.gpu else _Rates(100e9, 1e9, 1e9, 32)
    bubble = (layout.pp - 1) / (layout.chunks * layout.micro_batches + layout.pp - 1)
    tokens = layout.micro_batch_size * workload.seq_len + rates.half_speed_tokens
    traffic, seconds = 0.0, 0.0
    for stage in workload.distinct_stages(layout):
        sent = _traffic(workload, choice, stage)
        waiting = sum(size / (rates.near if span <= GPUS_IN_A_MACHINE else rates.far) for size, span in sent)
        computing = layout.micro_batches * tokens * _token_flops(workload, choice, stage) / rates.flops
        traffic = max(traffic, sum(size for size, _ in sent))
        seconds = max(seconds, computing / (1 - bubble) + waiting)
    return Cost(bubble, round(traffic), seconds)


def _token_flops(workload: Workload, choice: Choice, stage: Stage) -> float:
    config = workload.model.config
    attention = stage.layers * workload.seq_len * config.num_attention_heads * config.head_size / choice.layout.mp
    return (8 if choice.recompute else 6) * config.block_passes * (
        stage.blocks + attention
    ) + 6 * stage.words * stage.is_last


def _traffic(workload: Workload, choice: Choice, stage: Stage) -> list[tuple[float, int]]:
    """For each ring: the bytes sent, and how many consecutive ranks it spans."""
    layout = choice.layout
    stream = layout.micro_batches * layout.micro_batch_size * workload.seq_len * workload.model.config.hidden_size
    is_first = stage.index == 0
    # Without recompute, sequence parallelism gathers two inputs again in backward: the traffic of one all-reduce.
    each_pass = 6 if choice.recompute else 4 + layout.sequence_parallel
    reductions = each_pass * stage.layers * workload.model.config.block_passes + is_first + stage.is_last
    model = 2 * _others(layout.mp) * reductions * stream * workload.compute_bytes
    pipe = (2 * layout.chunks - is_first - stage.is_last) * stream * workload.storage_bytes / layout.stream_shares
    tied = 4 * stage.words / layout.sharding * (layout.pp > 1 and bool(workload.model.tied))
    data = 2 * _others(layout.dp) * 4 * (stage.matrices + stage.vectors) / layout.sharding
    inner = layout.mp * layout.sharding
    sharding = _sharding_traffic(workload, layout, choice.sharding_level, stage)
    return [(model, layout.mp), (sharding, inner), (pipe + tied, inner * layout.pp), (data, layout.workers)]


def _sharding_traffic(workload: Workload, layout: Layout, level: int, stage: Stage) -> float:
    scattered = 4 * (layout.micro_batches if level >= 2 else 1)
    gathered = 2 * layout.micro_batches * workload.compute_bytes if level == 3 else workload.storage_bytes
    vectors = stage.vectors * (4 + workload.storage_bytes)
    return _others(layout.sharding) * (stage.matrices * (scattered + gathered) + vectors)


def _others(size: int) -> float:
    """The share of a tensor that each rank sends in a ring's reduce-scatter or all-gather."""
    return (size - 1) / size
