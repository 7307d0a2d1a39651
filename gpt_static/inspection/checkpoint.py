"""Describe a checkpoint of any format, and read all of it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.native import NativeCheckpoint
from gpt_static.checkpoint.tensors import check_shapes
from gpt_static.errors import InputError
from gpt_static.interchange.origin import open_model
from gpt_static.model.families import build_model


def describe_checkpoint(path: Path) -> dict[str, Any]:
    origin = open_model(str(path))
    model, weights = build_model(origin.config), origin.weights
    facts: dict[str, Any] = {"kind": "checkpoint", "format": origin.format, "parameters": model.size}
    facts["config"] = origin.config.to_json()
    if weights is None:
        return facts | {"kind": "model config", "problems": []}
    facts["optimizer_state"] = len(weights.shapes) > len(model.shapes)
    if isinstance(weights, NativeCheckpoint):
        records = {"progress": weights.manifest.progress, "data": weights.manifest.stream}
        facts |= {name: dataclasses.asdict(record) for name, record in records.items() if record}
    try:
        check_shapes(weights.shapes, model.shapes, path)
        problems = [
            f"{name} holds values that are not finite."
            for name, shape in weights.shapes.items()
            if not np.isfinite(weights.read(name, Box.whole(shape))).all()
        ]
    except InputError as error:
        problems = [str(error)]
    return facts | {"problems": problems}
