"""What a model's name or path stands for."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from gpt_static.checkpoint.native import NativeCheckpoint, is_native
from gpt_static.checkpoint.tensors import TensorSource
from gpt_static.config.model import ModelConfig, read_model_config
from gpt_static.config.presets import PRESETS
from gpt_static.errors import InputError

_WEIGHT_FILES = ("*.pdparams", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.index.json", "static_vars*")


@dataclass(frozen=True)
class Origin:
    config: ModelConfig
    description: str
    weights: TensorSource | None = None
    """None where only the sizes are given."""
    folder: Path | None = None


def open_model(name_or_path: str) -> Origin:
    folder = Path(name_or_path)
    if not folder.is_dir():
        if name_or_path in PRESETS:
            return Origin(PRESETS[name_or_path], f"the preset {name_or_path}, with random weights")
        close = difflib.get_close_matches(name_or_path, PRESETS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The presets are {', '.join(PRESETS)}."
        raise InputError(f"The model {name_or_path!r} is neither a folder nor a preset. {hint}")
    config = read_model_config(folder)
    if is_native(folder):
        return Origin(config, f"the checkpoint {folder}", NativeCheckpoint(folder), folder)
    for pattern in _WEIGHT_FILES:
        for path in folder.glob(pattern):
            raise InputError(f"{path} holds weights in a format that gpt-static does not read. Move config.json away.")
    return Origin(config, f"the sizes in {folder}, with random weights", folder=folder)
