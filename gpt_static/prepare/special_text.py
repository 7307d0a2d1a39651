"""The spelling of a special token inside a document: parsed, counted or kept as text."""

import json
import threading
from collections import Counter
from collections.abc import Iterator

import numpy as np
import orjson

from gpt_static.data.store import Ids
from gpt_static.errors import InputError
from gpt_static.tokenizer.loading import HuggingFaceTokenizer, Tokenizer
from gpt_static.tokenizer.settings import description_of, special_tokens, unknown_id

_MOST_SHOWN = 5


class SpecialText:
    """`tokenizer` encodes as --special_text asks, and `check` is to see all that it gives for the documents."""

    def __init__(self, tokenizer: Tokenizer, mode: str | None) -> None:
        self.tokenizer = tokenizer
        self._is_literal = mode == "literal"
        self._spellings: dict[int, str] = {}
        self._counts = Counter[int]()
        self._lock = threading.Lock()
        spec = tokenizer.spec
        if spec.kind == "huggingface" and mode != "parse":  # The other kinds match no special token in text.
            content = orjson.loads(description_of(spec).decode("utf-8-sig"))
            special, unknown = special_tokens(content, spec.eos_id), unknown_id(content)
            self._spellings = {index: token for token, index in special.items() if index != unknown}
            if self._is_literal:
                added = [
                    token | {"special": token["content"] in special} for token in content.get("added_tokens") or ()
                ]
                files = {"tokenizer.json": json.dumps(content | {"added_tokens": added}).encode()}
                self.tokenizer = HuggingFaceTokenizer(spec.name, files, literal=True)
        self._is_special = np.zeros(spec.vocab_size, bool)
        self._is_special[list(self._spellings)] = True

    def check(self, ids: Ids) -> None:
        """One pass over a whole batch, on any thread."""
        if not self._spellings or not len(ids):
            return
        # Special tokens mostly lie at one end of the vocabulary, and comparing is much faster than looking up.
        low, high = min(self._spellings), max(self._spellings)
        if ids.max() < low or ids.min() > high:
            return
        near = ids[(ids >= low) & (ids <= high)]
        found = near[self._is_special.take(near)]
        if self._is_literal and len(found):
            raise InputError(
                f"--special_text literal: the tokenizer {self.tokenizer.spec.name} has no way to write "
                f"{self._spellings[found[0]]!r} as text, not as its token. Remove it from the input, or drop the flag."
            )
        with self._lock:
            self._counts.update(found.tolist())

    def warnings(self) -> Iterator[str]:
        if total := self._counts.total():
            ranked = sorted(self._counts, key=lambda index: (-self._counts[index], index))
            shown = [f"{self._counts[index]:,} of {self._spellings[index]!r}" for index in ranked[:_MOST_SHOWN]]
            yield (
                f"The text spells out {total:,} special token{'s' * (total > 1)} "
                f"({', '.join(shown + ['...'] * (len(ranked) > _MOST_SHOWN))}), stored as such. "
                "Pass --special_text literal to keep them as text, or --special_text parse if they are meant."
            )
