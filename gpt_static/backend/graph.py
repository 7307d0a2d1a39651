"""One static program under construction, whose ops are tagged with the job that runs them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import paddle
from paddle.base import core
from paddle.pir import core as pir_core

Value: TypeAlias = Any
Operation: TypeAlias = Any
Program: TypeAlias = Any

UNTAGGED = -1


@dataclass(frozen=True)
class Variable:
    """A tensor that lives in the scope from step to step. Programs share it by name."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"


@contextmanager
def editing(program: Program) -> Iterator[None]:
    """Send new ops to `program`, and leave the caller's own Paddle mode as it was."""
    was_dynamic = paddle.in_dynamic_mode()
    paddle.enable_static()
    try:
        # Declaring a variable adds an initializer to the second program, which is thrown away: see `Memory`.
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield
    finally:
        if was_dynamic:
            paddle.disable_static()


class Graph:
    def __init__(self) -> None:
        self.program: Program = paddle.static.Program()
        self.jobs: list[str] = []
        self._declared: dict[str, Value] = {}
        self._variables = 0

    @property
    def ops(self) -> list[Operation]:
        return list(self.program.global_block().ops)

    @contextmanager
    def job(self, name: str) -> Iterator[None]:
        """Ops made inside belong to the job `name`."""
        with editing(self.program), self.recording() as made:
            yield
        if made and name not in self.jobs:
            self.jobs.append(name)
        for op in made:
            op.chunk_id = self.jobs.index(name)

    @contextmanager
    def recording(self) -> Iterator[list[Operation]]:
        """Yield a list that, after the block, holds the ops made inside it."""
        made: list[Operation] = []
        block = self.program.global_block()
        before = block.num_ops() - self._variables
        yield made
        # Variables are declared at the front of the program, and all other ops go to its end.
        made.extend(block.ops[self._variables + before :])

    def data(self, name: str, shape: Sequence[int], dtype: str, *, on_host: bool = False) -> Value:
        """A holder that is fed on each run. With `on_host`, it is not copied to the device."""
        if name not in self._declared:
            place = core.Place()
            if on_host:
                place.set_place(paddle.CPUPlace())
            self._declared[name] = paddle._C_ops.data(name, list(shape), paddle_dtype(dtype), place)
        return self._declared[name]

    def variable(self, variable: Variable) -> Value:
        if variable.name not in self._declared:
            self._variables += 1
            self._declared[variable.name] = pir_core.create_parameter(
                variable.dtype,
                list(variable.shape),
                name=variable.name,
                initializer=paddle.nn.initializer.Constant(0),
            )
        return self._declared[variable.name]

    def drop_unused(self) -> None:
        """Remove the ops whose results nothing reads. The data holders stay."""
        for op in reversed(self.ops):
            has_effect = op.name().endswith("_") or op.name() == "pd_op.data" or op.num_results() == 0
            if not has_effect and all(result.use_empty() for result in op.results()):
                op.erase()


def paddle_dtype(name: str) -> Any:
    return pir_core.convert_np_dtype_to_dtype_(name)


def dtype_of(value: Value) -> str:
    name: str = value.dtype.name.lower()
    return name
