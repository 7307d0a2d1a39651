"""GPT, for the float64 reference."""

from typing import Any

import numpy as np

from gpt_static.selfcheck.reference import Array, Backward, Output, Reference, attend

WORDS = "gpt.embeddings.word_embeddings.weight"
POSITIONS = "gpt.embeddings.position_embeddings.weight"


class ReferenceGPT(Reference):
    model_type = "gpt"
    _head = WORDS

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
        mixed, inner = attend(q, k, v, np.sqrt(self.config.scale_qk_coeff / q.shape[-1]))

        def back(dy: Array) -> Any:
            parts = np.stack(inner(dy.reshape(batch, seq, -1, q.shape[-1]).swapaxes(1, 2)))
            return parts.transpose(1, 3, 2, 0, 4).reshape(x.shape)

        return mixed.swapaxes(1, 2).reshape(batch, seq, -1), back

    def _forward(self, tokens: Array) -> tuple[Array, list[Backward]]:
        def embedding_back(dy: Array) -> None:
            np.add.at(self.grads[WORDS], tokens, dy)
            self.grads[POSITIONS][: tokens.shape[1]] += dy.sum(0)

        x = self.weights[WORDS][tokens] + self.weights[POSITIONS][: tokens.shape[1]]
        backs: list[Backward] = [embedding_back]
        mix = [(self._linear, "self_attn.qkv_proj"), (self._attention, ""), (self._linear, "self_attn.out_proj")]
        feed = [(self._linear, "linear1"), (self._gelu, ""), (self._linear, "linear2")]
        for index in range(self.config.num_hidden_layers):
            for layers in ([(self._norm, "norm1"), *mix], [(self._norm, "norm2"), *feed]):
                x, back = self._residual(x, f"gpt.decoder.layers.{index}", layers)
                backs.append(back)
        x, back = self._norm(x, "gpt.decoder.norm")
        return x, [*backs, back]
