"""The small variables through which the host and the programs talk."""

from gpt_static.backend.graph import Variable

# Set by the host before each step.
LEARNING_RATE = Variable("learning_rate", (1,))
BETA1_POWER = Variable("beta1_power", (1,))
BETA2_POWER = Variable("beta2_power", (1,))
TOKEN_WEIGHT = Variable("token_weight", (1,))
"""The gradient of each token's loss: the loss scale over the tokens of a global batch, masked ones included."""

# Summed over a worker's micro-batches.
LOSS_SUM = Variable("loss_sum", (1,))
TOKEN_COUNT = Variable("token_count", (1,))

REPORT = Variable("report", (3,))
"""Read by the host after each step: the global batch's summed loss, its unmasked tokens, and the gradient norm."""

SCALARS = (LEARNING_RATE, BETA1_POWER, BETA2_POWER, TOKEN_WEIGHT, LOSS_SUM, TOKEN_COUNT, REPORT)
