"""The time that two workers wait for a slow link, with and without --overlap_comm. They take turns.

Each run has a network namespace of its own, whose loopback `tc` throttles. That needs iproute2, and root or user
namespaces. The rate is set so that, without overlap, about a third of a step is spent waiting.
"""

import argparse
import json
import shlex
import statistics
import tempfile
from pathlib import Path

from harness import SHAPES, cpu_name, our_command, started, take_turns, write_inputs

SHAPE = SHAPES["small"]
# Each layout, and how often a worker sends half of the weights' bytes in a step.
LAYOUTS = {"dp2": ({"dp_degree": 2}, 2), "stage3": ({"sharding_degree": 2, "sharding_stage": 3}, 3)}
WEIGHT_BITS = 32 * 12 * SHAPE.layers * SHAPE.hidden**2


def on_link(command: list[str], bits_a_second: float | None) -> list[str]:
    steps = ["ip link set lo up"]
    if bits_a_second:
        steps.append(f"tc qdisc add dev lo root tbf rate {bits_a_second:.0f}bit burst 256kb limit 64mb")
    steps.append(f"GPT_STATIC_SHARED_MEMORY=0 exec {shlex.join(command)}")
    return ["unshare", "--map-root-user", "--net", "sh", "-c", " && ".join(steps)]


def losses(run: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()[:5]]


def compare(layout: str, folder: Path, rounds: int) -> str:
    write_inputs(SHAPE, folder)
    flags, halves = LAYOUTS[layout]

    def command(name: str, overlap: bool, rate: float | None) -> list[str]:
        return on_link(our_command(SHAPE, folder, folder / name, overlap_comm=overlap, **flags), rate)

    with started({"free": command("free", False, None)}) as free:
        rate = halves * WEIGHT_BITS / (free["free"].turn(3) / 2)  # Both directions share the one queue.
        with started({"off": command("off", False, rate), "on": command("on", True, rate)}) as throttled:
            times = take_turns(free | throttled, rounds, 3)
    if losses(folder / "on") != losses(folder / "off"):
        raise SystemExit(f"Overlap changed the losses of {layout}.")
    step = {name: statistics.median(turns) for name, turns in times.items()}
    off, on = (statistics.median(map(float.__sub__, times[name], times["free"])) for name in ("off", "on"))
    cells = [layout, f"{rate / 1e9:.1f}", " / ".join(f"{1000 * each:.0f}" for each in step.values())]
    return f"| {' | '.join(cells)} | {off / step['off']:.0%} | {1000 * off:.0f} / {1000 * on:.0f} | {on / off:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print(f"{cpu_name()}. {SHAPE}\n")
    print("| Layout | Gbit/s | ms a step: free link / off / on | Waiting, off | Exposed ms: off / on | Ratio |")
    print("|---|---|---|---|---|---|", flush=True)
    for layout in flags.layouts:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(layout, Path(folder), flags.rounds), flush=True)


if __name__ == "__main__":
    main()
