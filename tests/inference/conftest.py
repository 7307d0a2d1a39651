import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.native import write_manifest, write_pieces
from gpt_static.checkpoint.tensors import Piece
from gpt_static.model.families.gpt import GPT
from gpt_static.selfcheck.reference_gpt import ReferenceGPT
from gpt_static.tokenizer.loading import ByteTokenizer

# Bytes, with a vocabulary that is padded far past the tokenizer's 257.
CONFIG = GPT(400, 36, 2, 3, 100, 20, scale_qk_coeff=2.0)


@dataclass(frozen=True)
class Tiny:
    folder: Path
    reference: ReferenceGPT

    def logits(self, ids):
        return self.reference.logits(np.array([ids]))[0]

    def loss(self, context, token):
        logits = self.logits(context)[-1]
        return np.log(np.exp(logits).sum()) - logits[token]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint with large random weights, so that the next token depends on the whole context."""
    folder, random = tmp_path_factory.mktemp("tiny"), np.random.default_rng(0)
    weights = {
        name: (parameter.mean + 0.3 * random.standard_normal(parameter.shape)).astype(np.float32)
        for name, parameter in CONFIG.build().parameters.items()
    }
    write_pieces(folder, 0, [Piece(name, w.shape, Box.whole(w.shape), w) for name, w in weights.items()])
    write_manifest(folder, 1, None, None)
    (folder / "config.json").write_text(json.dumps(CONFIG.to_json()))
    ByteTokenizer().spec.save(folder)
    return Tiny(folder, ReferenceGPT(CONFIG, weights))
