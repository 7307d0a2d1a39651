"""The bytes that a step holds for a while: what the backward pass will read, and each job's working space."""

from dataclasses import dataclass

from gpt_static.parallel.schedule import most_waiting
from gpt_static.planning.workload import Choice, Stage, Workload

FUSED_HEAD_ROWS = 256


@dataclass(frozen=True)
class Activations:
    workload: Workload
    choice: Choice
    stage: Stage

    @property
    def kept(self) -> int:
        """When the most micro-batches wait for their backward pass."""
        layout = self.choice.layout
        waiting = most_waiting(self.stage.index, layout.pp, layout.micro_batches, layout.chunks)
        layers = waiting * self.stage.layers // layout.chunks
        return layers * (self._stream if self.choice.recompute else self._layer)

    @property
    def backward(self) -> int:
        """The working space of a segment's backward pass."""
        work, stage = self.workload, self.stage
        passing = self._tokens * work.model.footprint.passing // self.choice.layout.mp * work.compute_bytes
        scores = 0 if work.flash else 2 * 4 * self._scores
        block = self._layer * self.choice.recompute + 2 * self._whole_stream + max(passing, scores)
        block += self._weight_copies(stage.block)
        return max(block, self._weight_copies(stage.words) if stage.index == 0 else 0)

    @property
    def head(self) -> int:
        """The working space of the head, the loss and their gradients."""
        if not self.stage.is_last:
            return 0
        work, choice = self.workload, self.choice
        in_runs = work.fused and choice.layout.mp == 1 and choice.sharding_level < 2
        run = self._logits // self._tokens * min(self._tokens, FUSED_HEAD_ROWS) * work.compute_bytes // 4
        logits = run if in_runs else 2 * self._logits
        return 3 * self._whole_stream + logits + self._weight_copies(self.stage.words)

    @property
    def evaluation(self) -> int:
        """It keeps nothing, but has all the logits and their softmax at once."""
        return 2 * self._whole_stream + 2 * self._logits * self.stage.is_last

    @property
    def update(self) -> int:
        """The largest bucket, on its way to or from the other shards."""
        work, largest = self.workload, max(self.stage.block, self.stage.words)
        publishes = self.choice.sharding_level in (1, 2)
        return largest * max(work.storage_bytes * publishes, 0 if work.fused else 4 // self.choice.layout.sharding)

    @property
    def _tokens(self) -> int:
        return self.choice.layout.micro_batch_size * self.workload.seq_len

    @property
    def _stream(self) -> int:
        """This worker's part of the residual stream."""
        return self._whole_stream // self.choice.layout.stream_shares

    @property
    def _whole_stream(self) -> int:
        return self._tokens * self.workload.model.config.hidden_size * self.workload.storage_bytes

    @property
    def _logits(self) -> int:
        return 4 * self._tokens * -(-self.workload.model.config.vocab_size // self.choice.layout.mp)

    @property
    def _scores(self) -> int:
        """Elements, not bytes."""
        heads = self.workload.model.config.num_attention_heads // self.choice.layout.mp
        return self._tokens * heads * self.workload.seq_len

    @property
    def _layer(self) -> int:
        return self._block * self.workload.model.config.block_passes

    @property
    def _block(self) -> int:
        """What the backward pass reads of one pass through a block."""
        work, config = self.workload, self.workload.model.config
        divided = work.model.footprint.kept // self.choice.layout.mp
        normed = 2 * config.hidden_size // self.choice.layout.stream_shares
        masks = normed * (config.hidden_dropout_prob > 0)
        kept = 2 * self._stream + self._tokens * ((normed + divided) * work.compute_bytes + masks)
        if work.flash:
            return kept
        # The fp32 softmax, a dropout mask, and the weights that meet v where they are not the softmax itself.
        dropout = config.attention_probs_dropout_prob > 0
        return kept + self._scores * (4 + dropout + work.compute_bytes * (dropout or work.compute_bytes == 2))

    def _weight_copies(self, size: int) -> int:
        """For a segment with matrices of `size` elements: gathered weights, and gradients not yet summed."""
        work, choice = self.workload, self.choice
        weights = size * work.compute_bytes * (choice.sharding_level == 3)
        if choice.sharding_level >= 2:  # Each gradient, their concatenation, and its shard.
            return weights + 8 * size + 4 * size // choice.layout.sharding
        return weights + (0 if work.fused else 4 * size)
