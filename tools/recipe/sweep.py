"""The trials behind --time_budget's rule. It adds to a file of results, and skips the trials that are there.

Step times are measured first, one at a time on all cores. They turn each budget into a number of steps. The trials
then run side by side on one thread each, since their losses do not depend on their speed.
"""

import argparse
import contextlib
import io
import json
import math
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import gpt_static
from gpt_static.data.corpus import open_corpus
from gpt_static.planning.recipe import LADDER, SETTLED, Shape

SEQ_LEN = 64
_VALIDATION_TOKENS, _ROUNDS = 50_000, 4


@dataclass(frozen=True)
class Trial:
    corpus: str
    seconds: float
    layers: int
    width: int
    batch: int
    optimizer: str = "muon"
    max_lr: float = 0.014
    muon_momentum: float = 0.9
    wsd_decay_rate: float = 0.6
    embedding_std: float = 0.2
    train_tokens: int = 0
    passes: int = 0
    """In place of `seconds`: so many times over only the first `train_tokens`."""


def design(corpus: str) -> Iterator[Trial]:
    """One thing at a time is varied, around a centre for each budget."""
    short, long = Trial(corpus, 3, 3, 64, 20), Trial(corpus, 12, 3, 96, 32, max_lr=0.01)
    for centre, shapes in ((short, (Shape(2, 32), *LADDER[:3])), (long, LADDER[:4])):
        yield centre
        yield from (replace(centre, layers=layers, width=width) for layers, width in shapes)
        for factor in (0.5, 2):
            yield replace(centre, batch=round(factor * centre.batch))
            yield replace(centre, max_lr=factor * centre.max_lr)
    knobs = {"embedding_std": (0.04, 1.0), "wsd_decay_rate": (0.3, 0.9), "muon_momentum": (0.8, 0.95)}
    for name, values in knobs.items():
        changes: list[dict[str, Any]] = [{name: value} for value in values]
        yield from (replace(short, **change) for change in changes)
    yield from (replace(short, optimizer="adamw", max_lr=rate) for rate in (0.0035, 0.007, 0.014))
    for passes in (2, 4, 8):
        yield replace(short, seconds=0, train_tokens=160_000, passes=passes)  # One parameter a token.


def train(trial: Trial, prefix: str, steps: int, *, validate: bool) -> list[dict[str, Any]]:
    corpus = open_corpus(prefix)
    sizes = Shape(trial.layers, trial.width).config(corpus.vocab_size or 0, SEQ_LEN, trial.embedding_std)
    share = 100 * trial.train_tokens / corpus.tokens if trial.train_tokens else 90
    named = "optimizer", "max_lr", "muon_momentum", "wsd_decay_rate"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        gpt_static.pretrain(
            model_name_or_path=json.dumps(sizes),
            input_dir=prefix,
            output_dir=folder,
            split=f"{share},{100 - share}",
            micro_batch_size=trial.batch,
            max_steps=steps,
            save_steps=steps,
            eval_freq=steps,
            eval_iters=validate * _VALIDATION_TOKENS // (SEQ_LEN * trial.batch),
            logging_freq=steps,
            report_to="none",
            **(SETTLED | {name: getattr(trial, name) for name in named}),
        )
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def run(job: tuple[Trial, str, float]) -> dict[str, Any]:
    trial, prefix, step_seconds = job
    steps = round(trial.seconds / step_seconds + trial.passes * trial.train_tokens / (trial.batch * SEQ_LEN))
    loss = train(trial, prefix, steps, validate=True)[-1]["loss"]
    found = {"vocab_size": open_corpus(prefix).vocab_size, "step_seconds": step_seconds, "steps": steps}
    return asdict(trial) | found | {"loss": round(loss, 4)}


def cost_key(row: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(row[name] for name in ("vocab_size", "layers", "width", "batch", "optimizer"))


def measure(jobs: dict[tuple[Any, ...], tuple[Trial, str]]) -> dict[tuple[Any, ...], float]:
    """Each one's seconds a step, in the quietest of several alternating rounds."""
    costs = dict.fromkeys(jobs, math.inf)
    for key, (trial, prefix) in [*jobs.items()] * _ROUNDS:
        speed = statistics.median(row["tokens_per_second"] for row in train(trial, prefix, 12, validate=False))
        costs[key] = min(costs[key], round(trial.batch * SEQ_LEN / speed, 5))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("prefixes", nargs="+", help="Prepared datasets of at least 3 million tokens.")
    flags = parser.parse_args()
    done = [json.loads(line) for line in flags.results.read_text().splitlines()] if flags.results.exists() else []
    known = {Trial(**{name: row[name] for name in Trial.__annotations__}) for row in done}
    wanted = [(trial, prefix) for prefix in flags.prefixes for trial in dict.fromkeys(design(Path(prefix).name))]
    keys = {job: cost_key(asdict(job[0]) | {"vocab_size": open_corpus(job[1]).vocab_size}) for job in wanted}
    costs = {cost_key(row): row["step_seconds"] for row in done}
    costs |= measure({key: job for job, key in keys.items() if key not in costs})
    jobs = [(*job, costs[key]) for job, key in keys.items() if job[0] not in known]
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool() as pool, flags.results.open("a") as results:
        for row in pool.imap_unordered(run, jobs):
            print(json.dumps(row), file=results, flush=True)


if __name__ == "__main__":
    main()
