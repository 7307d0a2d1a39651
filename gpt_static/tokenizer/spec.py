"""A tokenizer as plain data, which travels from `prepare` through the dataset into each checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt_static.errors import InputError
from gpt_static.files import atomic_file, read_json_object, write_json

Ids = NDArray[np.integer[Any]]

VERSION = 1
SPEC_FILE = "gpt_static_tokenizer.json"
JSON_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
CPM_FILE = "sentencepiece.model"
TOKENIZER_FILES = (*JSON_FILES, CPM_FILE)


@dataclass(frozen=True)
class TokenizerSpec:
    """`name` is for people to read; `kind` says which code opens `files`."""

    name: str
    kind: str
    vocab_size: int
    eos_id: int | None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def save(self, folder: Path) -> None:
        """Write the files from which `load_tokenizer(folder)` restores this tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            with atomic_file(folder / name) as stream:
                stream.write(content)
        write_json(folder / SPEC_FILE, {"version": VERSION} | self.to_record())

    @classmethod
    def load(cls, folder: Path) -> "TokenizerSpec":
        """The inverse of `save`."""
        path = folder / SPEC_FILE
        record = read_json_object(path)
        try:
            if record["version"] <= VERSION:
                return cls.from_record(record, lambda name: (folder / name).read_bytes())
        except (KeyError, TypeError, ValueError, OSError) as error:
            raise InputError(f"The tokenizer in {folder} is damaged ({error}). Copy its files again.") from None
        raise InputError(
            f"{path} has version {record['version']}, and this gpt-static reads up to {VERSION}. Upgrade gpt-static."
        )

    def to_record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "vocab_size": self.vocab_size,
            "eos_id": self.eos_id,
            "files": list(self.files),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any], read: Callable[[str], bytes]) -> "TokenizerSpec":
        # Datasets are passed around, and these names become paths in a checkpoint.
        if unknown := [name for name in record["files"] if name not in TOKENIZER_FILES]:
            raise ValueError(f"{unknown[0]} is not a tokenizer's file")
        eos_id = None if record["eos_id"] is None else int(record["eos_id"])
        files = {name: read(name) for name in record["files"]}
        return cls(str(record["name"]), str(record["kind"]), int(record["vocab_size"]), eos_id, files)
