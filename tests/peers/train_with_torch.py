"""Make a small argv[3] in argv[1], train it on the batches in argv[2], and print losses and gradient norms."""

import json
import sys

import numpy as np
import torch
import transformers

folder, batches = sys.argv[1], np.load(sys.argv[2])
torch.manual_seed(0)
sizes = {"vocab_size": 61, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6}
sizes |= {"max_position_embeddings": 16, "initializer_range": 0.1, "eos_token_id": 60, "bos_token_id": 60}
if sys.argv[3] == "llama":
    rotary = {"rope_type": "default", "rope_theta": 50.0}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, intermediate_size=80, rope_parameters=rotary)
else:
    config = transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
model = transformers.AutoModelForCausalLM.from_config(config)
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
