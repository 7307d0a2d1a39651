"""The named model sizes of PaddleNLP."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from gpt_static.config.model import ModelConfig


def _english(layers: int, hidden: int, heads: int, vocabulary: int) -> ModelConfig:
    return ModelConfig(vocabulary, hidden, layers, heads, 4 * hidden, eos_token_id=50256, eol_token_id=198)


def _chinese(layers: int, hidden: int, heads: int) -> ModelConfig:
    sized = _english(layers, hidden, heads, 30000)
    return replace(sized, model_type="gpt-cn", eos_token_id=7, bos_token_id=0, pad_token_id=0, eol_token_id=3)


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
    }
)
