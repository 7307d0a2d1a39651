"""Saved models of every family, with weights large enough that a misplaced one shows in the logits."""

import numpy as np

import gpt_static
from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.native import write_manifest, write_pieces
from gpt_static.checkpoint.tensors import Piece
from gpt_static.interchange.origin import open_model
from gpt_static.registry import load_plugins
from tests.support.runs import LLAMA, tensors_of, write_model

# These two scalings leave their original length out, so that it defaults to the context's.
_YARN = {"rope_type": "yarn", "factor": 4.0}
_BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "gpt": {},
    "llama": LLAMA | {"rope_scaling": _BANDS, "head_dim": 8},
    "shared": LLAMA | {"tie_word_embeddings": True, "layer_sharing": True},
    "qwen2": LLAMA | {"model_type": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 8, "rope_scaling": _YARN, "tie_word_embeddings": True},
}
FORMATS = {
    "native": {"to": "native"},
    "hf": {"to": "hf"},
    "pdparams": {"to": "paddlenlp"},
    "paddlenlp": {"to": "paddlenlp", "weights_format": "safetensors"},
}


def save_model(folder, family="gpt", seed=0, edit=lambda weights: None, plugins=(), **sizes):
    """One layer and 258 rows, as many as `write_tokenizer` has ids. `edit` may change the weights."""
    write_model(folder, **FAMILIES[family] | {"vocab_size": 258, "eos_token_id": 257, "num_hidden_layers": 1} | sizes)
    random, config = np.random.default_rng(seed), open_model(str(folder), load_plugins(plugins)).config
    weights = {
        # Each column has a mean of its own.
        name: (each.mean + random.normal(random.normal(0, 0.1, each.shape[-1]), 0.2, each.shape)).astype(np.float32)
        for name, each in config.build().parameters.items()
    }
    edit(weights)
    write_pieces(folder, 0, [Piece(name, w.shape, Box.whole(w.shape), w) for name, w in weights.items()])
    write_manifest(folder, 1, None, None)
    return folder


def config_of(folder):
    return open_model(str(folder)).config


def weights_of(folder):
    return tensors_of(open_model(str(folder)).weights)


def logits_of(folder, ids):
    return gpt_static.load(folder).logits(ids)
