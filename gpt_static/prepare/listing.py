"""From the names in --input_path to files, in an order that is the same on every machine."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from gpt_static.errors import InputError
from gpt_static.prepare.saved_datasets import MAX_STATE_BYTES, in_order
from gpt_static.tokenizer.spec import SPEC_FILE

# What systems, dataset exports and `prepare` itself leave beside the data.
_COMPANION = re.compile(
    r"(readme|licen[sc]e)(\.(md|txt|rst))?|_success|_(common_)?metadata|dataset_infos?\.json|thumbs\.db|desktop\.ini"
    r"|.*(_ids\.np[yz]|_idx\.npz|\.bin|\.idx|\.lsm|\.meta\.npz)|cache-[0-9a-f]{16}\w*\.arrow",
    re.IGNORECASE,
)


def is_data(name: PurePath) -> bool:
    """Whether a file found in a folder or an archive, under this relative name, belongs to the corpus."""
    return not any(map(_is_hidden, name.parts)) and not _COMPANION.fullmatch(name.name)


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part != "..") or part == "__MACOSX"


def list_files(names: Sequence[str]) -> list[Path]:
    """Names keep their order. What a folder or a pattern stands for is sorted by path, but for saved datasets."""
    files: list[Path] = []
    for name in map(os.path.expanduser, names):
        matches = [name] if os.path.lexists(name) else glob.glob(name, recursive=True)
        if not matches:
            problem = "matches no file" if glob.escape(name) != name else "does not exist"
            raise InputError(f"--input_path {name} {problem}. Check it.")
        found: set[Path] = set()
        for path in map(Path, matches):
            found.update(_walk(path, ()) if os.path.isdir(path) else [path])
        listed = list(found) if os.path.isfile(name) else in_order(found, _read_state)
        if not listed:
            raise InputError(f"--input_path {name} holds no data files. Name a folder that does.")
        files += listed
    for path in files:
        if not os.path.isfile(path):
            problem = "is not a regular file. Save it to one" if os.path.exists(path) else "does not exist. Check it"
            raise InputError(f"--input_path {path} {problem}.")
    return files


def _read_state(path: Path) -> bytes | None:
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return file.read(MAX_STATE_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back to a parent.
        return
    try:
        entries = [entry for entry in folder.iterdir() if not _is_hidden(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot read --input_path {folder}: {error.strerror}.") from None
    for entry in entries:
        if not os.path.isdir(entry):
            if is_data(PurePath(entry.name)):
                yield entry
        elif not os.path.exists(entry / SPEC_FILE):
            yield from _walk(entry, (*above, folder.resolve()))
