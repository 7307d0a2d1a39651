"""The z-loss from its formula in float64, and what it means for a run to follow it."""

from typing import NamedTuple

import numpy as np
import pytest

from gpt_static.selfcheck import traces
from tests.support.layouts import NO_DROPOUT

WEIGHT = 0.05
"""Large enough for the z-loss to make a good part of the gradient."""
# The first moment is the last step's gradient. A micro-batch has 320 tokens, which AMP scores in two runs.
SETTINGS = NO_DROPOUT | {"z_loss": WEIGHT, "adam_beta1": 0.0, "grad_clip": 0.0, "max_lr": 1e-3, "max_steps": 2}
SETTINGS |= {"micro_batch_size": 20, "global_batch_size": 40}


class Outcome(NamedTuple):
    loss: float
    z_loss: float
    gradients: dict


def formula(reference, tokens, labels, mask, weight):
    reference.grads = {name: np.zeros_like(value) for name, value in reference.weights.items()}
    (x, backs), table = reference._forward(tokens), reference.weights[reference._head]
    logits, share = x @ table.T, mask[..., None].astype(np.float64) / mask.sum()
    log_sums, target = np.log(np.exp(logits).sum(-1, keepdims=True)), np.eye(len(table))[labels]
    softmax = np.exp(logits - log_sums)
    dlogits = share * (softmax - target + 2 * weight * log_sums * softmax)
    reference.grads[reference._head] += np.einsum("bsv,bsh->vh", dlogits, x)
    gradient = dlogits @ table
    for back in reversed(backs):
        gradient = back(gradient)
    return Outcome((share * target * (log_sums - logits)).sum(), weight * (share * log_sums**2).sum(), reference.grads)


def expected_run(workspace):
    """The outcome of each step with SETTINGS, and then of the validation."""
    outcomes = []

    def loss_and_gradients(reference, *batch):
        outcomes.append(formula(reference, *batch, WEIGHT))
        return outcomes[-1].loss, outcomes[-1].gradients

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traces.Reference, "loss_and_gradients", loss_and_gradients)
        traces.train_reference(workspace.flags("reference", **SETTINGS))
    return outcomes


def assert_gradients(tensors, gradients, tolerance):
    for name, gradient in gradients.items():
        assert np.linalg.norm(tensors[f"{name}.moment1"] - gradient) <= tolerance * np.linalg.norm(gradient), name


def assert_follows_the_formula(run, outcomes, amp=False):
    *steps, validation = outcomes
    close = 2e-3 if amp else 1e-5
    assert run.column("loss") == pytest.approx([step.loss for step in steps], rel=close)
    assert run.column("z_loss") == pytest.approx([step.z_loss for step in steps], rel=close)
    assert run.column("loss", "valid") == pytest.approx([validation.loss], rel=close)
    assert run.column("z_loss", "valid") == [None]
    assert_gradients(run.tensors(len(steps)), steps[-1].gradients, 3e-2 if amp else 1e-4)
