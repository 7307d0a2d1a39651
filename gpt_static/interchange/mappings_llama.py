"""Llama's tensor names and config keys in transformers."""

from collections.abc import Mapping
from typing import Any

from gpt_static.config.model import ModelConfig
from gpt_static.errors import InputError
from gpt_static.interchange.mappings import HuggingFaceFamily
from gpt_static.interchange.renaming import Names, Rule

_NORMS = ("layers.{n}.input_layernorm", "layers.{n}.post_attention_layernorm", "norm")
_LINEARS = (
    *("layers.{n}.self_attn." + part + "_proj" for part in "qkvo"),
    *("layers.{n}.mlp." + part + "_proj" for part in ("gate", "up", "down")),
)
_HEAD = "lm_head.weight"
_BUFFERS = r"model\.(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq"
_PLAIN_ROTARY = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}


def _names(config: ModelConfig) -> Names:
    def rules(prefix: str) -> tuple[Rule, ...]:
        return tuple(
            Rule(f"llama.{name}.weight", (f"{prefix}{name}.weight",), transposed=name in _LINEARS)
            for name in ("embed_tokens", *_NORMS, *_LINEARS)
        )

    if config.tie_word_embeddings:
        return Names(rules(""), "model.", ((_HEAD, "llama.embed_tokens.weight"),), _BUFFERS)
    return Names((*rules("model."), Rule(_HEAD, (_HEAD,))), buffers=_BUFFERS)


def _normalize(given: Mapping[str, Any]) -> Mapping[str, Any]:
    content = dict(given)
    for name in ("rope_scaling", "rope_parameters"):  # transformers 4 has the first, and 5 the second.
        rotary = content.get(name) or {}
        if not isinstance(rotary, dict):
            raise InputError(f"{name} is {rotary!r}, but must be an object.")
        for key in sorted(rotary.keys() - {"rope_theta"}, key=lambda key: (key not in _PLAIN_ROTARY, key)):
            if key not in _PLAIN_ROTARY or rotary[key] != _PLAIN_ROTARY[key]:
                raise InputError(f"{name} has {key} {rotary[key]!r}, but only plain rotary positions are implemented.")
        if "rope_theta" in rotary:
            content["rope_theta"] = rotary["rope_theta"]
    hidden, heads = (content.get(name, _SAME_KEYS[name]) for name in ("hidden_size", "num_attention_heads"))
    size = content.get("head_dim")
    if size is not None and type(heads) is int and not (type(size) is int and size * heads == hidden):
        raise InputError(f"head_dim is {size!r}, but only hidden_size / num_attention_heads is implemented.")
    if content.get("share_embedding"):  # MobileLLM's name.
        content["tie_word_embeddings"] = content["share_embedding"]
    return content


_SAME_KEYS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "layer_sharing": False,
    "hidden_dropout_prob": 0.0,
    "eos_token_id": None,
    "bos_token_id": None,
    "pad_token_id": None,
}

LLAMA = HuggingFaceFamily(
    ("llama", "mobilellm"),
    "LlamaForCausalLM",
    ("llama",),
    _names,
    keys={
        **{name: (name, default) for name, default in _SAME_KEYS.items()},
        "layer_norm_eps": ("rms_norm_eps", 1e-6),
        "attention_probs_dropout_prob": ("attention_dropout", 0.0),
    },
    supported={
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_interleaved": (False,),
        "partial_rotary_factor": (None, 1),
        "sliding_window": (None,),
        "quantization_config": (None,),
    },
    own_keys=("layer_norm_eps", "attention_probs_dropout_prob", "scale_qk_coeff"),
    normalize=_normalize,
)
