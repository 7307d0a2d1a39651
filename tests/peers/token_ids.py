"""Arguments: a JSON list of texts, and folders. Prints each one's ids, with special text parsed and literal."""

import json
import sys
from pathlib import Path

import transformers

texts, found = json.loads(Path(sys.argv[1]).read_text()), []
for folder in sys.argv[2:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    modes = {"parse": False, "literal": True}
    found.append({mode: tokenizer(texts, split_special_tokens=split).input_ids for mode, split in modes.items()})
print(json.dumps(found))
