"""Rank the layouts that fit a model on some devices."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpt_static.config.options import add_flags, from_values, to_values
from gpt_static.config.plan import PlanConfig
from gpt_static.config.train import BatchOptions, train_config
from gpt_static.errors import InputError, warn

if TYPE_CHECKING:
    from gpt_static.planning.search import Estimate
    from gpt_static.planning.workload import Workload

_NOT_PASSED_ON = ("devices", "memory_gb", "global_batch_size", "micro_batch_size", "top", "json")
_HEADINGS = (
    "dp sharding stage pp virtual mp sequence recompute micro-batches "
    "weights gradients optimizer activations runtime total"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, PlanConfig)


def run(flags: dict[str, Any]) -> None:
    from gpt_static.planning.search import choices, rank
    from gpt_static.planning.wording import as_flags, what_would_fit

    config = from_values(PlanConfig, flags)
    given = {name: value for name, value in to_values(config).items() if value not in (None, ()) and value is not False}
    shared = {name: value for name, value in given.items() if name not in _NOT_PASSED_ON}
    workload, capacity = _workload(shared), config.memory_gb * 1e9
    batch = BatchOptions(config.micro_batch_size, config.global_batch_size)
    if not any(choices(workload, config.devices, batch)):
        raise InputError(
            f"No layout of --devices {config.devices} divides both this model and --global_batch_size "
            f"{config.global_batch_size}. Use a multiple of the devices times --micro_batch_size."
        )
    ranked = rank(workload, config.devices, batch, capacity)
    shared |= {"device": "gpu" if workload.gpu else "cpu"}
    folders = {"input_dir": "DATA", "output_dir": "OUTPUT"}
    command = f"gpt-static train {as_flags(shared | ranked[0].choice.flags() | folders)}" if ranked else None
    if config.json:
        layouts = [_record(each, ranked[0]) for each in ranked[: config.top]]
        facts = {"parameters": workload.model.size, "device": shared["device"], "max_seq_len": workload.seq_len}
        print(json.dumps(facts | {"note": _note(workload), "layouts": layouts, "command": command}))
    elif ranked:
        print(*_report(config, workload, ranked), f"\n{command}", sep="\n")
    if not ranked:
        advice = what_would_fit(workload, config.devices, batch, capacity)
        raise InputError(f"No layout fits in --memory_gb {config.memory_gb:g}, by estimate. {advice}")


def _workload(flags: dict[str, Any]) -> "Workload":
    from gpt_static.interchange.origin import open_model
    from gpt_static.machine import may_use_gpu
    from gpt_static.optim.optimizer import make_optimizer
    from gpt_static.planning.workload import Workload
    from gpt_static.registry import load_plugins
    from gpt_static.train.inputs import model_config, sequence_length

    training = train_config(flags | {"dry_run": True})
    registry = load_plugins(training.plugins)
    origin = open_model(training.model.model_name_or_path, registry)
    warn(*origin.warnings)
    sizes, optimizer = model_config(training, origin.config, registry), make_optimizer(training.optimizer, registry)
    gpu = may_use_gpu(training.hardware.device)
    return Workload(sizes.build(), optimizer, sequence_length(training, sizes), gpu, training.hardware)


def _note(workload: "Workload") -> str:
    if workload.gpu:
        return "All GPU figures are estimates: none has been checked on hardware."
    return "Estimates for CPU workers. For GPUs, add --device gpu."


def _record(estimate: "Estimate", best: "Estimate") -> dict[str, Any]:
    choice, memory, cost = estimate.choice, estimate.memory, estimate.cost
    return {
        **{f"{axis}_degree": getattr(choice.layout, axis) for axis in ("dp", "sharding", "pp", "mp")},
        "sharding_stage": choice.sharding_level or None,
        "virtual_pp_degree": choice.layout.chunks,
        "sequence_parallel": choice.layout.sequence_parallel,
        "use_recompute": choice.recompute,
        "micro_batch_size": choice.layout.micro_batch_size,
        "global_batch_size": choice.layout.global_batch_size,
        "memory_bytes": dataclasses.asdict(memory) | {"total": memory.total},
        "pipeline_bubble": cost.bubble,
        "traffic_bytes": cost.traffic,
        "relative_time": cost.seconds / best.cost.seconds,
    }


def _report(config: PlanConfig, workload: "Workload", ranked: Sequence["Estimate"]) -> Iterator[str]:
    from rich.console import Console
    from rich.table import Column, Table

    from gpt_static.planning.cost import GPUS_IN_A_MACHINE
    from gpt_static.planning.wording import gigabytes

    yield (
        f"{workload.model.size:,} parameters, {ranked[0].choice.layout.global_batch_size} samples of "
        f"{workload.seq_len} tokens a step, {config.devices} device(s) of {config.memory_gb:g} GB. "
        f"{len(ranked)} layout(s) fit."
    )
    yield f"{_note(workload)} Memory and traffic are in GB a device; time is relative to the first row.\n"
    columns = (Column(heading, justify="right") for heading in (*_HEADINGS.split(), "bubble", "traffic", "time"))
    table = Table(*columns, box=None, pad_edge=False)
    for each in ranked[: config.top]:
        choice, layout, cost = each.choice, each.choice.layout, each.cost
        degrees = layout.dp, layout.sharding, choice.sharding_level or "-", layout.pp, layout.chunks, layout.mp
        cells = [*map(str, degrees), *("yes" if on else "no" for on in (layout.sequence_parallel, choice.recompute))]
        cells.append(f"{layout.micro_batches} of {layout.micro_batch_size}")
        cells += map(gigabytes, (*dataclasses.astuple(each.memory), each.memory.total))
        time = cost.seconds / ranked[0].cost.seconds
        table.add_row(*cells, f"{cost.bubble:.0%}", gigabytes(cost.traffic), f"{time:.2f}")
    # Given the terminal's size, rich would wrap and cut the cells.
    for line in Console(width=10_000, height=10_000).render_lines(table, pad=False):
        yield "".join(segment.text for segment in line)
    if workload.gpu and config.devices > GPUS_IN_A_MACHINE:
        yield "\nOn several machines, give these flags to `fleetrun run_pretrain_static.py` on each."
