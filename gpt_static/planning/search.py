"""Every layout of some devices, ranked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, product

from gpt_static.config.layout import MOST_MICRO_BATCHES, Layout, divisors
from gpt_static.config.train import DEFAULT_MICRO_BATCH_SIZE, BatchOptions
from gpt_static.planning.cost import Cost, step_cost
from gpt_static.planning.memory import USABLE_SHARE, MemoryEstimate, peak_memory
from gpt_static.planning.workload import Choice, Workload

MOST_DEVICES = 4096
MOST_CHUNKS = 4


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    memory: MemoryEstimate
    cost: Cost


def rank(workload: Workload, devices: int, batch: BatchOptions, capacity: float) -> list[Estimate]:
    """The degrees that fit, fastest first, each with the best of its other settings."""
    alike = groupby(choices(workload, devices, batch), lambda choice: (choice.layout, choice.sharding_level))
    fitting = [estimate for _, group in alike if (estimate := _first_fit(workload, group, capacity))]
    best: dict[str, Estimate] = {}
    for estimate in sorted(fitting, key=lambda each: (float(f"{each.cost.seconds:.9g}"), each.memory.total)):
        best.setdefault(str(estimate.choice.layout), estimate)
    return list(best.values())


def on_more_devices(workload: Workload, devices: int, batch: BatchOptions, capacity: float) -> Estimate | None:
    """The best layout at the first doubling of `devices` at which one fits."""
    while (devices := 2 * devices) <= MOST_DEVICES:
        if ranked := rank(workload, devices, batch, capacity):
            return ranked[0]
    return None


def choices(workload: Workload, devices: int, batch: BatchOptions) -> Iterator[Choice]:
    """What training accepts. They share one global batch: by default, that of data parallelism alone."""
    config, micro = workload.model.config, batch.micro_batch_size
    total = batch.global_batch_size or devices * (DEFAULT_MICRO_BATCH_SIZE if micro == "auto" else micro)
    grain = batch.schedule(total).grain
    sizes, degrees = divisors(grain) if micro == "auto" else [micro], divisors(devices)
    for mp, pp, sharding in product(degrees, repeat=3):
        dp, spare = divmod(devices, mp * pp * sharding)
        if spare or config.kv_heads % mp or pp > config.num_hidden_layers:
            continue
        for size, stage in product(sizes, (1, 2, 3) if sharding > 1 else (0,)):
            count, (least, spare) = total // (dp * sharding * size), divmod(grain, dp * sharding * size)
            interleavings = _chunk_counts(config.num_hidden_layers, pp) if pp > 1 and least % pp == 0 else [1]
            splits = (False, True) if mp > 1 and workload.seq_len % mp == 0 else (False,)
            for chunks, split in () if spare or count > MOST_MICRO_BATCHES else product(interleavings, splits):
                layout = Layout(dp, sharding, pp, mp, size, count, chunks, split)
                yield from (Choice(layout, stage, recompute) for recompute in workload.recomputing)


def _first_fit(workload: Workload, group: Iterable[Choice], capacity: float) -> Estimate | None:
    """Of choices that differ only in recomputing more and more, and so in being slower."""
    for choice in group:
        memory = peak_memory(workload, choice)
        if memory.fits(capacity):
            return Estimate(choice, memory, step_cost(workload, choice))
        if memory.state > USABLE_SHARE * capacity:
            break
    return None


def _chunk_counts(layers: int, pp: int) -> list[int]:
    """Those that give every chunk the same number of layers. Unequal ones would make stages wait."""
    return [1, *(chunks for chunks in range(2, MOST_CHUNKS + 1) if layers % (pp * chunks) == 0)]
