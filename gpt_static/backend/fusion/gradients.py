"""Weight gradients summed straight into their fp32 buffers, without a temporary of their own."""

from typing import Any, NamedTuple

from gpt_static.backend.fusion.linear import FLOATS, matrix_product, transposes
from gpt_static.backend.fusion.rewriter import Rewriter, constant, consumer
from gpt_static.backend.graph import Operation, Value, dtype_of


class _Accumulation(NamedTuple):
    """The ops that add a value to `total`: an add_, after a cast if the value has 16 bits."""

    ops: list[Operation]
    total: Value
    result: Value


def _accumulation(value: Value) -> _Accumulation | None:
    cast = consumer(value, "pd_op.cast")
    term = value if cast is None else cast.result(0)
    add = consumer(term, "pd_op.add_")
    if add is None or not add.operand_source(1).is_same(term) or dtype_of(value) not in FLOATS:
        return None
    total = add.operand_source(0)
    if total.shape != term.shape or not dtype_of(total) == dtype_of(term) == "float32":
        return None
    return _Accumulation([add] if cast is None else [cast, add], total, add.result(0))


def _accumulate(rewriter: Rewriter, op: Operation, name: str, *arguments: Any) -> None:
    """Replace `op`, and the addition of its result to a total, by the custom op `name`."""
    found = _accumulation(op.result(0))
    if found is None or not rewriter.can_merge([op, *found.ops]):
        return
    # The fused op writes the total while it is still reading its inputs.
    if not any(source.is_same(found.total) for source in op.operands_source()):
        (total,) = rewriter.insert(found.ops[-1], name, found.total, *arguments)
        rewriter.retire([op, *found.ops], (found.result, total))


def weight_gradient(rewriter: Rewriter, matmul: Operation) -> None:
    """add_(total, matmul(a, b))"""
    if matrix_product(matmul.result(0)) is not None:
        _accumulate(rewriter, matmul, "add_matmul", *matmul.operands_source(), *transposes(matmul))


def bias_gradient(rewriter: Rewriter, summation: Operation) -> None:
    """add_(total, sum(x, axis=0))"""
    x, axes = summation.operands_source()
    if len(x.shape) == 2 and constant(axes) == [0] and dtype_of(x) in FLOATS:
        _accumulate(rewriter, summation, "add_row_sum", x)


def embedding_gradient(rewriter: Rewriter, grad: Operation) -> None:
    """add_(total, embedding_grad(ids, table, rows))"""
    ids, _, rows = grad.operands_source()
    if grad.attrs()["padding_idx"] == -1 and dtype_of(ids) == "int64":
        _accumulate(rewriter, grad, "add_rows_at", ids, rows)


def layer_norm_gradient(rewriter: Rewriter, grad: Operation) -> None:
    """dx, dscale, dbias = layer_norm_grad(...), then add_(total, dscale) and add_(total, dbias)"""
    x, scale, _, mean, variance, dy = grad.operands_source()
    dx, dscale, dbias = grad.results()
    scales, biases = _accumulation(dscale), _accumulation(dbias)
    if scales is None or biases is None or grad.attrs()["begin_norm_axis"] != len(x.shape) - 1:
        return
    group, totals = [grad, *scales.ops, *biases.ops], (scales.total, biases.total)
    # dx may be read before the additions, so the fused op takes the first place of the group.
    if rewriter.can_merge(group) and all(rewriter.precedes(total, grad) for total in totals):
        inputs = (x, scale, mean, variance, dy, *totals)
        results = rewriter.insert(grad, "layer_norm_backward", *inputs, grad.attrs()["epsilon"])
        rewriter.retire(group, *zip((dx, scales.result, biases.result), results, strict=True))
