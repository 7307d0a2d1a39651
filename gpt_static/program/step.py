"""The training and evaluation steps of one worker, each as one graph of jobs and the order in which they run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpt_static.backend import collectives, ops
from gpt_static.backend.backward import Tape, differentiate
from gpt_static.backend.graph import Graph, Value
from gpt_static.config.train import OptimizerOptions
from gpt_static.model.criterion import masked_sum, token_losses
from gpt_static.model.table import Segment
from gpt_static.parallel import schedule
from gpt_static.parallel.layers import Layers
from gpt_static.parallel.schedule import BACKWARD, FORWARD, UPDATE, Task, job_name, receive_job, send_job
from gpt_static.program import scalars, update
from gpt_static.program.holders import DropoutSite, Holders
from gpt_static.program.weights import Weights
from gpt_static.program.worker import Chunk, Worker


@dataclass(frozen=True)
class Step:
    graph: Graph
    order: list[Task]
    sites: tuple[DropoutSite, ...] = ()


def training_step(worker: Worker, optimizer: OptimizerOptions) -> Step:
    builder = _Builder(worker, training=True)
    builder.forward()
    builder.backward()
    with builder.graph.job(UPDATE):
        update.update(builder.graph, worker, optimizer, builder.weights.direct)
    layout = worker.strategy.layout
    return builder.finish(schedule.training_schedule(layout.pp, layout.micro_batches, layout.chunks))


def evaluation_step(worker: Worker) -> Step:
    builder = _Builder(worker, training=False)
    builder.forward()
    with builder.graph.job(UPDATE):
        update.report_loss(builder.graph, worker)
    layout = worker.strategy.layout
    return builder.finish(schedule.evaluation_schedule(layout.pp, layout.micro_batches, layout.chunks))


class _Builder:
    def __init__(self, worker: Worker, *, training: bool) -> None:
        self.graph = Graph()
        self._worker = worker
        self._training = training
        self.weights = Weights(self.graph, worker)
        self._tapes: dict[int, list[Tape]] = {}
        self._head_gradient: Value = None
        with self.graph.job(FORWARD):
            batch_size = worker.strategy.layout.micro_batch_size
            self._holders = Holders(self.graph, batch_size, worker.seq_len, dropout=training)

    def forward(self) -> None:
        for chunk in self._worker.chunks:
            x = None if chunk.is_first else self._receive(FORWARD, chunk)
            tapes = self._tapes[chunk.index] = []
            with self.graph.job(job_name(FORWARD, chunk.index)):
                for segment in chunk.body:
                    tapes.append(self._run(segment, x))
                    x = tapes[-1].output
                if chunk.is_last:
                    self._score(x)
            if not chunk.is_last:
                self._send(FORWARD, chunk, x)

    def backward(self) -> None:
        for chunk in reversed(self._worker.chunks):
            gradient = self._head_gradient if chunk.is_last else self._receive(BACKWARD, chunk)
            with self.graph.job(job_name(BACKWARD, chunk.index)):
                for segment, tape in zip(reversed(chunk.body), reversed(self._tapes[chunk.index]), strict=True):
                    if self._worker.strategy.recompute:
                        tape = self._run(segment, tape.input)
                        gradient = self._differentiate(tape, gradient, tape.weights)
                    else:
                        gradient = self._differentiate(tape, gradient, self.weights.fetch(segment))
            if not chunk.is_first:
                self._send(BACKWARD, chunk, gradient)

    def finish(self, orders: list[list[Task]]) -> Step:
        self.graph.drop_unused()
        return Step(self.graph, orders[self._worker.rings.stage], tuple(self._holders.sites))

    def _run(self, segment: Segment, x: Value) -> Tape:
        worker, weights = self._worker, self.weights.fetch(segment)
        precision, split = worker.strategy.precision, worker.strategy.sequence_parallel
        layers = Layers(weights, self._holders, worker.rings.model, precision, worker.device, sequence_parallel=split)
        with self.graph.recording() as made:
            y = segment.forward(layers, x)
        return Tape(made, x, weights, y)

    def _score(self, x: Value) -> None:
        """The head and the loss. Their backward pass follows at once, so the logits never outlive this job."""
        worker, graph = self._worker, self.graph
        labels, mask = self._holders.column("labels"), self._holders.column("loss_mask")
        loss_gradient = ops.multiply(mask, graph.variable(scalars.TOKEN_WEIGHT))
        head = self._run(worker.model.head, x)
        with graph.recording() as made:
            losses = token_losses(head.output, labels, worker.model.config.vocab_size, worker.rings.model)
        if self._training:
            tape = replace(head, ops=[*head.ops, *made], output=losses)
            self._head_gradient = self._differentiate(tape, loss_gradient, tape.weights)
        ops.accumulate(graph.variable(scalars.LOSS_SUM), masked_sum(losses, mask))
        ops.accumulate(graph.variable(scalars.TOKEN_COUNT), ops.sum_rows(mask))

    def _differentiate(self, tape: Tape, gradient: Value, weights: Mapping[str, Value]) -> Value:
        result = differentiate(tape, gradient, weights, [self._worker.rings.model], self.weights.deliver)
        self.weights.flush()
        return result

    def _send(self, direction: str, chunk: Chunk, x: Value) -> None:
        rings = self._worker.rings
        with self.graph.job(job_name(send_job(direction), chunk.index)):
            collectives.send(x, rings.next if direction == FORWARD else rings.previous)

    def _receive(self, direction: str, chunk: Chunk) -> Value:
        worker = self._worker
        link = worker.rings.previous if direction == FORWARD else worker.rings.next
        with self.graph.job(job_name(receive_job(direction), chunk.index)):
            return collectives.receive(worker.stream_shape, worker.strategy.precision.storage, link)
