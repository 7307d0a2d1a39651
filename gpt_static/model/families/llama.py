"""Llama: RMS norms, rotary positions, grouped-query attention and SwiGLU, with no biases."""

import math
from functools import partial
from typing import TYPE_CHECKING

from gpt_static.config.model import ModelConfig
from gpt_static.model.table import Footprint, Model, Parameter, Segment

if TYPE_CHECKING:
    from gpt_static.backend.graph import Value
    from gpt_static.parallel.layers import Layers

WORDS = "llama.embed_tokens"
FINAL_NORM = "llama.norm"
OWN_HEAD = "lm_head"


def _embed(config: ModelConfig, net: "Layers", _: "Value") -> "Value":
    return net.dropout(net.words(WORDS), WORDS, config.hidden_dropout_prob)


def _block(config: ModelConfig, name: str, site: str, net: "Layers", x: "Value") -> "Value":
    assert config.rope_theta
    h = net.rms_norm(x, f"{name}.input_layernorm", config.layer_norm_eps)
    q, k, v = net.columns(h, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
    h = net.rotary_attention(q, k, v, site, config.head_size, config.attention_probs_dropout_prob, config.rope_theta)
    h = net.row(h, f"{name}.self_attn.o_proj")
    x = net.add(x, net.dropout(h, f"{site}.dropout1", config.hidden_dropout_prob))

    h = net.rms_norm(x, f"{name}.post_attention_layernorm", config.layer_norm_eps)
    h = net.swiglu(*net.columns(h, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"))
    h = net.row(h, f"{name}.mlp.down_proj")
    return net.add(x, net.dropout(h, f"{site}.dropout2", config.hidden_dropout_prob))


def _layer(config: ModelConfig, name: str, net: "Layers", x: "Value") -> "Value":
    for turn in range(config.block_passes):
        x = _block(config, name, f"{name}.pass{turn}", net, x)
    return x


def _head(config: ModelConfig, table: str, net: "Layers", x: "Value") -> "Value":
    return net.logits(net.rms_norm(x, FINAL_NORM, config.layer_norm_eps), table)


def llama(config: ModelConfig) -> Model:
    hidden, inner, std = config.hidden_size, config.intermediate_size, config.initializer_range
    shared = config.kv_heads * config.head_size
    residual_std = std / math.sqrt(2 * config.num_hidden_layers * config.block_passes)

    def norm(name: str) -> Parameter:
        return Parameter(f"{name}.weight", (hidden,), "norm", mean=1.0)

    def table(name: str) -> Parameter:
        return Parameter(f"{name}.weight", (config.vocab_size, hidden), "embedding", std=std, split_axis=0)

    def column(name: str, width: int) -> Parameter:
        return Parameter(f"{name}.weight", (hidden, width), "linear", std=std, split_axis=1)

    def row(name: str, width: int) -> Parameter:
        return Parameter(f"{name}.weight", (width, hidden), "linear", std=residual_std, split_axis=0)

    def layer(name: str) -> Segment:
        parameters = (
            norm(f"{name}.input_layernorm"),
            column(f"{name}.self_attn.q_proj", hidden),
            column(f"{name}.self_attn.k_proj", shared),
            column(f"{name}.self_attn.v_proj", shared),
            row(f"{name}.self_attn.o_proj", hidden),
            norm(f"{name}.post_attention_layernorm"),
            column(f"{name}.mlp.gate_proj", inner),
            column(f"{name}.mlp.up_proj", inner),
            row(f"{name}.mlp.down_proj", inner),
        )
        return Segment(name, parameters, partial(_layer, config, name))

    output = WORDS if config.tie_word_embeddings else OWN_HEAD
    return Model(
        config,
        embedding=Segment("embedding", (table(WORDS),), partial(_embed, config)),
        blocks=tuple(layer(f"llama.layers.{index}") for index in range(config.num_hidden_layers)),
        head=Segment("head", (norm(FINAL_NORM), table(output)), partial(_head, config, output)),
        # q, k and v; the attention's output, by heads and flat; the inputs and output of SwiGLU.
        footprint=Footprint(kept=3 * hidden + 2 * shared + 3 * inner, passing=3 * inner),
    )
