"""Perplexity over a sliding window, and last-word accuracy."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpt_static.data.batches import check_id_range
from gpt_static.data.store import Ids
from gpt_static.inference.windows import Window

if TYPE_CHECKING:
    from gpt_static.inference.decoder import Decoder


class Passage(NamedTuple):
    ids: Ids
    answer: int
    """How many of the last ids spell the last word."""


@dataclass(frozen=True)
class Score:
    """Sums over tokens, and over passages if there are any."""

    total_loss: float = 0.0
    tokens: int = 0
    correct: int = 0
    passages: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.total_loss + other.total_loss,
            self.tokens + other.tokens,
            self.correct + other.correct,
            self.passages + other.passages,
        )

    @property
    def loss(self) -> float:
        return self.total_loss / self.tokens

    @property
    def perplexity(self) -> float:
        try:
            return math.exp(self.loss)
        except OverflowError:
            return math.inf


def score_windows(decoder: "Decoder", ids: Ids, windows: Iterable[Window]) -> Iterator[Score]:
    for start, stop, scored in windows:
        check_id_range(ids[start:stop], decoder.config.vocab_size, "The dataset in --input_dir")
        yield Score(float(decoder.losses(ids[start:stop], scored).sum(dtype=np.float64)), scored)


def score_passages(decoder: "Decoder", passages: Iterable[Passage], vocab_size: int) -> Iterator[Score]:
    """A passage is correct if greedy generation, among the ids below `vocab_size`, would spell its last word."""
    for ids, answer in passages:
        logits, wanted = decoder.logits(ids[:-1], answer).astype(np.float64), ids[-answer:]
        logits -= logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(answer), wanted]
        yield Score(float(losses.sum()), answer, int(np.array_equal(logits[:, :vocab_size].argmax(axis=1), wanted)), 1)
