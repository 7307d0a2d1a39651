from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt_static.config.train import OptimizerOptions
from gpt_static.train.learning_rate import learning_rate


@pytest.mark.parametrize(
    ("step", "rate"), [(1, 0.1), (10, 1.0), (40, 0.8), (55, 0.6), (70, 0.4), (100, 0.2), (5000, 0.2)]
)
def test_known_points(step, rate):
    assert learning_rate(OptimizerOptions(max_lr=1.0, min_lr=0.2, warmup_rate=0.1), 100, step) == pytest.approx(rate)
    by_steps = OptimizerOptions(max_lr=1.0, min_lr=0.2, warmup_steps=10, decay_steps=100)
    assert learning_rate(by_steps, 7, step) == pytest.approx(rate)


def test_none_is_constant():
    assert learning_rate(OptimizerOptions(max_lr=0.5, lr_decay_style="none"), 1000, 1) == 0.5


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_rises_then_falls_within_bounds(steps, warmup_rate, floor):
    options = OptimizerOptions(max_lr=1.0, min_lr=floor, warmup_rate=warmup_rate)
    rates = [learning_rate(options, steps, step) for step in range(1, steps + 3)]
    peak = int(warmup_rate * steps)
    assert all(a < b for a, b in pairwise(rates[:peak]))
    assert all(a >= b >= floor for a, b in pairwise(rates[peak:]))
    assert max(rates) <= 1.0
    assert rates[-1] == floor
