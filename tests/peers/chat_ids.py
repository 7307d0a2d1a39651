"""Arguments: a tokenizer with a ChatML template, and conversations. Prints each one's ids, and the assistant's."""

import json
import sys
from pathlib import Path

import transformers


def labelled(tokenizer, messages):
    """The ids, and labels that are -100 but for the tokens that overlap an answer or its end."""
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    labels, offsets = [-100] * len(ids), tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokenizer.apply_chat_template(messages[:place], tokenize=False, add_generation_prompt=True))
            end = start + len(message["content"] + "<|im_end|>")
            for index, (first, last) in enumerate(offsets.offset_mapping):
                if first < end and last > start:
                    labels[index] = ids[index]
    return ids, labels


def read(path):
    return [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]


if __name__ == "__main__":
    # This class follows tokenizer.json. For SmolLM2, that of AutoTokenizer leaves out its splitting of digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
    pairs = (labelled(tokenizer, messages) for messages in read(sys.argv[2]))
    print(json.dumps([(ids, [label for label in labels if label != -100]) for ids, labels in pairs]))
