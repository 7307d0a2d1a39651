"""Write tables with `datasets`: save_datasets.py FOLDER, which holds texts.json and talks.jsonl."""

import json
import os
import sys
from pathlib import Path

folder = Path(sys.argv[1])
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "home"))

import datasets  # noqa: E402

texts = json.loads((folder / "texts.json").read_text())
corpus = datasets.Dataset.from_dict({"id": range(len(texts)), "text": texts})
corpus.save_to_disk(folder / "dataset", num_shards=3)
# Working on a loaded dataset leaves cache files in its folder.
datasets.load_from_disk(folder / "dataset").map(lambda row: {"text": "cached"})
held_out = datasets.Dataset.from_dict({"id": [0], "text": ["held out"]})
datasets.DatasetDict(test=held_out, train=corpus).save_to_disk(folder / "splits")
corpus.to_csv(folder / "corpus.csv")
corpus.to_csv(folder / "corpus.tsv", sep="\t", index=True)

talks = [json.loads(line) for line in (folder / "talks.jsonl").read_text().splitlines()]
datasets.Dataset.from_list(talks).save_to_disk(folder / "talks")
features = datasets.Features(messages=datasets.List(datasets.Json()))
datasets.Dataset.from_list(talks, features=features).save_to_disk(folder / "json_talks")
