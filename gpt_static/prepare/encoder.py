"""Tokenizing a stream of documents in batches, while the next batch is read and the last one written."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np

from gpt_static.config.prepare import PrepareConfig
from gpt_static.data.formats.token_files import LongDocument, Packed, id_type
from gpt_static.data.store import Ids
from gpt_static.errors import InputError, warn
from gpt_static.prepare import long_text
from gpt_static.prepare.long_text import LongText
from gpt_static.prepare.pieces import encode_pieces
from gpt_static.prepare.readers import Document
from gpt_static.prepare.special_text import SpecialText
from gpt_static.tokenizer.loading import Tokenizer
from gpt_static.tokenizer.start import begun, lacking, start_ids, with_start

# A batch is large enough to keep every core busy, and small enough to add little memory.
_BATCH_CHARACTERS = 1 << 21
_BATCH_DOCUMENTS = 8192
_BATCHES_AT_ONCE = 4
_BLOCK_CHARACTERS = 1 << 16

Progress = Callable[[int, int], None]


class Encoder:
    """Turns documents into ids, in order. `progress` gets the counts of documents and tokens after each one."""

    def __init__(self, config: PrepareConfig, tokenizer: Tokenizer | None, progress: Progress | None = None) -> None:
        self.documents = self.tokens = self.empty_documents = 0
        self._config, self._progress = config, progress
        self._special = SpecialText(tokenizer, config.special_text) if tokenizer else None
        self._start = start_ids(tokenizer, config.add_bos) if tokenizer else []
        self.spec = tokenizer.spec if tokenizer else None
        """The tokenizer to store with the ids. It begins a text as they do, so prompts will match the training."""
        if self.spec and config.add_bos != "auto":
            self.spec = with_start(self.spec, config.add_bos)
        if self.spec and (self._start or config.add_bos != "auto"):
            self.spec = replace(self.spec, add_bos=bool(self._start))
        self._ending = [self.spec.eos_id] if self.spec and self.spec.eos_id is not None and config.append_eos else []
        self._dtype = id_type(self.spec)

    def encode(self, documents: Iterator[Document]) -> Generator[Packed | LongDocument, None, None]:
        """A `LongDocument` is tokenized and counted as it is read, which must be before the next is asked for."""
        pending: deque[tuple[int, Future[Packed]]] = deque()
        long: LongText | None = None
        # A second batch keeps the cores busy while Python hands over the first. --workers must see only one.
        with ThreadPoolExecutor(1 if self._config.workers else 2) as background:
            while True:
                while len(pending) < _BATCHES_AT_ONCE and not long:
                    batch, long = self._next_batch(documents, sum(size for size, _ in pending))
                    if not batch:
                        break
                    pending.append((len(batch), background.submit(self._encode_batch, batch)))
                if pending:
                    size, future = pending.popleft()
                    self._count(size, future.result())
                    yield future.result()
                elif long:
                    yield from self._encode_long(long)
                    long = None
                else:
                    break
        if self._special:
            warn(*self._special.warnings())

    def _next_batch(self, documents: Iterator[Document], under_way: int) -> tuple[list[str | Ids], LongText | None]:
        """Short documents, and the long one that ends them, if any.

        Never reads past --max_doc_num, so what follows that in the file cannot fail the run.
        """
        limit = self._config.max_doc_num
        room = _BATCH_DOCUMENTS if limit is None else min(_BATCH_DOCUMENTS, limit - self.documents - under_way)
        batch: list[str | Ids] = []
        characters = 0
        for document in islice(documents, room):
            if isinstance(document, LongText):
                return batch, document
            if len(document) >= long_text.LONG_CHARACTERS and isinstance(document, str):
                return batch, LongText(_blocks(document))
            batch.append(document)
            characters += len(document)
            if characters >= _BATCH_CHARACTERS:
                break
        return batch, None

    def _encode_long(self, text: LongText) -> Iterator[LongDocument]:
        sentences = self._long_lines(text) if self._config.split_sentences else self._long_sentence(text.blocks)
        if (first := next(sentences, None)) is None:
            self.empty_documents += 1
            return
        self.documents += 1
        yield LongDocument(map(self._counted, self._ended(self._begun(first), sentences)))
        if self._progress:
            self._progress(self.documents, self.tokens)

    def _long_sentence(self, blocks: Iterator[str]) -> Iterator[Iterable[Ids]]:
        """One sentence, or none if the text has no ids."""
        pieces = filter(len, self._pieces(blocks))
        for first in islice(pieces, 1):
            yield chain([first], pieces)

    def _pieces(self, blocks: Iterator[str]) -> Iterator[Ids]:
        assert self._special
        for ids in encode_pieces(blocks, self._special.tokenizer, self._config.workers):
            self._special.check(ids)
            yield ids

    def _long_lines(self, text: LongText) -> Iterator[Iterable[Ids]]:
        unfinished: list[str] = []
        for run in chain(long_text.joined(text.blocks, _BATCH_CHARACTERS), ["\n"]):
            first, *others = run.split("\n")
            unfinished.append(first)
            if others:  # Only the line that began in an earlier run can be long.
                yield from self._long_sentence(_blocks("".join(unfinished).strip()))
                unfinished = [others.pop()]
                lines = self._encode_texts([line.strip() for line in others])
                assert self._special
                self._special.check(_joined(lines, self._dtype))
                yield from ([ids] for ids in lines if len(ids))

    def _begun(self, sentence: Iterable[Ids]) -> Iterator[Ids]:
        pieces = iter(sentence)
        return chain([begun(next(pieces), self._start)], pieces)

    def _ended(self, latest: Iterable[Ids], others: Iterator[Iterable[Ids]]) -> Iterator[Iterable[Ids]]:
        for sentence in others:
            yield latest
            latest = sentence
        yield chain(latest, [np.array(self._ending, self._dtype)])

    def _counted(self, pieces: Iterable[Ids]) -> Iterator[Ids]:
        for ids in pieces:
            self.tokens += len(ids)
            yield ids

    def _encode_batch(self, batch: list[str | Ids]) -> Packed:
        """Without empty sentences and documents. Python's work is per sentence, and NumPy's is one pass a batch."""
        pieces: list[Ids] = []
        lens: list[int] = []
        counts: list[int] = []
        places: list[int] = []
        added: list[int] = []
        total, encoded = 0, self._sentences(batch)
        for given, document in zip(batch, encoded, strict=True):
            if not (sentences := [ids for ids in document if len(ids)]):
                continue
            sizes = [*map(len, sentences)]
            # A list of ids was tokenized elsewhere, so only the flag itself changes it.
            start = self._start if isinstance(given, str) or self._config.add_bos is True else []
            start = lacking(sentences[0], start)
            places += [total] * len(start) + [total := total + sum(sizes)] * len(self._ending)
            added += start + self._ending
            sizes[0] += len(start)
            sizes[-1] += len(self._ending)
            pieces += sentences
            lens += sizes
            counts.append(len(sizes))
        ids = _joined(pieces, self._dtype)
        if self._special:
            of_texts = [each for given, each in zip(batch, encoded, strict=True) if isinstance(given, str)]
            self._special.check(ids if len(of_texts) == len(batch) else _joined([*chain(*of_texts)], self._dtype))
        return Packed(np.insert(ids, places, added) if added else ids, lens, counts)

    def _sentences(self, batch: list[str | Ids]) -> list[list[Ids]]:
        texts = [document for document in batch if isinstance(document, str)]
        if not self._config.split_sentences:
            encoded = iter(self._encode_texts(texts))
            return [[next(encoded) if isinstance(document, str) else document] for document in batch]
        if len(texts) < len(batch):
            raise InputError(f"--split_sentences is for text, but {self._config.json_key!r} holds ids. Drop it.")
        encoded = iter(self._encode_texts([line.strip() for text in texts for line in text.split("\n")]))
        return [list(islice(encoded, text.count("\n") + 1)) for text in texts]

    def _encode_texts(self, texts: list[str]) -> list[Ids]:
        # Without a tokenizer, the reader lets no text through.
        return self._special.tokenizer.encode_batch(texts, self._config.workers) if self._special else []

    def _count(self, size: int, packed: Packed) -> None:
        self.empty_documents += size - len(packed.sentences)
        if self._progress:
            ends = [*accumulate(packed.lens, initial=self.tokens)]
            for documents, last in enumerate(accumulate(packed.sentences), self.documents + 1):
                self._progress(documents, ends[last])
        self.documents += len(packed.sentences)
        self.tokens += len(packed.ids)


def _joined(pieces: list[Ids], dtype: np.dtype[Any]) -> Ids:
    if len({piece.dtype for piece in pieces}) != 1:
        return np.concatenate([np.zeros(0, dtype), *pieces], dtype=dtype, casting="unsafe")
    # np.concatenate would let go of the GIL, and wait to get it back, for every piece.
    return np.frombuffer(b"".join(pieces), pieces[0].dtype).astype(dtype)  # type: ignore[arg-type]


def _blocks(text: str) -> Iterator[str]:
    return (text[start : start + _BLOCK_CHARACTERS] for start in range(0, len(text), _BLOCK_CHARACTERS))
