"""Named model sizes: PaddleNLP's GPTs, and some published Llamas."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from gpt_static.config.model import ModelConfig


def _english(layers: int, hidden: int, heads: int, vocabulary: int) -> ModelConfig:
    return ModelConfig(vocabulary, hidden, layers, heads, 4 * hidden, eos_token_id=50256, eol_token_id=198)


def _chinese(layers: int, hidden: int, heads: int) -> ModelConfig:
    sized = _english(layers, hidden, heads, 30000)
    return replace(sized, model_type="gpt-cn", eos_token_id=7, bos_token_id=0, pad_token_id=0, eol_token_id=3)


_MOBILE = ModelConfig(
    vocab_size=32000,
    hidden_size=576,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    intermediate_size=1536,
    max_position_embeddings=2048,
    model_type="llama",
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    rope_theta=10000.0,
    bos_token_id=1,
    eos_token_id=2,
)
_SMOL = replace(
    _MOBILE,
    vocab_size=49152,
    max_position_embeddings=8192,
    initializer_range=1 / 24,
    rope_theta=100000.0,
    bos_token_id=0,
    eos_token_id=0,
)
_LLAMA_2 = replace(
    _MOBILE,
    hidden_size=4096,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=32,
    intermediate_size=11008,
    max_position_embeddings=4096,
    tie_word_embeddings=False,
)

HUB_NAMES: Mapping[str, str] = MappingProxyType(
    {
        "MobileLLM-125M": "facebook/MobileLLM-125M",
        "MobileLLM-125M-layer-share": "facebook/MobileLLM-125M-layer-share",
        "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
        "Llama-2-7B": "meta-llama/Llama-2-7b-hf",
    }
)
"""Where the weights and tokenizer of each Llama preset are published."""

PRESETS: Mapping[str, ModelConfig] = MappingProxyType(
    {
        "gpt2-en": _english(12, 768, 12, 50257),
        "gpt2-small-en": _english(4, 1024, 4, 50304),
        "gpt2-medium-en": _english(24, 1024, 16, 50304),
        "gpt2-large-en": _english(36, 1280, 20, 50257),
        "gpt2-xl-en": _english(48, 1600, 25, 50257),
        "gpt3-1.3B-en": _english(24, 2048, 16, 50304),
        "gpt3-6.7B-en": _english(32, 4096, 32, 50304),
        "gpt3-13B-en": _english(40, 5120, 40, 50304),
        "gpt3-89B-en": _english(48, 12288, 96, 51200),
        "gpt3-175B-en": _english(96, 12288, 96, 51200),
        "gpt-cpm-small-cn-distill": _chinese(12, 768, 12),
        "gpt-cpm-large-cn": _chinese(32, 2560, 32),
        "MobileLLM-125M": _MOBILE,
        "MobileLLM-125M-layer-share": replace(_MOBILE, layer_sharing=True),
        "SmolLM2-135M": _SMOL,
        "Llama-2-7B": _LLAMA_2,
    }
)
