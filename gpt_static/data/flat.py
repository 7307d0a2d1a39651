"""Flat token files as streams of ids, and their samples.

Finding the documents would mean reading every id. So a stream is one document to the shuffle, whatever its files say.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpt_static.data import _index
from gpt_static.data.batches import ENDS, UNTRAINED, check_id_range
from gpt_static.data.formats import flat_listing
from gpt_static.data.formats.flat_file import FIX, LAYOUT, FlatFile, describe
from gpt_static.data.formats.flat_width import settle_types
from gpt_static.data.formats.token_files import reading
from gpt_static.data.mapped import MappedIds
from gpt_static.data.samples import Samples
from gpt_static.data.shards import Shard, Shards
from gpt_static.data.store import Ids, TokenStore, block_spans
from gpt_static.errors import InputError

_LISTED_BYTES = 32 << 20
_LLAMA_3_BEGIN = 128_000


class FlatStream:
    """The files of one part of a dataset, end to end."""

    def __init__(self, files: Sequence[FlatFile], separator: int | None) -> None:
        """`separator` is a token that begins each document, and is not end-of-text."""
        self.files, self._separator = files, separator
        self.name = flat_listing.shown([file.path for file in files])
        self._filled = filled = [file for file in files if file.size]
        if not filled:
            raise InputError(f"There are no tokens in {self.name}. {FIX}")
        self.ids = _joined([_ids_of(file) for file in filled])
        counts = [file.documents for file in filled if file.documents is not None]
        self.documents = sum(counts) if len(counts) == len(filled) else None
        self.has_boundaries = self.documents is not None or separator is not None
        bounds, mask = np.array([0, len(self.ids)]), _loss_mask(self.ids.shards)
        # A store asks its ids for their length and for slices, and only `Samples` needs more.
        self.store = TokenStore(cast(Ids, self.ids), bounds, TokenStore(cast(Ids, mask), bounds) if mask else None)

    def check_ids(self, vocab_size: int, blocks: int) -> None:
        for span in block_spans(len(self.ids), blocks):
            for shard, piece in self.ids.pieces(*span):
                check_id_range(piece, vocab_size, f"{shard.path}, read as {shard.dtype},")

    @cached_property
    def indexes(self) -> list[MappedIds | None]:
        """For each shard, where its documents end."""
        return [
            _mapped(Shard(file.path + ".index", np.dtype("<i8"), 0, file.documents)) if file.documents else None
            for file in self._filled
        ]

    def ends(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each of these tokens, whether an index or the separator makes it the last of a document."""
        is_last = np.zeros(stop - start, bool)
        if self._separator is not None:
            is_last[np.flatnonzero(self.ids[start + 1 : stop + 1] == self._separator)] = True
        for number, begin, end in self.ids.spans(start, stop):
            if index := self.indexes[number]:
                listed = index.array()
                found = listed[np.searchsorted(listed, begin, "right") : np.searchsorted(listed, end, "right")]
                if ((found <= begin) | (found > end)).any():
                    raise falling_index(self._filled[number].path)
                is_last[found + (self.ids.starts[number] - start - 1)] = True
        return is_last


def falling_index(path: str) -> InputError:
    return InputError(f"{path}.index is damaged: the ends of its documents must rise. {FIX}")


@dataclass(frozen=True)
class FlatDataset:
    parts: dict[str, FlatStream]
    """`train`, and any of `valid` and `test`."""
    notes: tuple[str, ...]
    has_untyped_files: bool


def open_flat(name: str, token_dtype: str | None) -> FlatDataset:
    """`name` is a folder, a file or a pattern, for which `flat_listing.find` has files."""
    parts, notes = flat_listing.by_part(name)
    paths = [path for part in parts.values() for path in part]
    described = [describe(path, _LISTED_BYTES // len(paths)) for path in paths]
    first = described[0]
    if other := next((file for file in described if file.kind != first.kind), None):
        raise InputError(
            f"{first.path} is a {first.kind} file, but {other.path} is a {other.kind} file, and one dataset has one "
            "format. If neither is damaged, move one away, or name the files of one by a pattern."
        )
    if len(tokenizers := {file.tokenizer: file.path for file in described if file.tokenizer}) > 1:
        (one, here), (another, there), *_ = tokenizers.items()
        notes.append(
            f"{here} was made with the tokenizer {one!r}, but {there} with {another!r}. Check that they agree."
        )
    typed, assumptions = settle_types(described, token_dtype)
    files = dict(zip(paths, typed, strict=True))
    grouped = {part: [files[path] for path in members] for part, members in parts.items()}
    separator = _LLAMA_3_BEGIN if any(_begins_as_llama_3(members[0]) for members in grouped.values()) else None
    streams = {part: FlatStream(members, separator) for part, members in grouped.items()}
    return FlatDataset(streams, (*notes, *assumptions), any(file.dtype is None for file in described))


def _begins_as_llama_3(file: FlatFile) -> bool:
    """llm.c puts its separator first. GPT-2's is end-of-text, and so ends the document before; Llama 3's is not."""
    return file.kind == "llm.c" and file.size > 0 and int(_mapped(_ids_of(file)).array()[0]) == _LLAMA_3_BEGIN


def _ids_of(file: FlatFile) -> Shard:
    assert file.dtype
    return Shard(file.path, file.dtype, file.offset, file.size // file.dtype.itemsize)


def _mapped(shard: Shard) -> MappedIds:
    with reading(Path(shard.path), LAYOUT, FIX):
        return shard.mapped()


def _joined(shards: Sequence[Shard]) -> Shards:
    return Shards(shards, list(map(_mapped, shards)))


def _loss_mask(shards: Sequence[Shard]) -> Shards | None:
    """datatrove's X.ds.loss has a byte for each token, as X.lsm does."""
    masks = [Shard(shard.path + ".loss", np.dtype(np.uint8), 0, shard.length) for shard in shards]
    if not any(os.path.lexists(mask.path) for mask in masks):
        return None
    for mask in masks:
        with reading(Path(mask.path), "shards that all have a loss mask, or none", FIX):
            if (size := os.path.getsize(mask.path)) != mask.length:
                raise ValueError(f"it has {size:,} bytes for {mask.length:,} tokens")
    return _joined(masks)


class FlatSamples(Samples):
    """Those that an indexed dataset of one document gives, without an index."""

    def __init__(self, store: TokenStore, seq_len: int, seed: int, *, marked_by: FlatStream | None) -> None:
        """`store` is a range of a stream. With `marked_by`, the documents' last tokens have the mark `ENDS`."""
        super().__init__(store, seq_len, seed)
        self._marked_by = marked_by

    def _windows_in(self, epoch: int, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        count, length = self.samples_per_epoch, self._seq_len + 1
        ids, trained = self._store.ids, self._store.trained
        chosen = _index.permute(indices % count, count, self._key("samples", epoch))
        windows = np.empty((len(indices), length), np.int64)
        for window, start in zip(windows, (self._store.bounds[0] + chosen * self._seq_len).tolist(), strict=True):
            window[:] = ids[start : start + length]
            if ids.dtype.itemsize == 8:
                window[window >= UNTRAINED] = -1  # Or it would pass for a marked id.
            if trained is not None:
                window[trained[start : start + length] == 0] |= UNTRAINED
            if self._marked_by:
                window[self._marked_by.ends(start, start + length)] |= ENDS
        return windows
