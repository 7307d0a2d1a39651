"""A leading ~ is the home folder in every path, and None is as if not given."""

import json
import shutil
from pathlib import Path

import pytest

import gpt_static
from gpt_static import InputError
from gpt_static.cli.main import main
from gpt_static.config.options import to_arguments
from gpt_static.config.train import train_config
from tests.support.runs import ROOT, Result, write_model

NEEDED = {"model_name_or_path": "m", "input_dir": "d", "output_dir": "o"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0


def test_every_command_expands_every_path(home):
    write_model(home / "model", vocab_size=260, eos_token_id=None, num_hidden_layers=1)
    (home / "text.txt").write_text("one two three four five\n" * 40)
    (home / "words.jsonl").write_text('{"text": "one two"}\n')
    shutil.copy(ROOT / "examples" / "lion_optimizer.py", home / "plugin.py")
    tokenizer = "~/a_tokenizer"
    gpt_static.prepare(input_path="~/text.txt", output_prefix=Path("~/a"), train_tokenizer=260)
    command("prepare", "--input_path", "~/*.txt", "--output_prefix", "~/b", "--model_name", tokenizer)
    flags = {"model_name_or_path": "~/model", "tokenizer_name_or_path": tokenizer, "input_dir": "1 ~/a 2 ~/b"}
    flags |= {"output_dir": "~/run", "plugins": ["~/plugin.py"], "split": "1", "max_steps": 2, "device": "cpu"}
    (home / "run.json").write_text(json.dumps(flags | {"report_to": "none"}))
    command("train", "--config", "~/run.json", "-p", "batch_range=[1,2];profile_path=~/trace.json")
    gpt_static.pretrain(config="~/run.json", output_dir=Path("~/branch"), resume="~/run/model_2", max_steps=3)
    assert Result(home / "branch").column("step") == [3]
    command("inspect", "~/run", "--plot", "~/run.svg")
    command("inspect", "~/run/model_2")
    command("inspect", "1 ~/a 2 ~/b", "--tokenizer", tokenizer, "--max_seq_len", "8", "--split", "1")
    command("plan", "--model_name_or_path", "~/model", "--devices", "1", "--memory_gb", "8", "--device", "cpu")
    command("convert", "~/run", "~/exported", "--to", "hf", "--tokenizer_name_or_path", tokenizer)
    command("generate", "~/exported", "--tokenizer", tokenizer, "--max_new_tokens", "1", "--prompt", "one")
    for source in ("--text=~/words.jsonl", "--last_word=~/words.jsonl", "--input_dir=~/a"):
        command("evaluate", "~/run", source)
    assert gpt_static.load("~/run", tokenizer=tokenizer, plugins="~/plugin.py").logits([[1, 2]]).shape[-1] == 260
    assert {"trace.json", "run.svg", "exported"} <= {path.name for path in home.iterdir()}
    assert list(Path().iterdir()) == []


def test_a_run_in_a_folder_named_with_a_tilde_is_not_started_afresh(home):
    Path("~/run").mkdir(parents=True)
    with pytest.raises(InputError, match=r"Move it there, or write \./~/run"):
        train_config(NEEDED | {"output_dir": "~/run"})
    config = train_config(NEEDED | {"output_dir": "./~/run"})
    assert f"--output_dir={Path.cwd()}/~/run" in to_arguments(config)


def test_only_paths_are_expanded(home):
    assert train_config(NEEDED | {"optimizer": "~"}).optimizer.optimizer == "~"
    with pytest.raises(InputError, match="must be a path"):
        train_config(NEEDED | {"output_dir": "~\0"})


def test_none_is_as_if_not_given(home):
    with pytest.raises(InputError, match="Missing --output_dir"):
        gpt_static.pretrain(**NEEDED | {"output_dir": None})
    with pytest.raises(InputError, match="Missing --output_prefix"):
        gpt_static.prepare(input_path="a.txt", output_prefix=None, model_name="bytes")
    assert train_config(NEEDED | dict.fromkeys(["resume", "seed", "dry_run", "config"])) == train_config(NEEDED)
    (home / "run.json").write_text(json.dumps(NEEDED))
    assert train_config({"config": home / "run.json", "output_dir": None}) == train_config(NEEDED)
    with pytest.raises(InputError, match="a list without None"):
        train_config(NEEDED | {"plugins": [None]})
    with pytest.raises(InputError, match="no option 'sede'"):
        train_config(NEEDED | {"sede": None})
