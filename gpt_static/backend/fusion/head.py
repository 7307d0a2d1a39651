"""The vocabulary head, its loss and both their gradients, a run of rows at a time."""

from gpt_static.backend.fusion.linear import matrix_product, transposes
from gpt_static.backend.fusion.rewriter import Rewriter, consumer, producer
from gpt_static.backend.graph import Operation, dtype_of

# Each run of rows streams the table through three times, which fewer rows than this would not pay for.
MOST_ROWS = 256


def vocabulary_head(rewriter: Rewriter, entropy: Operation) -> None:
    """cross_entropy(matmul(x, table^T)), its gradient g, matmul(g, table) and add_matmul_(total, g^T, x)

    Under AMP, the logits are cast to fp32 and g is cast back.
    """
    (logits, labels), (softmax, loss), attributes = entropy.operands_source(), entropy.results(), entropy.attrs()
    widen, grad = producer(logits, "pd_op.cast"), consumer(softmax, "pd_op.cross_entropy_with_softmax_grad")
    scores = matrix_product(logits if widen is None else widen.operand_source(0))
    if scores is None or grad is None or transposes(scores) != (False, True) or dtype_of(logits) != "float32":
        return
    narrow = consumer(grad.result(0), "pd_op.cast")
    dlogits = (grad if narrow is None else narrow).result(0)
    readers = {op.name(): op for op in dlogits.all_used_ops()}
    if len(dlogits.all_used_ops()) != 2 or readers.keys() != {"pd_op.matmul", "custom_op.add_matmul_"}:
        return
    to_input, to_table = readers["pd_op.matmul"], readers["custom_op.add_matmul_"]
    (x, table), (total, _, factor) = scores.operands_source(), to_table.operands_source()
    same_operands = to_input.operand_source(1).is_same(table) and factor.is_same(x)
    same_forms = transposes(to_input) == (False, False) and to_table.attrs()["transpose_a"]
    hard_labels = not attributes["soft_label"] and attributes["use_softmax"] and attributes["axis"] in (-1, 1)
    group = [op for op in (scores, widen, entropy, grad, narrow, to_input, to_table) if op is not None]
    if not (same_operands and same_forms and hard_labels and rewriter.can_merge(group)):
        return
    outputs = (loss, to_input.result(0), to_table.result(0))
    if all(rewriter.precedes(outputs[2], reader) for value in outputs for reader in value.all_used_ops()):
        inputs = (x, table, labels, grad.operand_source(2), total)
        results = rewriter.insert(to_table, "vocabulary_head", *inputs, attributes["ignore_index"], MOST_ROWS)
        rewriter.retire(group, *zip(outputs, results, strict=True))
