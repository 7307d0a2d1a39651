"""Models on the Hugging Face hub, fetched into its client's cache."""

import re
from collections.abc import Callable
from pathlib import Path

from gpt_static.errors import InputError
from gpt_static.interchange.companions import GENERATION_FILE
from gpt_static.interchange.files.weight_files import INDEX, read_index
from gpt_static.tokenizer.spec import ADDED_FILE, SETTINGS_FILE, SPECIAL_FILE, TEMPLATE_FILES


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.is_dir()


def download(name: str, check_config: Callable[[Path], object]) -> Path:
    """The model's local folder. `check_config` may refuse it before its weights are fetched."""
    config = _fetch(name, "config.json")
    if config is None:
        raise InputError(f"{name} on the Hugging Face hub has no config.json, or is not cached and out of reach.")
    check_config(config.parent)
    if _fetch(name, "model.safetensors") is None:
        index = _fetch(name, f"model.safetensors{INDEX}")
        if index is None:
            raise InputError(f"{name} on the Hugging Face hub has no safetensors weights, or they are out of reach.")
        for piece in sorted(set(read_index(index).values())):
            _fetch(name, piece)
    for file in (SETTINGS_FILE, SPECIAL_FILE, ADDED_FILE, *TEMPLATE_FILES, GENERATION_FILE):
        _fetch(name, file)
    if _fetch(name, "tokenizer.json") is None and _fetch(name, "vocab.json"):
        _fetch(name, "merges.txt")
    return config.parent


def _fetch(name: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The errors of the hub and of its HTTP client share no other base.
        raise InputError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not give its {file} "
            f"({type(error).__name__}). Check the name and the network."
        ) from None
