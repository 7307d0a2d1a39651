"""Each recipe's flags make a valid layout. A stand-in for the launcher prints them."""

import os
import subprocess

import pytest

from gpt_static.cli.main import make_parser
from gpt_static.config.layout import choose_layout
from gpt_static.config.train import train_config
from gpt_static.interchange.origin import open_model
from tests.support.runs import ROOT

WORKERS = {"single_device": 1, "data_parallel_8": 8, "sharding_8": 8, "hybrid_3d_8": 8, "multi_node": 32}


@pytest.mark.parametrize(("name", "workers"), WORKERS.items())
def test_recipe(tmp_path, name, workers):
    for launcher in ("python", "fleetrun"):
        (tmp_path / launcher).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / launcher).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER": "127.0.0.1:1"}
    command = [ROOT / "run_scripts" / f"{name}.sh", "my data", "out", "--max_steps", "7"]
    words = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
    script = next(index for index, word in enumerate(words) if word.endswith("run_pretrain_static.py"))
    assert os.path.isfile(words[script])
    flags = vars(make_parser().parse_args(["train", *words[script + 1 :]]))
    del flags["command"]
    config = train_config(flags)
    assert (config.files.input_dir, config.loop.max_steps) == ("my data", 7)
    model = open_model(config.model.model_name_or_path).config
    assert choose_layout(model, 1024, config.parallel, config.batch, workers).workers == workers
