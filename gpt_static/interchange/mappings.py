"""How a family's tensor names and config keys are declared for other toolkits, and the tables of GPT."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpt_static.config.model import ModelConfig
from gpt_static.interchange.renaming import Names, Rule

WORDS = "gpt.embeddings.word_embeddings.weight"
POSITIONS = "gpt.embeddings.position_embeddings.weight"
LAYER = "gpt.decoder.layers.{n}."
QKV = LAYER + "self_attn.qkv_proj.{p}"


@dataclass(frozen=True)
class HuggingFaceFamily:
    model_types: tuple[str, ...]
    """The first is written."""
    architecture: str
    our_types: tuple[str, ...]
    names: Callable[[ModelConfig], Names]
    keys: Mapping[str, tuple[str, Any]]
    """From our config key to theirs and its default."""
    supported: Mapping[str, tuple[Any, ...]]
    """Options that change what the model computes, with the values that we implement. The first is written."""
    own_keys: tuple[str, ...] = ()
    """Our config keys that may stand in theirs, and then win."""
    normalize: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
    """Brings the spellings of other versions to those of `keys` and `supported`."""
    written: Callable[[ModelConfig], Mapping[str, Any]] = lambda _: {}


@dataclass(frozen=True)
class PaddleNLPFamily:
    architecture: str
    our_types: tuple[str, ...]
    layouts: tuple[Names, ...]
    """The ways in which the tensors may be stored. The first is written."""
    defaults: Mapping[str, Any]
    """What a config means by leaving a key out."""
    fixed: Mapping[str, Any]
    """What PaddleNLP computes with, whatever the config says."""
    written: Mapping[str, Any]


GPT2 = HuggingFaceFamily(
    ("gpt2",),
    "GPT2LMHeadModel",
    ("gpt", "gpt-cn"),
    lambda _: Names(
        (
            Rule(WORDS, ("wte.weight",)),
            Rule(POSITIONS, ("wpe.weight",)),
            Rule(LAYER + "norm1.{p}", ("h.{n}.ln_1.{p}",)),
            Rule(QKV, ("h.{n}.attn.c_attn.{p}",), qkv_first=True),
            Rule(LAYER + "self_attn.out_proj.{p}", ("h.{n}.attn.c_proj.{p}",)),
            Rule(LAYER + "norm2.{p}", ("h.{n}.ln_2.{p}",)),
            Rule(LAYER + "linear1.{p}", ("h.{n}.mlp.c_fc.{p}",)),
            Rule(LAYER + "linear2.{p}", ("h.{n}.mlp.c_proj.{p}",)),
            Rule("gpt.decoder.norm.{p}", ("ln_f.{p}",)),
        ),
        prefix="transformer.",
        tied=(("lm_head.weight", WORDS),),
        buffers=r"transformer\.h\.\d+\.attn\.(masked_)?bias",
    ),
    keys={
        "vocab_size": ("vocab_size", 50257),
        "hidden_size": ("n_embd", 768),
        "num_hidden_layers": ("n_layer", 12),
        "num_attention_heads": ("n_head", 12),
        "intermediate_size": ("n_inner", None),
        "max_position_embeddings": ("n_positions", 1024),
        "hidden_dropout_prob": ("resid_pdrop", 0.1),
        "attention_probs_dropout_prob": ("attn_pdrop", 0.1),
        "initializer_range": ("initializer_range", 0.02),
        "layer_norm_eps": ("layer_norm_epsilon", 1e-5),
        "eos_token_id": ("eos_token_id", None),
        "bos_token_id": ("bos_token_id", None),
        "pad_token_id": ("pad_token_id", None),
    },
    supported={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
        "tie_word_embeddings": (True,),
    },
    # In transformers too, these names override GPT-2's own.
    own_keys=("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
    written=lambda config: {"embd_pdrop": config.hidden_dropout_prob},
)

_MODULES = ("norm1", "self_attn.out_proj", "norm2", "linear1", "linear2")
_SAME = (WORDS, POSITIONS, *(LAYER + module + ".{p}" for module in _MODULES), "gpt.decoder.norm.{p}")
_FUSED = Names(
    tuple(Rule(name, (name.removeprefix("gpt."),)) for name in (*_SAME, QKV)),
    prefix="gpt.",
    tied=(("lm_head.weight", WORDS), ("lm_head.decoder_weight", WORDS)),
)
_Q_K_V = Rule(QKV, tuple("decoder.layers.{n}.self_attn." + part + "_proj.{p}" for part in "qkv"), qkv_first=True)

_GPT = PaddleNLPFamily(
    "GPTForCausalLM",
    ("gpt", "gpt-cn"),
    (replace(_FUSED, rules=(*_FUSED.rules[:-1], _Q_K_V)), _FUSED),
    defaults={
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "max_position_embeddings": 512,
    },
    fixed={"layer_norm_eps": 1e-5},
    # PaddleNLP's own ignore_index, 0, would drop every label 0 from the loss.
    written={"model_type": "gpt", "fuse_attention_qkv": False, "ignore_index": -100},
)

PADDLENLP = (_GPT,)
