"""Feeds the engine: the next update, and evaluations on fixed samples."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from gpt_static.backend.peers import Peers
from gpt_static.checkpoint.manifest import Progress
from gpt_static.data.batches import Batch, make_batch
from gpt_static.data.blend import Blend
from gpt_static.data.samples import Samples
from gpt_static.errors import RunError
from gpt_static.program.engine import Engine, Report, StepSettings
from gpt_static.train.inputs import RunInputs
from gpt_static.train.learning_rate import learning_rate
from gpt_static.train.loss_scale import LossScaler
from gpt_static.train.records import EvaluationRecord, Pace, TrainRecord
from gpt_static.train.workers.patience import patiently

MAX_SKIPS = 10
"""Skipped updates in a row that end a run. Those that a lower loss scale may cure do not count."""


class Trainer:
    def __init__(self, inputs: RunInputs, engine: Engine, peers: Peers, progress: Progress) -> None:
        self.progress = progress
        self._inputs = inputs
        self._engine = engine
        self._peers = peers
        self._scaler = LossScaler.of(engine.placement.strategy)
        self._skips = 0
        self._token_flops = inputs.model.token_flops(inputs.seq_len)

    def advance(self) -> tuple[TrainRecord, Pace]:
        inputs, before, samples = self._inputs, self.progress, self._inputs.splits.train
        assert samples is not None
        if self._skips >= MAX_SKIPS:
            raise RunError(
                f"The loss or a gradient was not finite for {MAX_SKIPS} steps in a row, up to step {before.step}. "
                "Those updates were skipped. Resume from an earlier checkpoint with a lower --max_lr."
            )
        started = time.perf_counter()
        batch = self._batch(samples, before.consumed_samples)
        read = time.perf_counter()
        rate = learning_rate(
            inputs.config.optimizer, inputs.config.loop.max_steps, before.step + 1, inputs.layout.global_batch_size
        )
        scale = self._scaler.scale(before) if self._scaler else None
        with self._peers.watching(f"step {before.step + 1}"):
            report = self._engine.train(batch, StepSettings(before.step + 1, before.updates + 1, rate, scale or 1.0))
        seconds = time.perf_counter() - started

        size = inputs.layout.global_batch_size
        tokens = size * inputs.seq_len
        curable = self._scaler is not None and self._scaler.can_back_off(before)
        self._skips = self._skips + (not curable) if report.skipped else 0
        self.progress = after = replace(
            self._scaler.after(before, overflowed=report.skipped) if self._scaler else before,
            step=before.step + 1,
            updates=before.updates + (not report.skipped),
            consumed_samples=before.consumed_samples + size,
            consumed_tokens=before.consumed_tokens + tokens,
        )
        peak = max(self._peers.share(self._peers.device.peak_memory() >> 20)) << 20
        speed = tokens / seconds
        counts = after.consumed_samples, after.consumed_tokens, speed, speed * self._token_flops, peak
        record = TrainRecord(after.step, report.loss, rate, report.grad_norm, *counts, scale, report.skipped or None)
        epoch, position = divmod(before.consumed_samples, samples.samples_per_epoch)
        return record, Pace(epoch, position // size, tokens, read - started, seconds)

    def evaluate(self, split: Literal["valid", "test"], batches: int) -> EvaluationRecord | None:
        """Each dataset gets its share of the batches, at least one. The loss is their mean, weighted as in training."""
        blend: Blend | None = getattr(self._inputs.splits, split)
        if blend is None or not batches:
            return None
        scores = {
            name: self._score(part, math.ceil(blend.shares[name] * batches)) for name, part in blend.parts.items()
        }
        losses = {name: score.loss for name, score in scores.items()}
        loss = sum(blend.shares[name] * losses[name] for name in losses)
        tokens = round(sum(score.tokens for score in scores.values()))
        return EvaluationRecord(split, self.progress.step, loss, tokens, losses if len(losses) > 1 else None)

    def _score(self, samples: Samples, batches: int) -> Report:
        """On the first samples: the same ones each time, and none twice."""
        size = self._inputs.layout.global_batch_size
        count = min(batches * size, samples.samples_per_epoch)
        reports = []
        for first in range(0, count, size):
            batch = self._batch(samples, first, count)
            with self._peers.watching("an evaluation step"):
                reports.append(self._engine.evaluate(batch))
        return Report(*map(sum, zip(*reports, strict=True)))

    def _batch(self, samples: Samples | Blend, first: int, limit: int | None = None) -> Batch:
        """This replica's share of the global batch from sample `first`. Samples from `limit` on are masked."""
        layout, model = self._inputs.layout, self._inputs.model.config
        share = layout.global_batch_size // layout.replicas
        start = first + self._engine.placement.rings.replica * share
        indices = np.arange(start, start + share)
        # The first batch of an epoch builds its index.
        windows = patiently(self._peers, "reading samples", partial(samples.windows, indices))
        batch = make_batch(windows, model.eos_token_id, model.vocab_size)
        if limit is not None:
            batch.loss_mask[indices >= limit] = 0
        return batch
