"""Time to a validation loss: --time_budget against nanoGPT's CPU recipe, in turns on the same cores.

The recipe runs in PyTorch, or with --against ours in gpt-static. Each budget is a share of the time that its training
steps took. All read the text as bytes, train on its first 90% and are scored on all of the rest, in windows of 64.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness import SHAPES, cpu_name

_SCRIPT = Path(__file__).parents[2] / "run_scripts" / "tiny_shakespeare.sh"
_STEPS, _WARM_UP, _RATES = 2000, 100, (1e-3, 1e-4)


def nanogpt(text: Path, compiled: bool) -> tuple[float, float]:
    """Seconds in training steps, without the first, which compiles; and the validation loss."""
    import torch
    from torch_gpt import GPT

    torch.manual_seed(0)
    symbols, ids = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).unique(return_inverse=True)
    shape = replace(SHAPES["tiny"], vocabulary=len(symbols))
    train, valid = ids.tensor_split([len(ids) * 9 // 10])
    model, size = GPT(shape), shape.seq_len + 1
    for block in model.blocks:
        for matrix in (block.out.weight, block.down.weight):
            torch.nn.init.normal_(matrix, std=0.02 / math.sqrt(2 * shape.layers))
        for linear in (block.qkv, block.out, block.up, block.down):
            linear.bias = None
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    forward, windows, stamps = torch.compile(model) if compiled else model, train.unfold(0, size, 1), []
    for step in range(1, _STEPS + 1):
        remaining = (1 + math.cos(math.pi * (step - _WARM_UP) / (_STEPS - _WARM_UP))) / 2
        for group in optimizer.param_groups:
            decayed = _RATES[1] + remaining * (_RATES[0] - _RATES[1])
            group["lr"] = _RATES[0] * step / _WARM_UP if step <= _WARM_UP else decayed
        batch = windows[torch.randint(len(windows), (shape.batch,))]
        forward(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        stamps.append(time.perf_counter())
    with torch.no_grad():
        batches = valid.unfold(0, size, shape.seq_len).split(64)
        total = sum(model(batch[:, :-1], batch[:, 1:].contiguous()).item() * len(batch) for batch in batches)
    return stamps[-1] - stamps[0], total / sum(map(len, batches))


def outcome(folder: Path) -> tuple[float, float]:
    records: list[dict[str, Any]] = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps, last = [each for each in records if each["split"] == "train"], records[-1]
    assert (last["split"], last["step"]) == ("valid", steps[-1]["step"])
    return sum(steps[0]["consumed_tokens"] / each["tokens_per_second"] for each in steps), last["loss"]


def run(*command: object) -> str:
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--against", choices=("eager", "compiled", "ours"), default="eager")
    parser.add_argument("--shares", type=float, nargs="+", default=[6, 10], help="What to divide the time by.")
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    print(cpu_name())
    for seed in range(flags.rounds):
        with tempfile.TemporaryDirectory() as name:
            folder, data = Path(name), Path(name, "data", "text")
            run("gpt-static", "prepare", "--input_path", flags.text, "--output_prefix", data, "--model_name", "bytes")
            common = ["--eval_iters", 10**6, "--seed", seed, "--device", "cpu"]
            if flags.against == "ours":
                run(_SCRIPT, flags.text, folder, "--eval_freq", _STEPS, *common)
                seconds, loss = outcome(folder)
            else:
                with ProcessPoolExecutor(1) as process:
                    seconds, loss = process.submit(nanogpt, flags.text, flags.against == "compiled").result()
            print(f"nanoGPT's recipe, {flags.against}: {seconds:.1f} s, loss {loss:.3f}", flush=True)
            for share in flags.shares:
                output = folder / f"budget{share}"
                given = ["--input_dir", data, "--output_dir", output, "--split", "90,10,0", "--max_seq_len", 64]
                log = run("gpt-static", "train", "--time_budget", f"{seconds / share:.2f}s", *given, *common)
                ours, reached = outcome(output)
                print(f"  1/{share:g} of it: {ours:.1f} s ({seconds / ours:.1f}x sooner), loss {reached:.3f}")
                print(*(f"    {line}" for line in log.splitlines() if line.startswith(("Model", "Schedule"))), sep="\n")


if __name__ == "__main__":
    main()
