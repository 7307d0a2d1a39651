"""Time a step of an 8-expert top-2 model beside transformers', and beside our dense one of the same active size.

transformers needs an environment of its own, which `scripts/setup_peers.sh transformers` makes.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import SHAPES, cpu_name, our_command, speedup, started, take_turns, write_inputs
from llama import PEER, PEER_PYTHON

from gpt_static.files import write_json
from gpt_static.model.families.llama import Llama
from gpt_static.model.families.mixtral import Mixtral
from gpt_static.model.rotary_decoder import shape

PATHS = ("eager", "grouped_mm", "grouped_mm+compiled")
"""transformers' `batched_mm` is left out: it copies an expert's weights for each choice, 7 GB a layer by default."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", default=PEER_PYTHON)
    parser.add_argument(
        "--paths", nargs="*", default=PATHS, help="Of transformers: an experts_implementation[+compiled]."
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    flags = parser.parse_args()
    run = SHAPES[flags.shape]
    sizes = shape(run.layers, run.hidden, run.heads, 2, 2 * run.hidden)
    sizes |= {"vocab_size": run.vocabulary, "max_position_embeddings": run.seq_len}
    configs = {"ours": Mixtral(**sizes), "dense": replace(Llama(**sizes), intermediate_size=4 * run.hidden)}
    with tempfile.TemporaryDirectory() as scratch:
        folder, commands = Path(scratch), {}
        for name, config in configs.items():
            write_inputs(run, folder / name)
            write_json(folder / name / "config.json", config.hugging_face_config())
            commands[name] = our_command(run, folder / name, folder / name / "run")
        for path in flags.paths:
            experts, _, mode = path.partition("+")
            keys = {"experts_implementation": experts, "output_router_logits": True}
            write_json(folder / f"{path}.json", configs["ours"].hugging_face_config() | keys)
            arguments = folder / f"{path}.json", run.seq_len, run.batch, mode, configs["ours"].build().size
            commands[path] = [flags.peer_python, "-c", PEER, *map(str, arguments)]
        with started(commands) as trainers:
            times = take_turns(trainers, flags.rounds, 2.0)
    print(f"{cpu_name()}, {run}\n| Run | ms a step | Ours is faster by |\n|---|---|---|")
    for name, own in times.items():
        print(f"| {name} | {1000 * statistics.median(own):.0f} | {speedup(times['ours'], own)} |")
    ratios = {name: statistics.median(b / a for a, b in zip(times["ours"], times[name], strict=True)) for name in times}
    if ratios["dense"] < 1 / 1.3 or any(ratios[path] < 1.5 for path in flags.paths):
        raise SystemExit(
            "Missed a target: 1.5 times transformers' speed, and at most 1.3 times the dense model's time."
        )


if __name__ == "__main__":
    main()
