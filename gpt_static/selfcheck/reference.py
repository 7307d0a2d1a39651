"""A GPT and AdamW in float64 NumPy, with gradients written out by hand. It shares no maths with the programs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpt_static.config.model import ModelConfig
from gpt_static.config.train import OptimizerOptions

Array: TypeAlias = NDArray[Any]
Backward: TypeAlias = Callable[[Array], Any]
Output: TypeAlias = tuple[Array, Backward]
Layer: TypeAlias = Callable[[Array, str], Output]

WORDS = "gpt.embeddings.word_embeddings.weight"
POSITIONS = "gpt.embeddings.position_embeddings.weight"


def softmax(x: Array) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


class ReferenceGPT:
    """Each layer returns its output and a function that takes the output's gradient to the input's."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Array]) -> None:
        self.config = config
        self.weights = {name: np.array(value, np.float64) for name, value in weights.items()}
        self.grads: dict[str, Array] = {}

    def _linear(self, x: Array, name: str) -> Output:
        weight = self.weights[f"{name}.weight"]

        def back(dy: Array) -> Any:
            self.grads[f"{name}.weight"] += np.einsum("bsi,bso->io", x, dy)
            self.grads[f"{name}.bias"] += dy.sum((0, 1))
            return dy @ weight.T

        return x @ weight + self.weights[f"{name}.bias"], back

    def _norm(self, x: Array, name: str) -> Output:
        sigma = np.sqrt(x.var(-1, keepdims=True) + self.config.layer_norm_eps)
        unit = (x - x.mean(-1, keepdims=True)) / sigma

        def back(dy: Array) -> Any:
            self.grads[f"{name}.weight"] += (dy * unit).sum((0, 1))
            self.grads[f"{name}.bias"] += dy.sum((0, 1))
            d = dy * self.weights[f"{name}.weight"]
            return (d - d.mean(-1, keepdims=True) - unit * (d * unit).mean(-1, keepdims=True)) / sigma

        return unit * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"], back

    def _gelu(self, x: Array, name: str) -> Output:
        c = np.sqrt(2 / np.pi)
        t = np.tanh(c * (x + 0.044715 * x**3))
        return x * (1 + t) / 2, lambda dy: dy * (1 + t + x * (1 - t**2) * c * (1 + 0.134145 * x**2)) / 2

    def _attention(self, x: Array, name: str) -> Output:
        batch, seq, _ = x.shape
        q, k, v = x.reshape(batch, seq, self.config.num_attention_heads, 3, -1).transpose(3, 0, 2, 1, 4)
        scale = np.sqrt(self.config.scale_qk_coeff / q.shape[-1])
        p = softmax(np.where(np.tri(seq, dtype=bool), scale * q @ k.swapaxes(-1, -2), -np.inf))

        def back(dy: Array) -> Any:
            dy = dy.reshape(batch, seq, -1, q.shape[-1]).swapaxes(1, 2)
            dp = dy @ v.swapaxes(-1, -2)
            ds = scale * p * (dp - (dp * p).sum(-1, keepdims=True))
            parts = np.stack([ds @ k, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ dy])
            return parts.transpose(1, 3, 2, 0, 4).reshape(x.shape)

        return (p @ v).swapaxes(1, 2).reshape(batch, seq, -1), back

    def _residual(self, x: Array, prefix: str, layers: Sequence[tuple[Layer, str]]) -> Output:
        h, backs = x, []
        for layer, name in layers:
            h, inner = layer(h, f"{prefix}.{name}")
            backs.append(inner)

        def back(dy: Array) -> Any:
            d = dy
            for step in reversed(backs):
                d = step(d)
            return dy + d

        return x + h, back

    def _forward(self, tokens: Array) -> tuple[Array, list[Backward]]:
        x, backs = self.weights[WORDS][tokens] + self.weights[POSITIONS][: tokens.shape[1]], []
        mix = [(self._linear, "self_attn.qkv_proj"), (self._attention, ""), (self._linear, "self_attn.out_proj")]
        feed = [(self._linear, "linear1"), (self._gelu, ""), (self._linear, "linear2")]
        for index in range(self.config.num_hidden_layers):
            for layers in ([(self._norm, "norm1"), *mix], [(self._norm, "norm2"), *feed]):
                x, back = self._residual(x, f"gpt.decoder.layers.{index}", layers)
                backs.append(back)
        x, back = self._norm(x, "gpt.decoder.norm")
        return x, [*backs, back]

    def logits(self, tokens: Array) -> Any:
        return self._forward(tokens)[0] @ self.weights[WORDS].T

    def loss_and_gradients(self, tokens: Array, labels: Array, mask: Array) -> tuple[float, dict[str, Array]]:
        self.grads = {name: np.zeros_like(value) for name, value in self.weights.items()}
        x, backs = self._forward(tokens)
        p = softmax(x @ self.weights[WORDS].T)
        target = np.eye(p.shape[-1])[labels]
        weight = mask.astype(np.float64) / mask.sum()
        dlogits = (p - target) * weight[..., None]
        self.grads[WORDS] += np.einsum("bsv,bsh->vh", dlogits, x)
        d = dlogits @ self.weights[WORDS]
        for back in reversed(backs):
            d = back(d)
        np.add.at(self.grads[WORDS], tokens, d)
        self.grads[POSITIONS][: tokens.shape[1]] += d.sum(0)
        return -(np.log((p * target).sum(-1)) * weight).sum(), self.grads


class ReferenceAdamW:
    def __init__(self, weights: Mapping[str, Array], options: OptimizerOptions) -> None:
        self.weights, self.options, self.count = weights, options, 0
        self.first = {name: np.zeros_like(value) for name, value in weights.items()}
        self.second = {name: np.zeros_like(value) for name, value in weights.items()}

    def update(self, grads: Mapping[str, Array], rate: float) -> float:
        """Returns the gradient norm before clipping."""
        o = self.options
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        shrink = min(1.0, o.grad_clip / norm) if o.grad_clip else 1.0
        self.count += 1
        for name, weight in self.weights.items():
            g = grads[name] * shrink
            self.first[name] = o.adam_beta1 * self.first[name] + (1 - o.adam_beta1) * g
            self.second[name] = o.adam_beta2 * self.second[name] + (1 - o.adam_beta2) * g**2
            if not name.endswith(".bias") and "norm" not in name:
                weight *= 1 - rate * o.weight_decay
            mean = self.first[name] / (1 - o.adam_beta1**self.count)
            weight -= rate * mean / (np.sqrt(self.second[name] / (1 - o.adam_beta2**self.count)) + o.adam_epsilon)
        return float(norm)
