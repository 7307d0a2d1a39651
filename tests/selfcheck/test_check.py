"""The self-check fails on runs that are wrong in one respect. The reference stands in for the runs."""

from contextlib import closing

import pytest

from gpt_static.selfcheck import check
from gpt_static.selfcheck.traces import train_reference


def first_outcome(monkeypatch, spoil):
    def train(flags):
        trace, _ = train_reference(flags)
        spoil(trace)
        return trace

    monkeypatch.setattr(check, "train", train)
    with closing(check.check_layouts("cpu", 1)) as outcomes:
        return next(outcomes)


def miss_one_update(trace):
    min(trace.weights.values(), key=lambda values: values.size)[:] += 3e-3


def misjudge_validation(trace):
    trace.losses["valid", 5] *= 1.001


def record_nan(trace):
    trace.norms[2] = None


def skip_validation(trace):
    del trace.losses["valid", 5]


def test_an_unspoiled_run_passes(monkeypatch):
    assert first_outcome(monkeypatch, lambda trace: None).passed


@pytest.mark.parametrize("spoil", [miss_one_update, misjudge_validation, record_nan, skip_validation])
def test_a_spoiled_run_fails(monkeypatch, spoil):
    assert not first_outcome(monkeypatch, spoil).passed


def test_a_run_that_ignores_dropout_fails_the_resume_check(monkeypatch):
    monkeypatch.setattr(check, "CASES", ())
    outcome = first_outcome(monkeypatch, lambda trace: None)
    assert outcome.activity == "resume" and "Dropout left" in outcome.failure
