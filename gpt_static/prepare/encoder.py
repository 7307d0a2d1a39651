"""Tokenizing a stream of documents in batches, while the next batch is read and the last one written."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from gpt_static.config.prepare import PrepareConfig
from gpt_static.data.store import Ids
from gpt_static.errors import InputError
from gpt_static.prepare.readers import Document
from gpt_static.tokenizer.loading import Tokenizer

# A batch is large enough to keep every core busy, and small enough to add little memory.
_BATCH_CHARACTERS = 1 << 21
_BATCH_DOCUMENTS = 8192
_BATCHES_AT_ONCE = 4


class Encoder:
    """Turns documents into lists of sentences' ids, in order, and counts them."""

    def __init__(self, config: PrepareConfig, tokenizer: Tokenizer | None) -> None:
        self.documents = self.tokens = self.empty_documents = 0
        self._config = config
        self._tokenizer = tokenizer
        self._ending = np.array([tokenizer.eos_id], np.uint32).data if tokenizer and config.append_eos else None

    def encode(self, documents: Iterator[Document]) -> Generator[list[Ids], None, None]:
        pending: deque[tuple[int, Future[list[list[Ids]]]]] = deque()
        # A second batch keeps the cores busy while Python hands over the first. --workers must see only one.
        with ThreadPoolExecutor(1 if self._config.workers else 2) as background:
            while True:
                while len(pending) < _BATCHES_AT_ONCE:
                    if not (batch := self._next_batch(documents, sum(size for size, _ in pending))):
                        break
                    pending.append((len(batch), background.submit(self._encode_batch, batch)))
                if not pending:
                    return
                yield from self._finished(pending.popleft()[1].result())

    def _next_batch(self, documents: Iterator[Document], under_way: int) -> list[Document]:
        """Never reads past --max_doc_num, so what follows that in the file cannot fail the run."""
        limit = self._config.max_doc_num
        room = _BATCH_DOCUMENTS if limit is None else min(_BATCH_DOCUMENTS, limit - self.documents - under_way)
        batch, characters = [], 0
        for document in islice(documents, room):
            batch.append(document)
            characters += len(document)
            if characters >= _BATCH_CHARACTERS:
                break
        return batch

    def _encode_batch(self, batch: list[Document]) -> list[list[Ids]]:
        texts = [document for document in batch if isinstance(document, str)]
        if not self._config.split_sentences:
            encoded = self._encode_texts(texts)
            return [[next(encoded) if isinstance(document, str) else document] for document in batch]
        if len(texts) < len(batch):
            raise InputError(f"--split_sentences is for text, but {self._config.json_key!r} holds ids. Drop it.")
        encoded = self._encode_texts([line.strip() for text in texts for line in text.split("\n")])
        return [list(islice(encoded, text.count("\n") + 1)) for text in texts]

    def _encode_texts(self, texts: list[str]) -> Iterator[Ids]:
        # Without a tokenizer, the reader lets no text through.
        return iter(self._tokenizer.encode_batch(texts, self._config.workers) if self._tokenizer else [])

    def _finished(self, batch: list[list[Ids]]) -> Iterator[list[Ids]]:
        for document in batch:
            sentences = [ids for ids in document if len(ids)]
            if not sentences:
                self.empty_documents += 1
                continue
            if self._ending is not None:
                # np.concatenate would let go of the GIL, and wait to get it back, for every document.
                joined = b"".join((sentences[-1].astype(np.uint32, copy=False).data, self._ending))
                sentences[-1] = np.frombuffer(joined, np.uint32)
            self.documents += 1
            self.tokens += sum(map(len, sentences))
            yield sentences
