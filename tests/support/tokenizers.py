"""Tiny tokenizers, and folders that hold them."""

import json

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
