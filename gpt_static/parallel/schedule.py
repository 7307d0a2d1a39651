"""The order in which each pipeline stage runs its jobs, as plain data."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

FORWARD, BACKWARD, UPDATE = "forward", "backward", "update"


class Task(NamedTuple):
    job: str
    micro_batch: int


def send_job(direction: str) -> str:
    return f"send_{direction}"


def receive_job(direction: str) -> str:
    return f"receive_{direction}"


def training_schedule(stages: int, micro_batches: int) -> list[list[Task]]:
    """1F1B: a stage runs ahead only until the last stage is busy, so it holds at most `stages` micro-batches."""
    orders = []
    for stage in range(stages):
        ahead = min(stages - 1 - stage, micro_batches)
        order = [Task(FORWARD, index) for index in range(ahead)]
        for index in range(micro_batches):
            order += [Task(FORWARD, index + ahead)] if index + ahead < micro_batches else []
            order.append(Task(BACKWARD, index))
        orders.append(order)
    return _with_transfers(orders)


def evaluation_schedule(stages: int, micro_batches: int) -> list[list[Task]]:
    return _with_transfers([[Task(FORWARD, index) for index in range(micro_batches)] for _ in range(stages)])


def _with_transfers(orders: Sequence[Sequence[Task]]) -> list[list[Task]]:
    """Add the sends and receives between stages, and the closing update.

    A send may block until it is received, so both ends of a link must issue transfers in one order. The stages are
    played in ticks of one job each, and every transfer goes into both lists at once, just before the tick that reads
    it. All lists then follow one global order, in which the earliest unfinished task can always run.
    """
    waiting = [deque(order) for order in orders]
    lists: list[list[Task]] = [[] for _ in orders]
    done: set[tuple[int, Task]] = set()

    def source(stage: int, task: Task) -> int | None:
        neighbour = stage - 1 if task.job == FORWARD else stage + 1
        return neighbour if 0 <= neighbour < len(orders) else None

    while any(waiting):
        heads = [(stage, queue[0], source(stage, queue[0])) for stage, queue in enumerate(waiting) if queue]
        ready = [(stage, task, sender) for stage, task, sender in heads if sender is None or (sender, task) in done]
        if not ready:
            raise AssertionError("The stages wait for each other")
        transfers = [(stage, task, sender) for stage, task, sender in ready if sender is not None]
        # Even links first, then odd ones, so that no transfer waits for a chain of others.
        for stage, task, sender in sorted(transfers, key=lambda t: (min(t[0], t[2]) % 2, t[1].job != FORWARD)):
            lists[sender].append(task._replace(job=send_job(task.job)))
            lists[stage].append(task._replace(job=receive_job(task.job)))
        for stage, task, _ in ready:
            lists[stage].append(waiting[stage].popleft())
            done.add((stage, task))
    return [[*tasks, Task(UPDATE, 0)] for tasks in lists]


def layers_of_stages(layers: int, stages: int) -> list[range]:
    """Spare layers go to the stages before the last, which also has the vocabulary head to run."""
    counts = [layers // stages] * stages
    for spare in range(layers % stages):
        counts[stages - 2 - spare] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]
