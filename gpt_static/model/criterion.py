"""The language-modelling loss."""

from gpt_static.backend import collectives, ops
from gpt_static.backend.collectives import Ring
from gpt_static.backend.graph import Value


def token_losses(logits: Value, labels: Value, vocab_size: int, ring: Ring) -> Value:
    """Cross-entropy [tokens, 1], from this rank's columns of the logits. Columns past the vocabulary take no part."""
    columns = logits.shape[1]
    real = min(max(vocab_size - ring.rank * columns, 0), columns)
    if real < columns:
        parts = [ops.constant(value, [size]) for value, size in ((0.0, real), (-1e30, columns - real)) if size]
        logits = ops.add(logits, ops.concat(parts, 0))
    return collectives.cross_entropy(logits, labels, ring)


def masked_sum(losses: Value, mask: Value) -> Value:
    """Not a mean: the update divides by the unmasked tokens of the whole global batch, whatever the layout."""
    return ops.sum_rows(ops.multiply(losses, mask))
