"""Who transforms which of Muon's matrices."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_static.optim.sharing import ROUND_ELEMENTS, ROUND_MATRICES, owners, rounds


@settings(derandomize=True)
@given(st.lists(st.lists(st.integers(1, 2 * ROUND_ELEMENTS), min_size=1, max_size=4), max_size=30), st.integers(1, 6))
def test_rounds_keep_the_order_and_end_as_soon_as_they_are_full(sizes, workers):
    def is_full(group):
        own = [size for item in group for size in sizes[item]]
        return sum(own) >= ROUND_ELEMENTS * workers and len(own) >= ROUND_MATRICES * workers

    groups = list(rounds(list(enumerate(sizes)), workers))
    assert [item for group in groups for item in group] == list(range(len(sizes)))
    assert all(map(is_full, groups[:-1])) and all(group and not is_full(group[:-1]) for group in groups)


@settings(derandomize=True)
@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 12))
def test_each_has_an_owner_and_no_single_move_would_help(costs, workers):
    chosen = owners(costs, workers)
    assert len(chosen) == len(costs) and set(chosen) == set(range(min(workers, len(costs))))
    loads = [sum(cost for cost, owner in zip(costs, chosen, strict=True) if owner == each) for each in range(workers)]
    assert all(loads[owner] - cost <= min(loads) for cost, owner in zip(costs, chosen, strict=True))
