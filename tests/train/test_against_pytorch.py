import json

import numpy as np
import pytest

from gpt_static.data.corpus import open_corpus
from tests.support.peers import run_peer


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_ten_updates_from_hugging_face_weights(workspace, family):
    samples = open_corpus(str(workspace.data)).split((8, 1, 1), seq_len=16, seed=1234).train
    np.save(workspace.folder / "batches.npy", samples.windows(np.arange(120)).reshape(10, 12, 17))
    weights = workspace.folder / "hf"
    printed = run_peer("transformers", "train_with_torch.py", weights, workspace.folder / "batches.npy", family)
    losses, norms = zip(*json.loads(printed), strict=True)
    run = workspace.train(model_name_or_path=weights, max_steps=10, max_lr=3e-3, lr_decay_style="none")
    print(f"Losses differ by {np.abs(np.subtract(run.column('loss'), losses)).max():.1e}.")
    assert run.column("loss") == pytest.approx(losses, abs=2e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=2e-4)
