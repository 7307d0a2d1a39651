"""A model's architecture, under the key names of PaddleNLP's config.json."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt_static.errors import InputError
from gpt_static.files import read_json_object

CONFIG_NAMES = ("config.json", "model_config.json")

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
)
_SCALES = ("initializer_range", "layer_norm_eps", "scale_qk_coeff", "rope_theta")
_SWITCHES = ("tie_word_embeddings", "layer_sharing")
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_TOKEN_IDS = ("eos_token_id", "bos_token_id", "pad_token_id", "eol_token_id")

# Options that change what the model computes, with the values that we implement.
_SUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "model_type": ("gpt", "gpt-cn", "llama"),
    "hidden_act": ("gelu",),
    "hidden_activation": ("gelu",),
    "normalize_before": (True,),
    "fuse_attention_ffn": (False,),
}
_LLAMA_ONLY = ("num_key_value_heads", "rope_theta", "tie_word_embeddings", "layer_sharing")


@dataclass(frozen=True)
class ModelConfig:
    """Sizes and constants of a model of either family."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 1024
    model_type: str = "gpt"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-5
    scale_qk_coeff: float = 1.0
    eos_token_id: int | None = None
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    eol_token_id: int | None = None
    num_key_value_heads: int | None = None
    rope_theta: float | None = None
    tie_word_embeddings: bool = True
    layer_sharing: bool = False
    """Each block runs twice in a row, with one set of weights."""

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            whole = type(value) is int
            number = whole or (type(value) is float and math.isfinite(value))
            if name in _LLAMA_ONLY and value is None and getattr(ModelConfig, name) is None:
                continue
            if name in _SWITCHES and type(value) is not bool:
                raise InputError(f"{name} is {value!r}, but must be true or false.")
            if name in (*_SIZES, "num_key_value_heads") and not (whole and value > 0):
                raise InputError(f"{name} is {value!r}, but must be a whole number above 0.")
            if name in _SCALES and not (number and value > 0):
                raise InputError(f"{name} is {value!r}, but must be a number above 0.")
            if name in _DROPOUTS and not (number and 0 <= value < 1):
                raise InputError(f"{name} is {value!r}, but must be at least 0 and below 1.")
            if name in _TOKEN_IDS and value is not None and not whole:
                raise InputError(f"{name} is {value!r}, but must be a token id.")
        if self.layer_norm_eps > 1e-3:
            raise InputError(f"layer_norm_eps is {self.layer_norm_eps}, but Paddle takes at most 0.001.")
        if self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} must be a multiple of num_attention_heads {self.num_attention_heads}."
            )
        self._check_family()

    def _check_family(self) -> None:
        if self.model_type == "llama":
            fixed: dict[str, tuple[Any, ...]] = {"scale_qk_coeff": (1,)}
        else:
            fixed = {name: (getattr(ModelConfig, name),) for name in _LLAMA_ONLY}
            fixed["num_key_value_heads"] = (None, self.num_attention_heads)
        for name, allowed in fixed.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} is {value!r}, which is not implemented for model_type {self.model_type}.")
        if self.num_attention_heads % self.kv_heads:
            raise InputError(
                f"num_attention_heads {self.num_attention_heads} must be a multiple of num_key_value_heads "
                f"{self.kv_heads}."
            )
        if self.model_type == "llama" and (self.rope_theta is None or self.head_size % 2):
            raise InputError(f"Rotary positions need rope_theta and an even head size, which is {self.head_size}.")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def block_passes(self) -> int:
        return 2 if self.layer_sharing else 1

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def architecture(self) -> dict[str, Any]:
        """What must be equal for two runs to share weights."""
        names = (*_SIZES, "layer_norm_eps", "scale_qk_coeff", *_LLAMA_ONLY)
        return {name: getattr(self, name) for name in names} | {"num_key_value_heads": self.kv_heads}

    def to_json(self) -> dict[str, Any]:
        foreign = ("scale_qk_coeff",) if self.model_type == "llama" else _LLAMA_ONLY
        return {name: value for name, value in vars(self).items() if value is not None and name not in foreign}

    @classmethod
    def from_json(cls, content: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> "ModelConfig":
        """Read the keys of any PaddleNLP version. Those that only steer PaddleNLP's execution are passed over."""
        nested = content.get("init_args")
        if isinstance(nested, list) and nested and isinstance(nested[0], dict):
            content = nested[0]  # PaddleNLP 2.4 keeps the sizes with the inner model's arguments.
        content = {**(defaults or {}), **content}
        for name, supported in _SUPPORTED.items():
            if name in content and content[name] not in supported:
                choices = " or ".join(map(repr, supported))
                raise InputError(f"{name} is {content[name]!r}, but only {choices} is implemented.")
        values = {field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content}
        missing = [name for name in _SIZES[:4] if name not in values]
        if missing:
            raise InputError(f"{', '.join(missing)} must be given.")
        if values.get("intermediate_size") is None and type(values["hidden_size"]) is int:
            values["intermediate_size"] = 4 * values["hidden_size"]
        return cls(**{"intermediate_size": 0, **values})


def config_file(folder: Path) -> Path:
    for name in CONFIG_NAMES:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder} has no config.json. A model folder needs one that gives the model's sizes.")


def read_model_config(folder: Path) -> ModelConfig:
    path = config_file(folder)
    content = read_json_object(path)
    try:
        return ModelConfig.from_json(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
