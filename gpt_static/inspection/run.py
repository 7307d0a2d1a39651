"""Describe a run folder, and verify its checkpoints."""

import statistics
from pathlib import Path
from typing import Any

from gpt_static.checkpoint.native import NativeCheckpoint
from gpt_static.checkpoint.run_folder import checkpoint_folder, saved_steps
from gpt_static.errors import InputError
from gpt_static.train.report.metrics import METRICS, read_metrics


def is_run(path: Path) -> bool:
    return (path / METRICS).is_file() or bool(saved_steps(path))


def records_of(folder: Path, split: str) -> list[dict[str, Any]]:
    lines = read_metrics(folder / METRICS) if (folder / METRICS).is_file() else ()
    return [record for _, record in lines if record and record["split"] == split]


def describe_run(folder: Path) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": "run", "step": 0}
    if steps := records_of(folder, "train"):
        facts |= {key: steps[-1].get(key) for key in ("step", "loss", "learning_rate", "consumed_tokens")}
        facts["tokens_per_second"] = statistics.median(step.get("tokens_per_second") or 0 for step in steps)
        facts["skipped_steps"] = sum(bool(step.get("skipped")) for step in steps)
    for split in ("valid", "test"):
        scored = [
            {"step": r["step"], "loss": r["loss"]} for r in records_of(folder, split) if r.get("loss") is not None
        ]
        if scored:
            facts[f"last_{split}"] = scored[-1]
        if scored and split == "valid":
            facts["best_valid"] = min(scored, key=lambda record: record["loss"])
    facts["checkpoints"], facts["problems"] = saved_steps(folder), []
    for step in facts["checkpoints"]:
        try:
            NativeCheckpoint(checkpoint_folder(folder, step)).verify()
        except InputError as error:
            facts["problems"].append(str(error))
    return facts
