"""Finding and opening the dataset that --input_dir names."""

import os
import re

import numpy as np

from gpt_static.data import npy_format
from gpt_static.data.batches import check_id_range
from gpt_static.data.metadata import Metadata
from gpt_static.data.splits import Splits, split_store
from gpt_static.data.store import TokenStore
from gpt_static.errors import InputError

_UNREAD_SUFFIXES = ("_ids.npz", ".idx")
_SUFFIXES = npy_format.SUFFIXES + _UNREAD_SUFFIXES
_CHECKED_BLOCKS = 1024


class Corpus:
    """A memory-mapped dataset. `tokenizer`, `vocab_size` and `eos_id` are None for files that other tools wrote."""

    def __init__(self, prefix: str, store: TokenStore, metadata: Metadata | None) -> None:
        self.prefix = prefix
        self.documents = store.documents
        self.tokens = store.tokens
        self.fingerprint = store.fingerprint()
        self.tokenizer = metadata.tokenizer if metadata else None
        self.vocab_size = self.tokenizer.vocab_size if self.tokenizer else None
        self.eos_id = self.tokenizer.eos_id if self.tokenizer else None
        self._store = store
        self._metadata = metadata
        if self.tokens == 0:
            raise InputError(f"The dataset {prefix} holds no tokens. Prepare it again from text that is not empty.")
        if metadata and metadata.fingerprint != self.fingerprint:
            raise InputError(
                f"The ids of {prefix} are not those that its index was written for: a file was replaced or damaged. "
                "Copy both files again, or prepare the text again."
            )

    def check_ids(self, vocab_size: int) -> None:
        """Refuse ids past the model's vocabulary. A huge file is only sampled; `make_batch` catches the rest."""
        source = f"The dataset {self.prefix}"
        if self._metadata:
            check_id_range(np.array([self._metadata.largest_id]), vocab_size, source)
        else:
            extremes = [(block.min(), block.max()) for block in self._store.blocks(_CHECKED_BLOCKS)]
            check_id_range(np.array(extremes), vocab_size, source)

    def split(self, weights: tuple[float, float, float], seq_len: int, seed: int) -> Splits:
        return split_store(self._store, weights, seq_len, seed)


def open_corpus(input_dir: str) -> Corpus:
    """Open a folder that holds one dataset, a dataset's prefix, or either of its files."""
    prefix = _find_prefix(os.path.expanduser(input_dir))
    if not any(os.path.lexists(path) for path in npy_format.paths_of(prefix)):
        raise InputError(
            f"--input_dir: {prefix} is in the .bin/.idx or the single .npz format, which gpt-static cannot read yet. "
            "Run `gpt-static prepare` on its text."
        )
    return Corpus(prefix, *npy_format.read(prefix))


def _find_prefix(input_dir: str) -> str:
    paths = [input_dir, *(input_dir + suffix for suffix in _SUFFIXES)]
    if os.path.isdir(input_dir):
        try:
            paths += [os.path.join(input_dir, name) for name in os.listdir(input_dir) if not name.startswith(".")]
        except OSError as error:
            raise InputError(f"Cannot read --input_dir {input_dir}: {error.strerror}.") from None
    prefixes = sorted(
        {path.removesuffix(end) for path in paths for end in _SUFFIXES if path.endswith(end) and os.path.isfile(path)}
    )
    if len(prefixes) == 1:
        return prefixes[0]
    if prefixes:
        raise InputError(
            f"--input_dir {input_dir} holds {len(prefixes)} datasets, and a run reads only one. "
            f"Name it by its prefix, such as {prefixes[-1]}."
        )
    if os.path.exists(input_dir):
        problem = "holds no dataset" if os.path.isdir(input_dir) else "is not a dataset"
    elif re.match(r"\s*\d*\.?\d+\s+\S", input_dir):
        raise InputError(f"--input_dir {input_dir!r} looks like weighted datasets, and a run reads only one. Name one.")
    else:
        problem = "does not exist"
    raise InputError(
        f"--input_dir {input_dir} {problem}. Name the folder or the prefix X of the files X_ids.npy and X_idx.npz, "
        "which `gpt-static prepare` makes from text."
    )
