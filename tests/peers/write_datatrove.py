"""Tokenize texts with datatrove, in several ways. Usage: FOLDER, which has texts.json. The word N becomes id N."""

import json
import sys
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger
from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
from tokenizers import Tokenizer, models, pre_tokenizers

folder = Path(sys.argv[1])
texts = json.loads((folder / "texts.json").read_text())
for size in (100, 70_000):
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / f"{size}.json"))


def tokenize(name, size=100, **options):
    documents = (
        Document(text, str(number), metadata={"no_loss_ranges": [(0, 3)]}) for number, text in enumerate(texts)
    )
    DocumentTokenizer(str(folder / name), str(folder / f"{size}.json"), **{"shuffle_documents": False} | options).run(
        documents
    )


tokenize("plain")
tokenize("wide", 70_000)
tokenize("bare", save_index=False, save_final_metadata=False)
tokenize("masked", save_loss_metadata=True)
tokenize("shuffled", eos_token="99", shuffle_documents=True, seed=0, max_tokens_per_file=50)
DocumentTokenizerMerger(str(folder / "plain"), str(folder / "merged"), "web", 70, shuffle=False, progress=False).run()
