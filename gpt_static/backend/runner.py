"""Run a schedule of jobs, with one interpreter for each part of a job, however many micro-batches there are.

Between parts, the runner holds a micro-batch's tensors. It lends them to a part before that runs, and takes away what
the part made. Only pointers move.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

from gpt_static.backend import garbage
from gpt_static.backend.graph import Program
from gpt_static.backend.memory import Memory

Feed: TypeAlias = Mapping[str, NDArray[Any]]
_Tensors: TypeAlias = dict[str, Any]


class _Part:
    """One program and its interpreter."""

    def __init__(self, program: Program, memory: Memory, read_later: set[str], interpreters: int) -> None:
        block = program.global_block()
        ops = [(op.name(), op) for op in block.ops]
        self.holders = [op.str_attr("name") for name, op in ops if name == "pd_op.data"]
        self.inputs = [*block.kwargs(), *self.holders]
        outputs = [op.str_attr("output_name") for name, op in ops if name == "builtin.shadow_output"]

        outer = memory.scope.new_scope()
        for name in block.kwargs():
            outer.var(name).get_tensor()
        job = core.Job("part")
        job.set_skip_gc_vars(set(outputs))
        self._executor = core.StandaloneExecutor(memory.place, core.Plan([job], {"part": program}), outer)
        scope = _only_child(outer)
        self._lent = [(name, scope.find_var(name).get_tensor()) for name in self.inputs if name in read_later]
        self._given = [(name, scope.find_var(name).get_tensor()) for name in self.inputs if name not in read_later]
        self._made = [(name, scope.find_var(name).get_tensor()) for name in outputs]
        self._own = [tensor for _, tensor in (*self._lent, *self._given, *self._made)]
        self._allowance = garbage.allowance(program, interpreters) if memory.place.is_cpu_place() else 0
        self._has_run = False

    def run(self, held: _Tensors) -> None:
        for name, tensor in self._lent:
            tensor._share_data_with(held[name])
        # The last reader has the only pointer, so that the memory is free as soon as its last op has run.
        for name, tensor in self._given:
            tensor._share_data_with(held.pop(name))
        if self._has_run:
            self._executor.run([], False)
        else:
            with garbage.waiting(self._allowance):
                self._executor.run([], False)
            self._has_run = True
        for name, tensor in self._made:
            held[name] = kept = core.DenseTensor()
            kept._share_data_with(tensor)
        # The next run would write over a result that stayed, and Paddle never frees an input that gave only its shape.
        for tensor in self._own:
            tensor._clear()


def _only_child(scope: Any) -> Any:
    (child,) = scope._kids()
    # Python takes itself for the child's owner, and would delete it under its parent. So this reference never ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(child))
    return child


class Runner:
    """Jobs in a fixed order, each on one micro-batch. Every micro-batch meets its jobs in the order of the first."""

    def __init__(
        self, programs: Mapping[str, Sequence[Program]], order: Sequence[tuple[str, int]], memory: Memory
    ) -> None:
        self._programs, self._order = programs, order
        self._memory = memory  # Its scope owns those of the parts.
        self._jobs: dict[str, list[_Part]] = {}
        self._holders: set[str] = set()
        self._first_fed: str | None = None
        read_later: set[str] = set()
        interpreters = sum(map(len, programs.values()))
        for name in reversed([name for name, micro_batch in order if micro_batch == 0]):
            parts = self._jobs[name] = []
            for program in reversed(programs[name]):
                parts.insert(0, part := _Part(program, memory, read_later, interpreters))
                read_later.update(part.inputs)
                if part.holders:
                    self._holders.update(part.holders)
                    self._first_fed = name

    def run(self, feed: Feed) -> None:
        """For an order of one micro-batch."""
        self.run_each(lambda _: feed)

    def run_each(self, feed: Callable[[int], Feed]) -> None:
        """`feed` is asked once for each micro-batch, just before the first job that reads it."""
        in_flight: dict[int, _Tensors] = defaultdict(dict)
        for name, micro_batch in self._order:
            held = in_flight[micro_batch]
            if name == self._first_fed:
                held.update(self._on_host(feed(micro_batch)))
            for part in self._jobs[name]:
                part.run(held)
            if not held:
                del in_flight[micro_batch]

    def _on_host(self, feed: Feed) -> _Tensors:
        tensors, place = {name: core.DenseTensor() for name in self._holders}, paddle.CPUPlace()
        for name, tensor in tensors.items():
            tensor.set(np.ascontiguousarray(feed[name]), place)
        return tensors

    def __str__(self) -> str:
        jobs = (f"// job: {name}\n" + "".join(f"{part}\n" for part in parts) for name, parts in self._programs.items())
        return "".join(jobs) + "// order: " + " ".join(f"{name}[{index}]" for name, index in self._order) + "\n"
