"""One replica's share of each global batch."""

from dataclasses import dataclass
from functools import partial

from gpt_static.backend.peers import Peers
from gpt_static.data.batches import Windows, read_narrow
from gpt_static.data.blend import Blend
from gpt_static.data.samples import Samples
from gpt_static.train.inputs import RunInputs
from gpt_static.train.workers.patience import patiently


@dataclass(frozen=True)
class Feeder:
    inputs: RunInputs
    replica: int
    peers: Peers

    def batch(self, samples: Samples | Blend, first: int, limit: int | None = None) -> Windows:
        """Of the global batch from sample `first`. Samples from `limit` on are masked."""
        layout, vocab_size = self.inputs.layout, self.inputs.model.config.vocab_size
        share = layout.global_batch_size // layout.replicas
        start = first + self.replica * share
        read = partial(read_narrow, samples.windows, range(start, start + share), self.inputs.seq_len, vocab_size)
        # The first batch of an epoch builds its index.
        ids = patiently(self.peers, "reading samples", read)
        return Windows(ids, self.inputs.end_ids, vocab_size, share if limit is None else limit - start)
