"""This worker's connection to the others: its rank, its rings, and the sums through which hosts agree."""

import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed import fleet

from gpt_static.backend import collectives, gloo, lowering, ops
from gpt_static.backend.collectives import Ring
from gpt_static.backend.device import Device
from gpt_static.backend.graph import Graph, Variable, editing
from gpt_static.backend.memory import Memory
from gpt_static.backend.plan import Plan
from gpt_static.errors import InputError, RunError


def join(strategy: Any) -> int:
    """This worker's rank, as the launcher gave it."""
    # In dygraph mode fleet.init would open groups of its own, which hang on Gloo.
    with editing(paddle.static.Program()):
        fleet.init(is_collective=True, strategy=strategy)
    return int(fleet.worker_index())


class Peers:
    def __init__(self, world: Ring, device: Device, timeout: float) -> None:
        """Open the ring of all workers, which is the same on any layout."""
        self.rank, self.size = world.rank, world.size
        self._rings: dict[int, Ring] = {}
        self._device, self._timeout = device, timeout
        if world.size == 1:
            return
        self._message = Variable("message", (world.size,))
        self._memory = Memory(device)
        self._memory.allocate([self._message])
        self.connect([world])
        graph = Graph()
        with graph.job("share"):
            collectives.all_reduce_in_place(graph.variable(self._message), world)
        self._sharing = Plan(lowering.lower(graph, device), [("share", 0)], self._memory)

    def connect(self, rings: Sequence[Ring]) -> None:
        """Open `rings`, which every worker must list in one global order."""
        for ring in (ring for ring in rings if ring.id not in self._rings):
            _open(ring, self._device, self._timeout)
            self._rings[ring.id] = ring
        graph = Graph()
        with graph.job("greet"):
            for link in (ring for ring in rings if ring.is_link):
                _greet(link)
        if graph.jobs:
            Plan(lowering.lower(graph, self._device), [("greet", 0)], self._memory).run({})

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, number: int) -> list[int]:
        """Every worker's number, which must be below 2**24. Returns once all have called."""
        if self.size == 1:
            return [number]
        numbers = np.zeros(self.size, np.float32)
        numbers[self.rank] = number
        self._memory.write(self._message, numbers)
        self._sharing.run({})
        return [int(found) for found in self._memory.read(self._message)]

    def barrier(self) -> None:
        self.share(0)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Turn the bare exception of a failed collective into one that says what failed."""
        try:
            yield
        except (RuntimeError, OSError, ValueError) as error:
            failure = gloo.last_failure() if self._rings and self._device.kind == "cpu" else None
            if failure is None:
                raise
            ring_id, operation, reason = failure
            ring = self._rings[ring_id]
            timed_out = re.search("timed out|timeout", reason, re.IGNORECASE)
            cause = "no answer within --comm_timeout" if timed_out else "the connection was lost"
            raise RunError(
                f"Rank {self.rank}: {operation} on the {ring.name} ring (ranks {list(ring.ranks)}) failed: {cause}. "
                "Another worker has died or is stuck. The same command goes on from the last checkpoint."
            ) from error


@functools.cache
def _opened() -> dict[int, Ring]:
    """Paddle keeps rings for the life of the process, and would silently reuse one of an earlier layout."""
    return {}


def _open(ring: Ring, device: Device, timeout: float) -> None:
    if _opened().setdefault(ring.id, ring) != ring:
        raise InputError("These workers have already trained on another layout. Launch new ones for each layout.")
    if device.kind == "cpu":
        gloo.open_ring(ring, timeout)
        return
    members = hashlib.sha256(f"{ring.id} {ring.ranks}".encode()).hexdigest()
    core.CommContextManager.set_device_id(device.index)
    store = core.create_or_get_global_tcp_store()
    core.CommContextManager.create_nccl_comm_context(store, str(ring.id), ring.rank, ring.size, members)


def _greet(link: Ring) -> None:
    """NCCL connects each direction of a link on first use, which must not happen in the middle of a schedule."""
    # A ring's ops run on a stream of its own until one of its all-reduces moves it to the compute stream.
    collectives.all_reduce(ops.constant(0), link)
    for sender in (0, 1):
        if link.rank == sender:
            collectives.send(ops.constant(0), link)
        else:
            collectives.receive([1], "float32", link)
