"""Describe datasets, read every id, and show samples as training will see them."""

from typing import Any

import numpy as np

from gpt_static.config.inspect import InspectConfig
from gpt_static.config.train import parse_split
from gpt_static.data.blend import Blend
from gpt_static.data.corpus import Corpus
from gpt_static.data.formats import dataset
from gpt_static.data.mixture import Mixture, open_mixture
from gpt_static.errors import InputError
from gpt_static.tokenizer.loading import load_tokenizer, restore_tokenizer

_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
_BLOCK = 1 << 24


def describe_datasets(input_dir: str, config: InspectConfig) -> dict[str, Any]:
    mixture = open_mixture(input_dir, config.blend)
    each = {name: _describe(corpus) for name, corpus in mixture.corpora.items()}
    problems = [problem for facts in each.values() for problem in facts.pop("problems")]
    facts: dict[str, Any] = {"kind": "dataset", "documents": mixture.documents, "tokens": mixture.tokens}
    facts |= next(iter(each.values())) if len(each) == 1 else {"fingerprint": mixture.fingerprint, "datasets": each}
    if not problems:
        try:
            train = mixture.split(parse_split(config.split), config.max_seq_len, config.seed).train
            if config.samples:
                facts["samples"] = _samples(train, mixture, config)
        except InputError as error:
            facts["no_samples"] = str(error)
            problems.append(str(error))
    return facts | {"problems": problems}


def _describe(corpus: Corpus) -> dict[str, Any]:
    lengths, ids = np.diff(corpus.store.bounds), corpus.ids
    blocks = (ids[start : start + _BLOCK] for start in range(0, len(ids), _BLOCK))
    extremes = np.array([(int(block.min()), int(block.max())) for block in blocks], object)
    smallest, largest = extremes.min(), extremes.max()
    spread = np.percentile(lengths, list(_PERCENTILES.values()), method="nearest").tolist()
    facts = {
        "format": dataset.format_of(corpus.prefix),
        "documents": corpus.documents,
        "tokens": corpus.tokens,
        "empty_documents": int((lengths == 0).sum()),
        "document_length": {"mean": float(lengths.mean()), **dict(zip(_PERCENTILES, spread, strict=True))},
        "ids": {"type": ids.dtype.name, "min": smallest, "max": largest},
        "tokenizer": corpus.tokenizer and corpus.tokenizer.name,
        "vocab_size": corpus.vocab_size,
        "eos_id": corpus.eos_id,
        "fingerprint": corpus.fingerprint,
    }
    outside = smallest < 0 or (corpus.vocab_size is not None and largest >= corpus.vocab_size)
    problem = f"{corpus.prefix} holds ids from {smallest} to {largest}, outside its vocabulary. Prepare it again."
    return facts | {"problems": [problem] * outside}


def _samples(train: Blend | None, mixture: Mixture, config: InspectConfig) -> list[str]:
    """The first training samples: as text if a tokenizer is known, else as ids."""
    assert train is not None
    rows = train.windows(np.arange(config.samples))[:, :-1].tolist()
    if config.tokenizer:
        return list(map(load_tokenizer(config.tokenizer).decode, rows))
    if mixture.tokenizer:
        return list(map(restore_tokenizer(mixture.tokenizer).decode, rows))
    return [" ".join(map(str, row)) for row in rows]
