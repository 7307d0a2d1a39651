"""Write tiny models with torch.save, each with transformers' logits, into the folder that is the one argument."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

IDS = torch.from_numpy(np.random.default_rng(0).integers(24, size=(2, 8)))
COMMON = {"vocab_size": 24, "bos_token_id": 1, "eos_token_id": 2}
GPT = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
LLAMA = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
LLAMA |= {"intermediate_size": 12, "max_position_embeddings": 8}


def start(name, model_type, dtype, **sizes):
    """The logits are those of the rounded weights, in fp32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight + 0.3 * torch.randn_like(weight)).to(dtype))
    folder = Path(sys.argv[1]) / name
    config.save_pretrained(folder)
    np.savez(folder / "expected.npz", input_ids=IDS.numpy(), logits=model(IDS).logits.numpy())
    return folder, model.to(dtype)


def as_views(state):
    """All in one storage: vectors at every other place, and matrices by columns, with a gap after each."""
    first = next(iter(state.values()))
    storage, at = torch.zeros(3 * sum(each.numel() for each in state.values()), dtype=first.dtype), 3
    for name, values in state.items():
        strides = (2,) if values.dim() == 1 else (1, len(values) + 1)
        state[name] = storage.as_strided(values.shape, strides, at).copy_(values)
        at += 2 * values.numel()
    return state


folder, model = start("gpt2_zip_float32", "gpt2", torch.float32, **GPT)
torch.save(model.state_dict(), folder / "pytorch_model.bin")

# As the first GPT-2 files are: without the head or a prefix, and with each block's mask.
folder, model = start("gpt2_legacy_float16", "gpt2", torch.float16, **GPT)
masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool).tril(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
torch.save(masks | model.transformer.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)

folder, model = start("llama_shards_bfloat16", "llama", torch.bfloat16, **LLAMA)
state = model.state_dict(keep_vars=True)
files = {name: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, name in enumerate(state)}
for file in set(files.values()):
    torch.save({name: state[name] for name in state if files[name] == file}, folder / file, pickle_protocol=4)
(folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))

for name, is_zip, dtype in (("llama_zip_views", True, torch.float16), ("llama_legacy_views", False, torch.bfloat16)):
    folder, model = start(name, "llama", dtype, tie_word_embeddings=True, **LLAMA)
    state = as_views(model.state_dict())
    del state["model.embed_tokens.weight"]
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
