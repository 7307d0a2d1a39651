"""Play the pipeline's real schedules on a clock, and compare their idle time with theory."""

from collections.abc import Sequence

from gpt_static.parallel.schedule import BACKWARD, FORWARD, Task, training_schedule

COSTS = {FORWARD: 1, BACKWARD: 2}


def simulated_bubble(orders: Sequence[Sequence[Task]]) -> float:
    """The share of a step for which a stage idles. A transfer takes no time, but its ends wait for each other."""
    stages = len(orders)
    places, clocks = [0] * stages, [0] * stages
    while any(place < len(order) for place, order in zip(places, orders, strict=True)):
        before = sum(places)
        for stage in (stage for stage in range(stages) if places[stage] < len(orders[stage])):
            kind, _, direction = orders[stage][places[stage]].job.partition("_")
            peer = (stage + (1 if direction == FORWARD else -1)) % stages
            if not direction:
                clocks[stage] += COSTS.get(kind, 0)
                places[stage] += 1
            elif kind == "send" and orders[peer][places[peer]].job == f"receive_{direction}":
                clocks[stage] = clocks[peer] = max(clocks[stage], clocks[peer])
                places[stage], places[peer] = places[stage] + 1, places[peer] + 1
        if sum(places) == before:
            raise RuntimeError("The schedule deadlocks")
    return 1 - sum(COSTS.get(task.job, 0) for task in orders[0]) / max(clocks)


def main() -> None:
    print("| Stages | Micro-batches | Chunks | Simulated | Theory |\n|---|---|---|---|---|")
    for stages, count in ((2, 4), (4, 8), (8, 32)):
        for chunks in (1, 2, 4):
            found = simulated_bubble(training_schedule(stages, count, chunks))
            theory = (stages - 1) / (chunks * count + stages - 1)
            print(f"| {stages} | {count} | {chunks} | {found:.1%} | {theory:.1%} |")


if __name__ == "__main__":
    main()
