"""Runs with --document_mask, and the float64 run that takes each document by itself."""

import pytest

from gpt_static.selfcheck import traces
from tests.support.layouts import NO_DROPOUT
from tests.support.runs import LLAMA, MIXTRAL, QWEN3_MOE, ROOT
from tests.support.z_loss import assert_gradients

PLUGINS = [str(ROOT / "examples" / "parallel_family.py")]
FAMILIES = {
    "gpt": {},
    "llama": LLAMA,
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 8},
    # The balance loss is taken over a whole sample, so packing changes it.
    "mixtral": MIXTRAL | {"router_aux_loss_coef": 0.0},
    "qwen3_moe": QWEN3_MOE | {"router_aux_loss_coef": 0.0},
    "parallel": {"model_type": "parallel"},
}
# The first moment is the last step's gradient.
SETTINGS = NO_DROPOUT | {"document_mask": True, "adam_beta1": 0.0, "grad_clip": 0.0, "max_lr": 1e-3, "max_steps": 2}
SETTINGS |= {"global_batch_size": 8, "eval_freq": 2}


def assert_matches_the_reference(run, workspace, amp=False, **changes):
    """In every loss, and in each gradient of the last step."""
    gradients, update = [], traces.ReferenceAdamW.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traces.ReferenceAdamW, "update", lambda *given: gradients.append(given[1]) or update(*given))
        trace, _ = traces.train_reference(workspace.flags("reference", **SETTINGS | changes))
    found = {(each["split"], each["step"]): each["loss"] for each in run.records() if each["split"] != "test"}
    assert found == pytest.approx(trace.losses, rel=2e-3 if amp else 1e-5)
    assert_gradients(run.tensors(len(gradients)), gradients[-1], 3e-2 if amp else 1e-4)
