"""Finding and opening the dataset that --input_dir names."""

import contextlib
import hashlib
import os

import numpy as np

from gpt_static.data.batches import check_id_range
from gpt_static.data.formats import dataset
from gpt_static.data.formats.metadata import Metadata
from gpt_static.data.packing import PackedSamples
from gpt_static.data.samples import Samples
from gpt_static.data.splits import Splits, split_conversations, split_store
from gpt_static.data.store import Ids, TokenStore
from gpt_static.errors import InputError

MAX_DATASETS = 100_000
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
        self.store = store
        self.is_chat = bool(metadata and metadata.chat_mask)
        self.largest_id = metadata.largest_id if metadata else None
        if self.tokens == 0:
            raise InputError(f"The dataset {prefix} holds no tokens. Prepare it again from text that is not empty.")
        if metadata and metadata.fingerprint != self.fingerprint:
            raise InputError(
                f"The ids of {prefix} are not those that its index was written for: a file was replaced or damaged. "
                "Copy both files again, or prepare the text again."
            )
        if store.mask:  # The same ids under another mask, or packed in another way, are other samples.
            described = f"{self.fingerprint} {store.mask.fingerprint()} {'packed' if self.is_chat else 'cut'}"
            self.fingerprint = hashlib.sha256(described.encode()).hexdigest()[:32]

    @property
    def ids(self) -> Ids:
        """Every token, in stored order."""
        return self.store.ids[self.store.bounds[0] : self.store.bounds[-1]]

    @property
    def trained(self) -> Ids | None:
        """For each of `ids`, 0 if no loss is taken on it. None if the dataset has no loss mask."""
        return self.store.trained

    def samples(self, seq_len: int, seed: int = 0) -> Samples:
        """The whole dataset's marked windows. The first `samples_per_epoch`, which may be 0, go through it once."""
        return (PackedSamples if self.is_chat else Samples)(self.store, seq_len, seed)

    def check_ids(self, vocab_size: int) -> None:
        """Refuse ids past the model's vocabulary. A huge file is only sampled; `make_batch` catches the rest."""
        source = f"The dataset {self.prefix}"
        if self.largest_id is not None:
            check_id_range(np.array([self.largest_id]), vocab_size, source)
        else:
            extremes = [(block.min(), block.max()) for block in self.store.blocks(_CHECKED_BLOCKS)]
            check_id_range(np.array(extremes), vocab_size, source)

    def split(self, weights: tuple[float, float, float], seq_len: int, seed: int) -> Splits:
        return (split_conversations if self.is_chat else split_store)(self.store, weights, seq_len, seed)


def open_corpus(input_dir: str) -> Corpus:
    """Open a folder that holds one dataset, a dataset's prefix, or one of its files."""
    prefixes = find_prefixes(input_dir)
    if len(prefixes) > 1:
        raise InputError(
            f"{input_dir} holds {len(prefixes)} datasets, where one is wanted. "
            f"Name it by its prefix, such as {prefixes[-1]}."
        )
    return Corpus(prefixes[0], *dataset.read(prefixes[0]))


def find_prefixes(input_dir: str, *, must_exist: bool = True) -> list[str]:
    """The dataset that a prefix or file names, or else those of a folder, by name."""
    with contextlib.suppress(ValueError):  # A name that no user can have, such as one with a null character.
        input_dir = os.path.expanduser(input_dir)
    prefixes = _prefixes_among([input_dir, *(input_dir + suffix for suffix in dataset.SUFFIXES)])
    if not prefixes and os.path.isdir(input_dir):
        try:
            names = [name for name in os.listdir(input_dir) if not name.startswith(".")]
        except OSError as error:
            raise InputError(f"Cannot read {input_dir}: {error.strerror}.") from None
        prefixes = _prefixes_among([os.path.join(input_dir, name) for name in names])
        check_dataset_count(len(prefixes), f"--input_dir {input_dir}")
    if prefixes or not must_exist:
        return prefixes
    problem = "is not a dataset" if os.path.exists(input_dir) else "does not exist"
    raise InputError(
        f"--input_dir {input_dir} {'holds no dataset' if os.path.isdir(input_dir) else problem}. Name the folder or "
        "the prefix X of token files such as X_ids.npy and X_idx.npz, which `gpt-static prepare` makes from text."
    )


def check_dataset_count(count: int, source: str) -> None:
    if count > MAX_DATASETS:
        raise InputError(
            f"{source} holds {count:,} datasets, and the limit is {MAX_DATASETS:,}. Prepare the text into fewer, "
            "larger ones: `gpt-static prepare` takes many input files at once."
        )


def _prefixes_among(paths: list[str]) -> list[str]:
    files = filter(os.path.isfile, paths)
    return sorted({path.removesuffix(end) for path in files for end in dataset.SUFFIXES if path.endswith(end)})
