"""Hugging Face's model folders."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.tensors import TensorSource
from gpt_static.config.model import ModelConfig
from gpt_static.errors import InputError
from gpt_static.files import write_json
from gpt_static.interchange.files.safetensors_file import write_safetensors
from gpt_static.interchange.mappings import GPT2, QKV, HuggingFaceFamily
from gpt_static.interchange.mappings_llama import LLAMA
from gpt_static.interchange.renaming import Exported

HUGGING_FACE = (GPT2, LLAMA)


def family_of(content: Mapping[str, Any]) -> HuggingFaceFamily | None:
    """None if the config is not one of Hugging Face's that we know."""
    return next((family for family in HUGGING_FACE if content.get("model_type") in family.model_types), None)


def read_config(family: HuggingFaceFamily, content: Mapping[str, Any]) -> ModelConfig:
    content = family.normalize(content)
    for name, supported in family.supported.items():
        if content.get(name, supported[0]) not in supported:
            raise InputError(f"{name} is {content[name]!r}, but only {' or '.join(map(repr, supported))} is read.")
    values = {ours: content.get(key, default) for ours, (key, default) in family.keys.items()}
    values |= {name: content[name] for name in family.own_keys if name in content}
    try:
        return ModelConfig.from_json(values | {"model_type": family.our_types[0]})
    except InputError as error:
        theirs = {ours: key for ours, (key, _) in family.keys.items() if key in content}
        raise InputError(re.sub(r"\w+", lambda word: theirs.get(word[0], word[0]), str(error))) from None


def write(folder: Path, config: ModelConfig, weights: TensorSource) -> None:
    family = next(family for family in HUGGING_FACE if config.model_type in family.our_types)
    if config.layer_sharing:
        weights = _Unshared(weights)
        config = dataclasses.replace(config, layer_sharing=False, num_hidden_layers=2 * config.num_hidden_layers)
    content = {"model_type": family.model_types[0], "architectures": [family.architecture], "dtype": "float32"}
    options = {name: supported[0] for name, supported in family.supported.items() if supported[0] is not None}
    sizes = {key: getattr(config, ours) for ours, (key, _) in family.keys.items()}
    write_json(folder / "config.json", {**content, **options, **sizes, **family.written(config)})
    weights = weights if config.scale_qk_coeff == 1 else _ScaledQueries(weights, config)
    exported = Exported(weights, family.names(config), config)
    write_safetensors(folder / "model.safetensors", exported.shapes, exported.bands, "pt")


class _Unshared:
    """transformers runs each block once, so it gets each shared one twice."""

    def __init__(self, source: TensorSource) -> None:
        self._source = source
        self._originals = {_renumbered(name, turn): name for name in source.shapes for turn in (0, 1)}
        self.shapes = {name: source.shapes[original] for name, original in self._originals.items()}

    def read(self, name: str, box: Box) -> NDArray[np.float32]:
        return self._source.read(self._originals[name], box)


def _renumbered(name: str, turn: int) -> str:
    return re.sub(r"(?<=layers\.)\d+", lambda layer: str(2 * int(layer[0]) + turn), name)


@dataclasses.dataclass(frozen=True)
class _ScaledQueries:
    """transformers has no scale_qk_coeff, so the query weights take it in."""

    source: TensorSource
    config: ModelConfig

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self.source.shapes

    def read(self, name: str, box: Box) -> NDArray[np.float32]:
        values = self.source.read(name, box)
        if name.split(".")[-2] != QKV.split(".")[-2]:
            return values
        is_query = np.arange(box.start[-1], box.stop[-1]) // self.config.head_size % 3 == 0
        return values * np.where(is_query, self.config.scale_qk_coeff**0.5, 1).astype(np.float32)
