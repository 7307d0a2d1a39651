"""A converted folder appears whole or not at all, and replaces nothing but a model."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt_static.errors import InputError
from gpt_static.files import sync
from gpt_static.interchange.companions import GENERATION_FILE
from gpt_static.tokenizer.spec import ADDED_FILE, SPEC_FILE, TEMPLATE_FILES, TEMPLATE_FOLDER, TOKENIZER_FILES

_MODEL_FILES = frozenset(
    {"config.json", "static_vars", "model.safetensors", "model_state.pdparams", "vocab.json", "merges.txt"}
    | {SPEC_FILE, *TOKENIZER_FILES, ADDED_FILE, *TEMPLATE_FILES, TEMPLATE_FOLDER, GENERATION_FILE}
)


def check_destination(folder: Path, overwrite: bool) -> None:
    if folder.resolve() == Path.cwd():
        raise InputError("The destination is the current folder. Name a new folder.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {folder}: {nearest} is not a folder. Name a new folder.")
    names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if names and not overwrite:
        raise InputError(f"{folder} already exists. Name a new folder, or pass --overwrite to replace it.")
    for name in names:
        if name not in _MODEL_FILES:
            raise InputError(f"--overwrite would delete {folder / name}, which is no part of a model. Move it away.")


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` if the block ends well, and is removed if not."""
    target = folder.resolve()
    nearest = next(parent for parent in target.parents if parent.exists())
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name[:64]}.", nearest))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        for path in (*new.iterdir(), new):
            sync(path)
        check_destination(folder, overwrite)  # It may have appeared meanwhile.
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rename(old)
        new.rename(target)
        sync(target.parent)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)
