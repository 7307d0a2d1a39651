"""A tokenizer's files as other toolkits load them."""

import json
from pathlib import Path
from typing import Any, Literal

from gpt_static.files import write_json
from gpt_static.tokenizer.bpe import bytes_as_json, json_as_vocabulary
from gpt_static.tokenizer.spec import TokenizerSpec

_SETTINGS = "tokenizer_config.json"


def export_tokenizer(spec: TokenizerSpec, folder: Path, toolkit: Literal["paddlenlp", "hf"]) -> bool:
    """Write our files and the toolkit's. False if it has no form for this tokenizer."""
    spec.save(folder)
    if spec.kind == "cpm":
        if toolkit == "paddlenlp":
            write_json(folder / _SETTINGS, {"tokenizer_class": "GPTChineseTokenizer"})
        return toolkit == "paddlenlp"
    description = bytes_as_json() if spec.kind == "bytes" else spec.files["tokenizer.json"]
    special = _special_tokens(description, spec.eos_id)
    if toolkit == "hf":
        files: dict[str, bytes] | None = {"tokenizer.json": description}
        # This class follows tokenizer.json to the letter, where GPT-2's own would put in its own steps.
        settings = (
            special | json.loads(spec.files.get(_SETTINGS, b"{}")) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        )
    else:
        files = json_as_vocabulary(description)
        # PaddleNLP would add a token for each of these that it was not given.
        others = dict.fromkeys(("pad_token", "unk_token"), special["eos_token"]) if special else {}
        settings = special | others | {"tokenizer_class": "GPTTokenizer"}
    if files is None:
        return False
    for name, content in files.items():
        (folder / name).write_bytes(content)
    write_json(folder / _SETTINGS, settings)
    return True


def _special_tokens(tokenizer_json: bytes, eos_id: int | None) -> dict[str, Any]:
    content = json.loads(tokenizer_json)
    vocabulary = content["model"].get("vocab")
    tokens = {index: token for token, index in vocabulary.items()} if isinstance(vocabulary, dict) else {}
    tokens |= {token["id"]: token["content"] for token in content.get("added_tokens", [])}
    return {"eos_token": tokens[eos_id]} if eos_id in tokens else {}
