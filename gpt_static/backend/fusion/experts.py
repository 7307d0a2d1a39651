"""Products with looked-up rows, which read those where they lie."""

from gpt_static.backend.fusion.linear import transposes
from gpt_static.backend.fusion.pattern import Match
from gpt_static.backend.fusion.rewriter import Rewriter, consumer
from gpt_static.backend.graph import Operation, dtype_of

_PRODUCT = ("reshape", ("matmul", ("reshape", "left"), ("embedding", "ids", "table")))


def chosen_rows(rewriter: Rewriter, lookup: Operation) -> None:
    """`routing_ops.mix` and `routing_ops.dots`"""
    matmul = consumer(lookup.result(0), "pd_op.matmul")
    last, match = None if matmul is None else consumer(matmul.result(0), "pd_op.reshape"), Match()
    if matmul is None or last is None or not match.take_op(_PRODUCT, last) or not match.is_closed(last.result(0)):
        return
    table, ids, left = (match.values[name] for name in ("table", "ids", "left"))
    if len(ids.shape) != 2 or dtype_of(ids) != "int64" or lookup.attrs()["padding_idx"] != -1:
        return
    (tokens, active), features, (turns_left, turns_rows) = ids.shape, table.shape[1], transposes(matmul)
    depth, width = (features, active) if turns_rows else (active, features)
    shapes = [list(each.shape) for each in (left, matmul.operand_source(0), last.result(0))]
    group = [*match.ops.values()]
    if shapes == [[tokens, depth], [tokens, 1, depth], [tokens, width]] and not turns_left and rewriter.can_merge(group):
        (result,) = rewriter.insert(last, "dot_rows" if turns_rows else "mix_rows", table, ids, left)
        rewriter.retire(group, (last.result(0), result))
