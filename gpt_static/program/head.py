"""Under AMP, the last product of the head and the loss go through the tokens in runs.

Paddle's GPU kernels for cross-entropy return the loss in the type of the logits, and the one for a split vocabulary
also sums in it. So the logits must be widened, but only one run's exist at a time.
"""

from typing import NamedTuple

from gpt_static.backend.backward import Tape
from gpt_static.backend.graph import Value
from gpt_static.model.head_runs import run_lengths


class Projection(NamedTuple):
    """The end of a head whose logits are cast(matmul(x, table^T), float32)."""

    x: Value
    table: str
    runs: list[int]


def projection(head: Tape) -> Projection | None:
    """None if there is one run, if the logits are made in fp32, or if the head does more with them or its table."""
    widen = head.output.get_defining_op()
    if widen.name() != "pd_op.cast" or not head.output.use_empty() or not widen.operand_source(0).has_one_use():
        return None
    product = widen.operand_source(0).get_defining_op()
    if product.name() != "pd_op.matmul" or product.attrs()["transpose_x"] or not product.attrs()["transpose_y"]:
        return None
    x, table = product.operands_source()
    names = [name for name, weight in head.weights.items() if weight.is_same(table)]
    readers = sum(source.is_same(table) for op in head.ops for source in op.operands_source())
    runs = run_lengths(x.shape[0], table.shape[0])
    return Projection(x, names[0], runs) if names and readers == 1 and len(runs) > 1 else None
