"""Print the ids of a text under each tokenizer, as JSON. Usage: TOOLKIT TEXT FOLDER..."""

import importlib
import json
import sys

toolkit, text, *folders = sys.argv[1:]
module = importlib.import_module("paddlenlp.transformers" if toolkit == "paddlenlp" else toolkit)
tokenizers = map(module.AutoTokenizer.from_pretrained, folders)
print(json.dumps([tokenizer(text, add_special_tokens=False)["input_ids"] for tokenizer in tokenizers]))
