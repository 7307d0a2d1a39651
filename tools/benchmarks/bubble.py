"""Play the pipeline's real schedules on a clock, and compare their idle time with theory."""

from collections.abc import Sequence

from gpt_static.parallel.schedule import BACKWARD, FORWARD, WEIGHTS, Task, idle_share, training_schedule


def simulated_bubble(orders: Sequence[Sequence[Task]], forward: int = 1, inputs: int = 1, weights: int = 1) -> float:
    """The share of a step for which a stage idles, given the times of a forward job and of a backward job's halves.

    A transfer takes no time, but its ends wait for each other.
    """
    stages = len(orders)
    places, clocks = [0] * stages, [0] * stages
    split = {stage for stage, order in enumerate(orders) for task in order if task.job == WEIGHTS}

    def cost(stage: int, task: Task) -> int:
        return {FORWARD: forward, BACKWARD: inputs + weights * (stage not in split), WEIGHTS: weights}.get(task.job, 0)

    while any(place < len(order) for place, order in zip(places, orders, strict=True)):
        before = sum(places)
        for stage in (stage for stage in range(stages) if places[stage] < len(orders[stage])):
            kind, _, direction = orders[stage][places[stage]].job.partition("_")
            peer = (stage + (1 if direction == FORWARD else -1)) % stages
            if not direction:
                clocks[stage] += cost(stage, orders[stage][places[stage]])
                places[stage] += 1
            elif kind == "send" and orders[peer][places[peer]].job == f"receive_{direction}":
                clocks[stage] = clocks[peer] = max(clocks[stage], clocks[peer])
                places[stage], places[peer] = places[stage] + 1, places[peer] + 1
        if sum(places) == before:
            raise RuntimeError("The schedule deadlocks")
    return 1 - sum(cost(0, task) for task in orders[0]) / max(clocks)


def main() -> None:
    print("| Stages | Micro-batches | Chunks | Schedule | Simulated | Theory |\n|---|---|---|---|---|---|")
    for stages, count in ((2, 4), (4, 8), (8, 32)):
        for chunks in (1, 2, 4):
            for name in ("1F1B", "zero_bubble"):
                schedule = stages, count, chunks, name == "zero_bubble"
                found, theory = simulated_bubble(training_schedule(*schedule)), idle_share(*schedule)
                print(f"| {stages} | {count} | {chunks} | {name} | {found:.1%} | {theory:.1%} |")


if __name__ == "__main__":
    main()
