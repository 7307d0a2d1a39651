"""The job that ends a step: reduce the gradients, clip them by their global norm, and apply the optimizer."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import NamedTuple

import paddle

from gpt_static.backend import collectives, ops
from gpt_static.backend.graph import Graph, Value, Variable
from gpt_static.optim.shard import Shard
from gpt_static.program import reduction, scalars
from gpt_static.program.buckets import Bucket
from gpt_static.program.placement import Placement


class _Stretch(NamedTuple):
    """A gradient, with the master weights and optimizer state that it updates."""

    gradient: Value
    state: Sequence[Variable]


def update(graph: Graph, placement: Placement, direct: Mapping[str, Value]) -> None:
    """`direct` has the gradients that no bucket sums, by slot."""
    for bucket in placement.buckets:
        if bucket.sums_gradients and not reduction.is_early(placement, bucket):
            reduction.reduce_late(graph, placement, bucket)
    work = [(bucket, _stretches(graph, bucket, direct)) for bucket in placement.buckets]
    squares = [
        ops.scale(ops.sum_of_squares(stretch.gradient), 1 / _copies(placement, bucket))
        for bucket, stretches in work
        for stretch in stretches
    ]
    optimizer, options = placement.optimizer, placement.optimizer.options
    loss, count, square, rest = _totals(graph, placement, reduce(ops.add, squares))

    # Backward weighted each token by TOKEN_WEIGHT; the loss is the mean over the unmasked ones.
    factor = paddle.reciprocal(graph.variable(scalars.TOKEN_WEIGHT) * paddle.maximum(count, ops.constant(1)))
    norm = paddle.sqrt(square) * factor
    if options.grad_clip:
        factor = factor * paddle.minimum(ops.constant(options.grad_clip) / norm, ops.constant(1))
    # Both are sums over all workers, so an overflow on one of them skips the update on all.
    skip = paddle.logical_not(paddle.isfinite(norm + loss))
    rate = graph.variable(scalars.LEARNING_RATE)
    numbers = {name: graph.variable(scalars.for_optimizer(name)) for name in optimizer.scalars(1)}
    for bucket, stretches in work:
        decay, is_hidden = options.weight_decay if bucket.typical.decays else 0.0, bucket.typical.hidden_matrix
        with holding(graph, bucket):
            for gradient, variables in stretches:
                master, *tensors = map(graph.variable, variables)
                state = dict(zip(bucket.state_kinds, tensors, strict=True))
                scaled = ops.multiply(gradient, factor)
                optimizer.update(Shard(master, scaled, state, decay, is_hidden, rate, numbers, skip))
            if bucket.sums_gradients:
                ops.zero(graph.variable(bucket.gradient))
            shards = narrow(graph, bucket)
        publish(graph, bucket, shards)
    ops.store(graph.variable(scalars.report(placement)), ops.concat([loss, count, norm, rest], 0))


def report_loss(graph: Graph, placement: Placement) -> None:
    """End an evaluation step."""
    totals = _totals(graph, placement, ops.constant(0))
    ops.store(graph.variable(scalars.report(placement)), ops.concat(totals, 0))


def holding(graph: Graph, bucket: Bucket) -> AbstractContextManager[None]:
    """For ops on the bucket's master weights and state. Offloaded ones come to the device for this block alone."""
    return graph.part() if bucket.offloaded else nullcontext()


def narrow(graph: Graph, bucket: Bucket) -> list[Value]:
    """The master shard in the type of each of the bucket's published weights."""
    return [ops.cast(graph.variable(bucket.master), weights.dtype) for weights in bucket.published]


def publish(graph: Graph, bucket: Bucket, shards: Sequence[Value]) -> None:
    """Bring the weights that forward reads up to date with every rank's `narrow` shards."""
    with graph.on(bucket.ring.lane if bucket.level < 3 else None):
        for weights, shard in zip(bucket.published, shards, strict=True):
            whole = collectives.all_gather(shard, bucket.ring) if bucket.level < 3 else shard
            ops.store(graph.variable(weights), whole)


def _stretches(graph: Graph, bucket: Bucket, direct: Mapping[str, Value]) -> list[_Stretch]:
    if bucket.sums_gradients:
        return [_Stretch(graph.variable(reduction.reduced(bucket)), (bucket.master, *bucket.state))]
    return [_Stretch(direct[slot.name], bucket.state_of(slot)) for slot in bucket.slots]


def _copies(placement: Placement, bucket: Bucket) -> int:
    """How many workers hold the same reduced shard. The global norm must count it once."""
    rings = placement.rings
    return rings.data.size * (1 if bucket.is_split else rings.model.size) * (rings.tied.size if bucket.tied else 1)


def _totals(graph: Graph, placement: Placement, square: Value) -> list[Value]:
    """The loss, the token count, `square`, and then the extra terms and notes, each summed over all workers.

    This is the step's one all-reduce of scalars. The sums start again.
    """
    sums = [graph.variable(scalars.LOSS_SUM), graph.variable(scalars.TOKEN_COUNT)]
    terms = [graph.variable(scalars.term_sum(name)) for name in placement.losses]
    # The ranks of a model ring all have the same loss, and the same terms unless they divide the tokens.
    is_first = placement.rings.model.rank == 0
    parts = [total if is_first else ops.constant(0) for total in sums] + [square]
    parts += [term if is_first or placement.strategy.sequence_parallel else ops.constant(0) for term in terms]
    totals = collectives.all_reduce(
        ops.concat([*parts, graph.variable(scalars.notes(placement))], 0), placement.rings.world
    )
    for total in sums + terms:
        ops.zero(total)
    return ops.split(totals, [1, 1, 1, totals.shape[0] - 3], 0)
