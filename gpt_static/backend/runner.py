"""Cut a tagged program into one program a job, and run a list of jobs as one `core.Plan`."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

from gpt_static.backend.graph import UNTAGGED, Graph, Operation, Program, editing
from gpt_static.backend.memory import Memory

# Ops without inputs that each job repeats for itself. Constants must not cross jobs: on a GPU, some live on the host.
_REPEATED = ("builtin.parameter", "pd_op.data", "pd_op.full", "pd_op.full_int_array")
# Paddle frees tensors on a thread of its own, which takes a core from the kernels each time that it wakes. So dead
# tensors wait until there are some megabytes of them. Each job of a plan has its own heap, so they share this much.
_GARBAGE_FLAG, _GARBAGE_GB = "FLAGS_eager_delete_tensor_gb", 0.012


def cut(graph: Graph, place: Any) -> dict[str, Program]:
    """A value that another job reads is stored in the micro-batch's scope, and that job takes it by name."""
    ops = graph.ops
    owners = _owners(ops)
    job_of = {op.id(): owner for op, owner in zip(ops, owners, strict=True)}
    readers = [[{job_of[user.id()] for user in value.all_used_ops()} for value in op.results()] for op in ops]
    return {name: _extract(graph.program, job, owners, readers, place) for job, name in enumerate(graph.jobs)}


def _owners(ops: Sequence[Operation]) -> list[int]:
    """An op that a rewrite left untagged goes with the next tagged one."""
    owners = [op.chunk_id for op in ops]
    for index in reversed(range(len(owners) - 1)):
        if owners[index] == UNTAGGED:
            owners[index] = owners[index + 1]
    return owners


def _extract(whole: Program, job: int, owners: list[int], readers: list[list[set[int]]], place: Any) -> Program:
    program = whole.clone()
    block = program.global_block()
    with editing(program):
        for index, op in reversed(list(enumerate(block.ops))):
            own = owners[index] == job
            if op.name() in _REPEATED:
                if op.result(0).use_empty() and not (own and op.name() == "pd_op.data"):
                    op.erase()
                continue
            for slot, value in enumerate(op.results()):
                name = f"carried_{index}_{slot}"
                if own and readers[index][slot] - {job}:
                    paddle.pir.set_insertion_point_after(op)
                    paddle._C_ops.set_persistable_value(value, name)
                elif not own and job in readers[index][slot]:
                    argument = block.add_kwarg(name, value.type())
                    argument.place_attr = place
                    value.replace_all_uses_with(argument)
            if not own:
                op.erase()
    return program


class Runner:
    """Jobs in a fixed order, each on one micro-batch."""

    def __init__(self, programs: Mapping[str, Program], order: Sequence[tuple[str, int]], memory: Memory) -> None:
        self._memory = memory
        self._text = "".join(f"// job: {name}\n{program}\n" for name, program in programs.items())
        self._text += "// order: " + " ".join(f"{name}[{micro_batch}]" for name, micro_batch in order) + "\n"
        self._holders = {
            op.attrs()["name"]
            for program in programs.values()
            for op in program.global_block().ops
            if op.name() == "pd_op.data"
        }
        self._flags = {} if _GARBAGE_FLAG in os.environ else {_GARBAGE_FLAG: _GARBAGE_GB / max(3, len(order))}
        jobs = []
        needed_later: dict[int, set[str]] = defaultdict(set)
        for name, micro_batch in reversed(order):
            job = core.Job(name)
            job.set_micro_batch_id(micro_batch)
            job.set_skip_gc_vars(set(needed_later[micro_batch]))
            needed_later[micro_batch] |= set(programs[name].global_block().kwargs())
            jobs.append(job)
        self._executor = core.StandaloneExecutor(memory.place, core.Plan(jobs[::-1], dict(programs)), memory.scope)

    def run(self, feed: Mapping[str, NDArray[Any]]) -> None:
        """Each array holds the rows of all micro-batches, in order; Paddle deals them out."""
        names = sorted(self._holders)
        for name in names:
            tensor = core.DenseTensor()
            tensor.set(np.ascontiguousarray(feed[name]), paddle.CPUPlace())
            core.set_feed_variable(self._memory.scope, tensor, name, 0)
        if self._flags:  # A job reads them when it first runs.
            paddle.set_flags(self._flags)
            self._flags = {}
        self._executor.run(names, False)

    def __str__(self) -> str:
        return self._text
