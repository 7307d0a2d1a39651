"""Print the ids that PaddleNLP's GPTChineseTokenizer gives: MODEL_FILE TEXT..."""

import json
import sys

from paddlenlp.transformers import GPTChineseTokenizer

tokenizer = GPTChineseTokenizer(sys.argv[1])
ids = [tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)) for text in sys.argv[2:]]
print(json.dumps({"ids": ids, "eos_id": tokenizer.eos_token_id}))
