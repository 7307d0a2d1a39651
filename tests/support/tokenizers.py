"""Tiny tokenizers, and folders that hold them."""

import functools
import io
import itertools
import json
import random

import sentencepiece

import gpt_static
from gpt_static.data.corpus import open_corpus
from gpt_static.tokenizer.bpe import json_as_vocabulary, merges_as_json


def write_tokenizer(folder, merge="ab", as_vocabulary=False, **files):
    """The bytes, one merge as id 256, and end-of-text as 257. `files` are JSON files by their stems."""
    folder.mkdir(parents=True, exist_ok=True)
    description = merges_as_json([(merge[0].encode(), merge[1].encode())])
    for name, content in (
        json_as_vocabulary(description) if as_vocabulary else {"tokenizer.json": description}
    ).items():
        (folder / name).write_bytes(content)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


LLAMA_SETTINGS = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
LLAMA_2_RULES = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
    "vocab_size": 330,
}


def made_up_texts(count, seed=0, extra=()):
    chance = random.Random(seed)
    words = ["the", "then", "there", "rain", "train", "paper", "a", "é", "每个", "42", "It's", "aaaa", *extra]
    gaps = ["", " ", " ", " ", " ", "  ", "     ", "\n", "\t", ", "]
    return [
        "".join(chance.choice(words) + chance.choice(gaps) for _ in range(chance.randint(1, 12))).strip()
        for _ in range(count)
    ]


@functools.cache
def sentencepiece_model(**changes):
    """Trained as Llama 2's was: <unk>, <s> and </s> are 0, 1 and 2."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(made_up_texts(300)),
        model_writer=written,
        num_threads=1,
        minloglevel=2,
        hard_vocab_limit=False,
        **LLAMA_2_RULES | changes,
    )
    return written.getvalue()


def write_sentencepiece(folder, settings=LLAMA_SETTINGS, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**changes))
    if settings is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def prepared(folder, documents, tokenizer, key="text", **flags):
    """Each document's ids, as `prepare` stores them under the prefix `folder`/corpus."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "in.jsonl").write_text("".join(json.dumps({key: each}) + "\n" for each in documents))
    names = {"input_path": folder / "in.jsonl", "output_prefix": folder / "corpus", "json_key": key}
    gpt_static.prepare(**names, model_name=tokenizer and str(tokenizer), overwrite=True, **flags)
    store = open_corpus(str(folder / "corpus")).store
    return [store.ids[start:stop].tolist() for start, stop in itertools.pairwise(store.bounds)]
