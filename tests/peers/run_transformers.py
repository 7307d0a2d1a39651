"""Save what transformers computes. Arguments: model, text file, output file, prompt, window, stride."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

name, text, output = sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8"), sys.argv[3]
prompt, window, stride = sys.argv[4], int(sys.argv[5]), int(sys.argv[6])
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
ids = torch.tensor(tokenizer(text).input_ids)

losses = {}  # By position. The first window that reaches a token gives it the most context.
for end in range(window, len(ids) + stride, stride):
    end = min(end, len(ids) - 1)
    begin = max(0, end - window)
    logits = model(ids[None, begin:end]).logits[0]
    found = torch.nn.functional.cross_entropy(logits, ids[begin + 1 : end + 1], reduction="none")
    losses = dict(enumerate(found.tolist(), begin + 1)) | losses

start = tokenizer(prompt, return_tensors="pt")
greedy = model.generate(**start, do_sample=False, max_new_tokens=40)[0, start.input_ids.shape[1] :]
rows = ids[:128].reshape(2, 64)
np.savez(
    output,
    input_ids=rows.numpy(),
    logits=model(rows).logits.numpy(),
    losses=list(losses.values()),
    greedy=tokenizer.decode(greedy, skip_special_tokens=True),
)
