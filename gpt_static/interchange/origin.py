"""What a model's name or path stands for."""

import difflib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from gpt_static.checkpoint.native import VARIABLES, NativeCheckpoint, is_native
from gpt_static.checkpoint.run_folder import checkpoint_folder, saved_steps
from gpt_static.checkpoint.tensors import TensorSource
from gpt_static.config.model import CONFIG_NAMES, ModelConfig, config_file, read_model_config
from gpt_static.config.presets import HUB_NAMES, PRESETS
from gpt_static.errors import InputError
from gpt_static.files import read_json_object
from gpt_static.interchange import hub, huggingface, paddlenlp, static_vars
from gpt_static.interchange.files.weight_files import find_weights, read_weights
from gpt_static.interchange.renaming import Imported
from gpt_static.tokenizer.paddlenlp import named_resource


@dataclass(frozen=True)
class Origin:
    config: ModelConfig
    description: str
    weights: TensorSource | None = None
    """In our names and layout; `check_shapes` holds them to the model's table. None where only sizes are given."""
    folder: Path | None = None
    format: str = "sizes"
    """native, paddlenlp, static_vars or hf; without weights, sizes."""
    adam_updates: int | None = None
    """Set where `weights` holds Adam's moments for a new run to go on with: the updates behind them."""


def open_model(name_or_path: str) -> Origin:
    """Open a folder, weights file or hub name. A preset stands for its sizes, and a run for its newest checkpoint."""
    path = Path(os.path.expanduser(name_or_path))
    if name_or_path and os.path.exists(path):
        if path.is_dir() and path.name != VARIABLES:
            return _open_folder(path)
        return _open_native(path.parent) if path.is_dir() and is_native(path.parent) else _open_foreign(path)
    if name_or_path in PRESETS:
        return Origin(PRESETS[name_or_path], f"the preset {name_or_path}, with random weights")
    if hub.is_hub_name(name_or_path):
        folder = hub.download(name_or_path, _read_config)
        return replace(_open_folder(folder), description=f"{name_or_path} from the Hugging Face hub")
    close = difflib.get_close_matches(name_or_path, PRESETS, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The presets are {', '.join(PRESETS)}."
    raise InputError(
        f"The model {name_or_path!r} is neither a folder nor a preset. {hint} A hub name has the form OWNER/NAME."
    )


def open_pretrained(name_or_path: str) -> Origin:
    """Like `open_model`, but always with weights: a preset's name stands for the published ones."""
    origin = open_model(name_or_path)
    if origin.folder is None and name_or_path in HUB_NAMES:
        origin = open_model(HUB_NAMES[name_or_path])
    if origin.weights is not None:
        return origin
    if origin.folder is not None:
        raise InputError(f"{origin.folder} has a config but no weights. Name a checkpoint's folder.")
    path = named_resource(name_or_path, "weights")
    tensors = read_weights(path)
    weights = Imported(tensors, paddlenlp.names_of(tensors, origin.config), origin.config, path)
    return Origin(origin.config, f"PaddleNLP's pretrained {name_or_path}", weights, format="paddlenlp")


def _open_folder(folder: Path) -> Origin:
    if is_native(folder):
        return _open_native(folder)
    if (steps := saved_steps(folder)) and not any((folder / name).is_file() for name in CONFIG_NAMES):
        return _open_folder(checkpoint_folder(folder, steps[-1]))
    weights = find_weights(folder)
    if weights is None:
        return Origin(_read_config(folder), f"the sizes in {folder}, with random weights", folder=folder)
    return _open_foreign(weights)


def _open_native(folder: Path) -> Origin:
    config, checkpoint = read_model_config(folder), NativeCheckpoint(folder)
    manifest = checkpoint.manifest
    _check_depth(config, len(manifest.tensors), folder)
    updates = manifest.progress.updates if manifest.progress and not manifest.stream else None
    return Origin(config, f"the checkpoint {folder}", checkpoint, folder, "native", updates)


def _open_foreign(path: Path) -> Origin:
    folder, is_legacy = path.parent, path.name in (VARIABLES, f"{VARIABLES}.pdparams")
    config = _read_config(folder, has_weights=True)
    tensors = static_vars.read_variables(path) if is_legacy else read_weights(path)
    _check_depth(config, len(tensors), path)
    updates = None
    if is_legacy:
        kind, label, names = "static_vars", "static variables", static_vars.names_of(tensors, config.num_hidden_layers)
        updates = static_vars.adam_updates(tensors, path) if static_vars.has_moments(tensors) else None
    elif family := huggingface.family_of(read_json_object(config_file(folder))):
        kind, label, names = "hf", "Hugging Face weights", family.names(config)
    else:
        kind, label, names = "paddlenlp", "PaddleNLP weights", paddlenlp.names_of(tensors, config)
    return Origin(config, f"the {label} {path}", Imported(tensors, names, config, path), folder, kind, updates)


def _read_config(folder: Path, has_weights: bool = False) -> ModelConfig:
    path = config_file(folder)
    content = read_json_object(path)
    try:
        if family := huggingface.family_of(content):
            return huggingface.read_config(family, content)
        return paddlenlp.read_config(content) if has_weights else ModelConfig.from_json(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _check_depth(config: ModelConfig, tensors: int, where: Path) -> None:
    """Before anything is built for each layer of a config that may be damaged."""
    if config.num_hidden_layers > tensors:
        raise InputError(f"{where} has {tensors} tensors, too few for its config's {config.num_hidden_layers} layers.")
