"""From conversations to ids, through a tokenizer's chat template."""
