import re

import pytest

import gpt_static
from gpt_static.parallel import schedule
from gpt_static.program import state

LAYOUT = {"dp_degree": 2, "sharding_degree": 2, "pp_degree": 3, "mp_degree": 2, "micro_batch_size": 1}


def dry_run(workspace, **changes):
    flags = {"model_name_or_path": workspace.model, "dry_run": True, "global_batch_size": 16, "device": "gpu"}
    gpt_static.pretrain(**flags | LAYOUT | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"device": "cpu", "sharding_stage": 2},
        {"sharding_stage": 3, "use_recompute": True},
        {"use_amp": True, "amp_level": "O2"},
        {"use_amp": True, "amp_dtype": "float16", "sharding_stage": 3},
    ],
)
def test_it_passes_without_weights_or_sockets(workspace, capsys, monkeypatch, changes):
    monkeypatch.delattr(state.State, "__init__")
    monkeypatch.delattr("gpt_static.backend.peers._open")
    dry_run(workspace, **changes)
    output = capsys.readouterr().out
    assert "Built 6 distinct program(s) for 24 worker(s)" in output
    assert re.search(r"Dry run passed: [1-9][\d,]+ collectives", output)


def test_it_catches_a_swapped_send(workspace, monkeypatch):
    def swapped(*sizes):
        orders = honest(*sizes)
        place = orders[-1].index(schedule.Task("send_backward", 0))
        orders[-1][place - 1 : place + 1] = orders[-1][place], orders[-1][place - 1]
        return orders

    honest = schedule.training_schedule
    monkeypatch.setattr(schedule, "training_schedule", swapped)
    with pytest.raises(gpt_static.RunError, match=r"do not pair up: .*send of .* on its previous ring"):
        dry_run(workspace)


@pytest.mark.parametrize(
    ("changes", "workers", "message"),
    [
        ({"mp_degree": 4}, None, "does not divide the model's 6 attention heads. Use 3 or 6"),
        ({"pp_degree": 6}, None, "more than the model's 5 layers. Use 5 or fewer"),
        ({"global_batch_size": 18}, None, "4 data-parallel replica.*Use --global_batch_size 16 or 20"),
        ({}, 12, "need 24 workers, but there are 12. Start 24 workers, or use --dp_degree 1"),
        ({"dp_degree": None}, 16, "Start 12 or 24 workers"),
        ({"use_sharding": False}, None, "--use_sharding is false"),
    ],
)
@pytest.mark.parametrize("dry", [True, False])
def test_impossible_layouts_are_refused_with_the_nearest_valid_values(
    workspace, monkeypatch, changes, workers, message, dry
):
    if workers:
        monkeypatch.setenv("PADDLE_TRAINERS_NUM", str(workers))
    with pytest.raises(gpt_static.InputError, match=message):
        workspace.train(**LAYOUT | {"global_batch_size": 16, "dry_run": dry} | changes)
