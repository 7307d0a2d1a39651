"""Make a small GPT-2 in argv[1], train it on the batches in argv[2], and print losses and gradient norms."""

import json
import sys

import numpy as np
import torch
import transformers

folder, batches = sys.argv[1], np.load(sys.argv[2])
torch.manual_seed(0)
sizes = {"vocab_size": 61, "n_embd": 48, "n_layer": 3, "n_head": 6, "n_positions": 16, "initializer_range": 0.1}
dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, eos_token_id=60, bos_token_id=60))
model.save_pretrained(folder)

groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=3e-3)
curve = []
for windows in torch.from_numpy(batches):
    tokens, labels = windows[:, :-1], windows[:, 1:]
    losses = torch.nn.functional.cross_entropy(model(tokens).logits.transpose(1, 2), labels, reduction="none")
    loss = losses[tokens != 60].mean()
    loss.backward()
    curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps(curve))
