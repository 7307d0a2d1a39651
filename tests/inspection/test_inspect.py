import json

import pytest

from gpt_static.cli.main import main
from tests.support.runs import DATA


def inspect(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(["inspect", *map(str, arguments)])
    return stop.value.code, capsys.readouterr()


def test_a_run_and_its_checkpoint(workspace, capsys):
    run = workspace.train(save_steps=2)
    status, output = inspect(capsys, run.folder, "--json")
    facts = json.loads(output.out)
    assert (status, facts["step"], facts["checkpoints"], facts["problems"]) == (0, 4, [2, 4], [])
    assert facts["best_valid"]["loss"] == min(run.column("loss", "valid"))
    status, output = inspect(capsys, run.folder / "model_4")
    assert status == 0
    for line in ("parameters: 26,746", "  consumed_samples: 48", "optimizer_state: True", "problems: none"):
        assert line in output.out.splitlines()


def test_damage_is_found(workspace, capsys):
    run = workspace.train()
    (piece,) = run.folder.glob("model_4/static_vars/*.safetensors")
    piece.write_bytes(piece.read_bytes()[:-2] + b"??")
    for path in (run.folder, run.folder / "model_4"):
        status, output = inspect(capsys, path, "--json")
        assert status == 2
        assert "checksum" in json.loads(output.out)["problems"][0]


def test_foreign_checkpoints(capsys):
    for name, has_adam in (("nlp281_fused", False), ("static_save", True)):
        facts = json.loads(inspect(capsys, DATA / "paddlenlp" / name, "--json")[1].out)
        assert (facts["config"]["vocab_size"], facts["optimizer_state"], facts["problems"]) == (96, has_adam, [])


def test_a_missing_path(capsys):
    assert inspect(capsys, "nowhere")[0] == 2
