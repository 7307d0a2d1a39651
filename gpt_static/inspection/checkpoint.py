"""Describe a checkpoint of any format, and read all of it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.native import NativeCheckpoint
from gpt_static.errors import InputError, warn
from gpt_static.interchange.origin import open_model
from gpt_static.registry import Registry


def describe_checkpoint(path: Path, registry: Registry) -> dict[str, Any]:
    origin = open_model(str(path), registry)
    warn(*origin.warnings)
    model, weights = origin.config.build(), origin.weights
    facts: dict[str, Any] = {"kind": "checkpoint", "format": origin.format, "parameters": model.size}
    facts["config"] = origin.config.to_json()
    if weights is None:
        return facts | {"kind": "model config", "problems": []}
    facts["optimizer_state"] = len(weights.shapes) > len(model.shapes)
    if facts["optimizer_state"]:
        facts["optimizer"] = origin.extensions.optimizer
    if isinstance(weights, NativeCheckpoint):
        records = {"progress": weights.manifest.progress, "data": weights.manifest.stream}
        facts |= {name: dataclasses.asdict(record) for name, record in records.items() if record}
        facts.get("progress", {}).pop("recent", None)
        facts.get("progress", {}).pop("schedule", None)
        if stream := weights.manifest.stream:
            del facts["data"]["mixes"], facts["data"]["names"]
            if len(stream.mixes) > 1:
                facts["data"]["mixes_from_step"] = [mix.start_step for mix in stream.mixes]
    try:
        origin.check(model, path)
        problems = [
            f"{name} holds values that are not finite."
            for name, shape in weights.shapes.items()
            if not np.isfinite(weights.read(name, Box.whole(shape))).all()
        ]
    except InputError as error:
        problems = [str(error)]
    return facts | {"problems": problems}
