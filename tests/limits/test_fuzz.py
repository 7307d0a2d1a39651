import json
import shutil

import pytest

from gpt_static import InputError
from gpt_static.checkpoint.manifest import Manifest
from gpt_static.config.train import parse_split
from gpt_static.data.mixture import open_mixture
from tests.support.runs import DATA
from tools import fuzz


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_any_input_gives_a_result_or_a_refusal(name):
    outcomes = fuzz.fuzz(fuzz.TARGETS[name], range(200))
    assert outcomes.keys() == {"accepted", "refused"}


def test_a_parser_that_crashes_or_hangs_is_found(monkeypatch, capsys):
    monkeypatch.setattr(fuzz, "parse_split", lambda text: parse_split(str(float(text.split(",")[0]))))
    assert fuzz.fuzz(fuzz.split, range(20))["failed"] > 0
    assert "Repeat with: --targets split --seed" in capsys.readouterr().out

    def endless(random, folder):
        while random.random() < 1:
            pass

    assert fuzz.fuzz(endless, range(1), seconds=0.05) == {"failed": 1}


def test_a_manifest_with_a_lone_surrogate(tmp_path):
    path = shutil.copy(DATA / "run_v2" / "run" / "model_2" / "static_vars" / "manifest.json", tmp_path / "m.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"progress": {"\ud800": 1}}))
    with pytest.raises(InputError, match="is damaged"):
        Manifest.read(path)


@pytest.mark.parametrize("text", ["~\0", "1 ~\0", "1 ~\ud800"], ids=range(3))
def test_a_blend_with_an_impossible_home(text):
    with pytest.raises(InputError, match="does not exist"):
        open_mixture(text)
