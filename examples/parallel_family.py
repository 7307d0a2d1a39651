"""A family whose blocks run attention and the feed-forward layer side by side, with a penalty on their output.

gpt-static train --plugins examples/parallel_family.py --model_name_or_path parallel-tiny ...
"""

from typing import Any

import gpt_static
from gpt_static import Parameter, Preset, Segment


@gpt_static.register
class Parallel(gpt_static.Family):
    model_type = "parallel"
    presets = {
        "parallel-tiny": Preset(
            {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        )
    }

    # Keys of config.json, beside the sizes that every family has.
    rope_theta: float = 10000.0
    output_penalty: float = 1e-3

    def embedding(self) -> Segment:
        return Segment("embedding", (self._words(),), lambda net, _: net.words("words"))

    def block(self, index: int) -> Segment:
        name, hidden, inner, std = f"blocks.{index}", self.hidden_size, self.intermediate_size, self.initializer_range
        widths = {"q": hidden, "k": hidden, "v": hidden, "up": inner}
        parameters = (
            Parameter.norm(f"{name}.norm", hidden),
            *(Parameter.column(f"{name}.{part}", hidden, width, std) for part, width in widths.items()),
            Parameter.row(f"{name}.out", hidden, hidden, std),
            Parameter.row(f"{name}.down", inner, hidden, std),
        )

        def forward(net: Any, x: Any) -> tuple[Any, Any]:
            h = net.rms_norm(x, f"{name}.norm", self.layer_norm_eps)
            q, k, v, up = net.columns(h, *(f"{name}.{part}" for part in widths))
            h = net.rotary_attention(q, k, v, name, self.head_size, self.attention_probs_dropout_prob, self.rope_theta)
            for branch, part in ((h, "out"), (net.gelu(up), "down")):
                site = f"{name}.{part}"
                x = net.add(x, net.dropout(net.row(branch, site), site, self.hidden_dropout_prob))
            return x, self.output_penalty * net.mean_square(x)

        return Segment(name, parameters, forward, losses=("output_loss",))

    def head(self) -> Segment:
        def forward(net: Any, x: Any) -> Any:
            return net.logits(net.rms_norm(x, "norm", self.layer_norm_eps), "words")

        return Segment("head", (Parameter.norm("norm", self.hidden_size), self._words()), forward)

    def _words(self) -> Parameter:
        return Parameter.table("words", self.vocab_size, self.hidden_size, self.initializer_range)
