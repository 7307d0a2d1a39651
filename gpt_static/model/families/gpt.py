"""GPT: pre-norm blocks, learned positions, and a head tied to the word embeddings. Names are PaddleNLP's."""

import math
from functools import partial
from typing import TYPE_CHECKING

from gpt_static.config.model import ModelConfig
from gpt_static.model.table import Footprint, Model, Parameter, Segment

if TYPE_CHECKING:
    from gpt_static.backend.graph import Value
    from gpt_static.parallel.layers import Layers

WORDS = "gpt.embeddings.word_embeddings"
POSITIONS = "gpt.embeddings.position_embeddings"
FINAL_NORM = "gpt.decoder.norm"


def _embed(config: ModelConfig, net: "Layers", _: "Value") -> "Value":
    x = net.add(net.words(WORDS), net.positions(POSITIONS))
    return net.dropout(x, "gpt.embeddings", config.hidden_dropout_prob)


def _block(config: ModelConfig, name: str, net: "Layers", x: "Value") -> "Value":
    h = net.layer_norm(x, f"{name}.norm1", config.layer_norm_eps)
    h = net.column(h, f"{name}.self_attn.qkv_proj")
    h = net.attention(h, name, config.head_size, config.attention_probs_dropout_prob, config.scale_qk_coeff**0.5)
    h = net.row(h, f"{name}.self_attn.out_proj")
    x = net.add(x, net.dropout(h, f"{name}.dropout1", config.hidden_dropout_prob))

    h = net.layer_norm(x, f"{name}.norm2", config.layer_norm_eps)
    h = net.gelu(net.column(h, f"{name}.linear1"))
    h = net.row(h, f"{name}.linear2")
    return net.add(x, net.dropout(h, f"{name}.dropout2", config.hidden_dropout_prob))


def _head(config: ModelConfig, net: "Layers", x: "Value") -> "Value":
    return net.logits(net.layer_norm(x, FINAL_NORM, config.layer_norm_eps), WORDS)


def gpt(config: ModelConfig) -> Model:
    hidden, inner, std = config.hidden_size, config.intermediate_size, config.initializer_range
    # Each block adds two branches to the residual stream, whose variance should not grow with depth.
    residual_std = std / math.sqrt(2 * config.num_hidden_layers)

    def norm(name: str) -> tuple[Parameter, ...]:
        return Parameter(f"{name}.weight", (hidden,), "norm", mean=1.0), Parameter(f"{name}.bias", (hidden,), "norm")

    def column(name: str, width: int) -> tuple[Parameter, ...]:
        weight = Parameter(f"{name}.weight", (hidden, width), "linear", std=std, split_axis=1)
        return weight, Parameter(f"{name}.bias", (width,), "linear", split_axis=0)

    def row(name: str, width: int) -> tuple[Parameter, ...]:
        weight = Parameter(f"{name}.weight", (width, hidden), "linear", std=residual_std, split_axis=0)
        return weight, Parameter(f"{name}.bias", (hidden,), "linear")

    def block(name: str) -> Segment:
        attention = column(f"{name}.self_attn.qkv_proj", 3 * hidden) + row(f"{name}.self_attn.out_proj", hidden)
        feed_forward = column(f"{name}.linear1", inner) + row(f"{name}.linear2", inner)
        parameters = norm(f"{name}.norm1") + attention + norm(f"{name}.norm2") + feed_forward
        return Segment(name, parameters, partial(_block, config, name))

    words = Parameter(f"{WORDS}.weight", (config.vocab_size, hidden), "embedding", std=std, split_axis=0)
    positions = Parameter(f"{POSITIONS}.weight", (config.max_position_embeddings, hidden), "embedding", std=std)
    return Model(
        config,
        embedding=Segment("embedding", (words, positions), partial(_embed, config)),
        blocks=tuple(block(f"gpt.decoder.layers.{index}") for index in range(config.num_hidden_layers)),
        head=Segment("head", (*norm(FINAL_NORM), words), partial(_head, config)),
        # q, k, v and the attention's output; the input and output of GELU.
        footprint=Footprint(kept=4 * hidden + 2 * inner, passing=2 * inner),
    )
