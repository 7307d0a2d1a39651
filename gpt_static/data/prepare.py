"""From text files to token files."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from gpt_static.config.prepare import PrepareConfig
from gpt_static.data import npy_format
from gpt_static.data.readers import Source, find_sources, read_documents
from gpt_static.data.store import Ids
from gpt_static.data.tokenizer import Tokenizer, load_tokenizer
from gpt_static.errors import InputError, RunError

# A batch is large enough to keep every core busy, and small enough to add little memory.
_BATCH_CHARACTERS = 1 << 22
_BATCH_DOCUMENTS = 8192


@dataclass(frozen=True)
class PrepareResult:
    """What was written. `empty_documents` were dropped, and are not among `documents`."""

    documents: int
    tokens: int
    empty_documents: int
    paths: tuple[Path, ...]


Progress = Callable[[int, int], None]


def prepare(config: PrepareConfig, progress: Progress | None = None) -> PrepareResult:
    """Tokenize the input into a dataset. `progress` gets the counts of documents and tokens after each document."""
    prefix = os.path.expanduser(config.output_prefix)
    paths = npy_format.paths_of(prefix)
    sources = find_sources(config)
    _refuse_existing(paths, config)
    tokenizer = _tokenizer_for(config)
    encoder = _Encoder(config, tokenizer)

    def documents() -> Iterator[list[Ids]]:
        for sentences in encoder.encode(sources):
            yield sentences
            if progress:
                progress(encoder.documents, encoder.tokens)
        if encoder.documents == 0:
            raise InputError(f"--input_path {' '.join(config.input_path)} holds no text. Name files that do.")
        _refuse_existing(paths, config)  # Hours may have passed since the first check.

    folder = paths[0].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        npy_format.write(prefix, documents(), tokenizer.spec)
    except OSError as error:
        kind = RunError if os.path.isdir(folder) and os.access(folder, os.W_OK) else InputError
        raise kind(f"Cannot write to --output_prefix {prefix}: {error.strerror}. Choose another place.") from None
    return PrepareResult(encoder.documents, encoder.tokens, encoder.empty_documents, paths)


def _refuse_existing(paths: Iterable[Path], config: PrepareConfig) -> None:
    for path in paths:
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder. Choose another --output_prefix.")
        if os.path.lexists(path) and not config.overwrite:
            raise InputError(f"{path} exists. Choose another --output_prefix, or pass --overwrite to replace it.")


def _tokenizer_for(config: PrepareConfig) -> Tokenizer:
    tokenizer = load_tokenizer(config.model_name)
    if config.tokenizer_name == "GPTTokenizer" and tokenizer.encode("<|endoftext|>") != [tokenizer.eos_id]:
        raise InputError(f"--model_name {config.model_name} is not a GPTTokenizer. Drop --tokenizer_name.")
    if config.append_eos and tokenizer.eos_id is None:
        raise InputError(
            f"--append_eos needs an end-of-text token, and the tokenizer {config.model_name} has none. "
            "Set eos_token in a tokenizer_config.json beside its tokenizer.json."
        )
    return tokenizer


class _Encoder:
    """Turns sources into documents, each a list of sentences' ids, and counts them."""

    def __init__(self, config: PrepareConfig, tokenizer: Tokenizer) -> None:
        self.documents = self.tokens = self.empty_documents = 0
        self._config = config
        self._tokenizer = tokenizer
        self._ending = np.array([tokenizer.eos_id]) if config.append_eos else None

    def encode(self, sources: list[Source]) -> Iterator[list[Ids]]:
        texts = (text for source in sources for text in read_documents(source, self._config))
        while batch := self._next_batch(texts):
            flat = [sentence for document in batch for sentence in document]
            encoded = iter(self._tokenizer.encode_batch(flat, self._config.workers))
            for document in batch:
                sentences = [ids for ids in islice(encoded, len(document)) if len(ids)]
                if not sentences:
                    self.empty_documents += 1
                    continue
                if self._ending is not None:
                    sentences[-1] = np.concatenate((sentences[-1], self._ending))
                self.documents += 1
                self.tokens += sum(map(len, sentences))
                yield sentences

    def _next_batch(self, texts: Iterator[str]) -> list[list[str]]:
        """Never reads past --max_doc_num, so what follows that in the file cannot fail the run."""
        limit = self._config.max_doc_num
        room = _BATCH_DOCUMENTS if limit is None else min(_BATCH_DOCUMENTS, limit - self.documents)
        batch, characters = [], 0
        for text in islice(texts, room):
            batch.append([line.strip() for line in text.split("\n")] if self._config.split_sentences else [text])
            characters += len(text)
            if characters >= _BATCH_CHARACTERS:
                break
        return batch
