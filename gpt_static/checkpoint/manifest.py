"""The versioned table of contents of a native checkpoint. docs/checkpoints.md describes the format."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gpt_static.checkpoint.boxes import Box
from gpt_static.errors import InputError
from gpt_static.files import read_json_object, write_json

FORMAT = "gpt-static checkpoint"
VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """The counters from which a run goes on. No generator state is needed."""

    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    consumed_samples: int = 0
    consumed_tokens: int = 0
    loss_scale: float = 0.0
    """0 until a float16 step has run."""
    steps_at_scale: int = 0


@dataclass(frozen=True)
class SampleStream:
    """What decides sample `i`. A resumed run must have the same."""

    fingerprint: str
    split: str
    max_seq_len: int
    seed: int


@dataclass(frozen=True)
class StoredPiece:
    file: str
    key: str
    box: Box
    crc32: int


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    pieces: tuple[StoredPiece, ...]

    def is_complete(self) -> bool:
        """Whether the pieces cover the tensor exactly once."""
        boxes = sorted((piece.box for piece in self.pieces), key=lambda box: box.start)
        whole = Box.whole(self.shape)
        if any(len(box.shape) != len(self.shape) or box.overlap(whole) != box for box in boxes):
            return False
        for index, box in enumerate(boxes):
            for other in itertools.islice(boxes, index + 1, None):
                if other.start[0] >= box.stop[0]:
                    break
                if box.overlap(other).size:
                    return False
        return sum(box.size for box in boxes) == whole.size


@dataclass(frozen=True)
class Manifest:
    tensors: Mapping[str, StoredTensor]
    progress: Progress | None = None
    """None in a checkpoint that holds weights alone."""
    stream: SampleStream | None = None

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = read_json_object(path)
        version = content.get("version")
        if content.get("format") != FORMAT or type(version) is not int or version < 1:
            raise InputError(f"{path} is not the manifest of a gpt-static checkpoint.")
        if version > VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, and this gpt-static reads up to {VERSION}. Upgrade gpt-static."
            )
        try:
            tensors = {name: _tensor(entry) for name, entry in content["tensors"].items()}
            progress, stream = content["progress"], content["stream"]
            return cls(tensors, progress and _record(Progress, progress), stream and _record(SampleStream, stream))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {type(error).__name__}: {error}.") from None


class NewerFormatError(InputError):
    """Not damage: a later release wrote the file."""


def _tensor(entry: Any) -> StoredTensor:
    pieces = []
    for piece in entry["pieces"]:
        if Path(piece["file"]).name != piece["file"]:
            raise ValueError(f"the piece file {piece['file']!r} is outside the checkpoint's folder")
        box = Box(_counts(piece["box"]["start"]), _counts(piece["box"]["shape"]))
        if len(box.start) != len(box.shape):
            raise ValueError(f"{box} is not a box")
        pieces.append(StoredPiece(piece["file"], str(piece["key"]), box, piece["crc32"]))
    return StoredTensor(_counts(entry["shape"]), tuple(pieces))


def _counts(values: Any) -> tuple[int, ...]:
    if not values or any(type(value) is not int or value < 0 for value in values):
        raise ValueError(f"{values!r} is not a list of sizes")
    return tuple(values)


def _record(cls: type[T], values: Any) -> T:
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        value = values[field.name]
        if type(value) is not field.type or (field.type is not str and not 0 <= value < float("inf")):
            raise ValueError(f"{field.name} is {value!r}")
    return cls(**values)
