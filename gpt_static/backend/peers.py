"""This worker's place among the others, and what they tell each other outside programs."""

from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import fleet

from gpt_static.backend.graph import editing


class Peers:
    def __init__(self, strategy: Any) -> None:
        # In dygraph mode fleet.init would open groups of its own, which hang on Gloo.
        with editing(paddle.static.Program()):
            fleet.init(is_collective=True, strategy=strategy)
        self.rank: int = fleet.worker_index()
        self.size: int = fleet.worker_num()
        self.store = core.create_or_get_global_tcp_store() if self.size > 1 else None
        self._round = 0

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.store is not None:
            self._round += 1
            key = f"gpt_static/barrier/{self._round}"
            if self.store.add(key, 1) == self.size:
                self.store.set(f"{key}/open", "1")
            self.store.wait(f"{key}/open")
