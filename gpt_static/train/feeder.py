"""One replica's share of each global batch."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpt_static.backend.peers import Peers
from gpt_static.data.batches import Batch, make_batch
from gpt_static.data.blend import Blend
from gpt_static.data.samples import Samples
from gpt_static.train.inputs import RunInputs
from gpt_static.train.workers.patience import patiently


@dataclass(frozen=True)
class Feeder:
    inputs: RunInputs
    replica: int
    peers: Peers

    def batch(self, samples: Samples | Blend, first: int, limit: int | None = None) -> Batch:
        """Of the global batch from sample `first`. Samples from `limit` on are masked."""
        layout = self.inputs.layout
        share = layout.global_batch_size // layout.replicas
        start = first + self.replica * share
        indices = np.arange(start, start + share)
        # The first batch of an epoch builds its index.
        windows = patiently(self.peers, "reading samples", partial(samples.windows, indices))
        batch = make_batch(windows, self.inputs.end_ids, self.inputs.model.config.vocab_size)
        if limit is not None:
            batch.loss_mask[indices >= limit] = 0
        return batch
