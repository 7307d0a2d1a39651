"""Lion, which keeps one tensor a parameter and steps by its sign.

gpt-static train --plugins examples/lion_optimizer.py --optimizer lion --adam_beta2 0.99 ...
"""

from typing import Any

import gpt_static


@gpt_static.register
class Lion(gpt_static.Optimizer):
    name = "lion"
    flags = ("adam_beta1", "adam_beta2")

    def state(self, parameter: gpt_static.Parameter) -> tuple[str, ...]:
        return ("momentum",)

    def update(self, shard: Any) -> None:
        beta1, beta2 = self.options.adam_beta1, self.options.adam_beta2
        weights, gradient, momentum = shard.weights, shard.gradient, shard.state["momentum"]
        direction = (beta1 * momentum + (1 - beta1) * gradient).sign() + shard.weight_decay * weights
        shard.assign(
            (weights, weights - shard.learning_rate * direction),
            (momentum, beta2 * momentum + (1 - beta2) * gradient),
        )
