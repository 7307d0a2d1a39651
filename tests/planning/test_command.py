import json
import shlex
import subprocess
import sys

import pytest

from gpt_static.cli.main import main, make_parser
from gpt_static.config.layout import choose_layout
from gpt_static.config.train import train_config
from gpt_static.interchange.origin import open_model

LARGE = "--model_name_or_path gpt3-13B-en --device gpu --use_amp --amp_level O2"


def plan(capsys, flags):
    with pytest.raises(SystemExit) as ending:
        main(["plan", *flags.split()])
    return ending.value.code, *capsys.readouterr()


def test_layouts_fit_and_the_command_selects_the_first(capsys):
    status, out, _ = plan(capsys, f"{LARGE} --devices 8 --memory_gb 40 --global_batch_size 64 --json")
    answer = json.loads(out)
    layouts = answer["layouts"]
    assert status == 0
    assert all(16 * answer["parameters"] / 8 < each["memory_bytes"]["total"] < 40e9 for each in layouts)
    assert [each["relative_time"] for each in layouts] == pytest.approx(sorted(e["relative_time"] for e in layouts))
    flags = vars(make_parser().parse_args(shlex.split(answer["command"])[1:]))
    assert flags.pop("command") == "train"
    config = train_config(flags)
    layout = choose_layout(open_model("gpt3-13B-en").config, 1024, config.parallel, config.batch, None)
    assert (layout.workers, layout.global_batch_size, config.hardware.amp_level) == (8, 64, "O2")
    assert (layout.pp, layout.mp) == (layouts[0]["pp_degree"], layouts[0]["mp_degree"])


def test_table_marks_gpu_figures_and_needs_no_paddle():
    script = "import sys; sys.modules['paddle'] = None; from gpt_static.cli.main import main; main()"
    command = [sys.executable, "-c", script, "plan", *f"{LARGE} --devices 8 --memory_gb 80".split()]
    out = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert all(word in out for word in ("GPU figures are estimates", "activations", "bubble", "gpt-static train"))


@pytest.mark.parametrize("terminal", [{}, {"FORCE_COLOR": "1"}, {"FORCE_COLOR": "1", "TERM": "dumb"}])
def test_table_is_whole_and_plain_on_a_narrow_terminal(capsys, monkeypatch, terminal):
    for name, value in (terminal | {"COLUMNS": "20"}).items():
        monkeypatch.setenv(name, value)
    out = plan(capsys, f"{LARGE} --devices 8 --memory_gb 80 --top 3")[1]
    lines = out.split("\n\n")[1].splitlines()
    assert len(lines) == 4 and len(set(map(len, lines))) == 1
    assert lines[0].startswith("dp  sharding  stage") and lines[0].endswith("bubble  traffic  time")
    assert out.isascii() and "\x1b" not in out


def test_nothing_fits_and_the_advice_holds(capsys):
    status, _, error = plan(capsys, f"{LARGE} --devices 2 --memory_gb 40")
    assert status == 2
    assert "No layout fits" in error and "On 8 devices" in error
    needed = float(error.split(" needs ")[1].split()[0])
    assert plan(capsys, f"{LARGE} --devices 2 --memory_gb {needed + 0.01}")[0] == 0
    assert plan(capsys, f"{LARGE} --devices 2 --memory_gb {needed - 0.01}")[0] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 0", "--devices"),
        ("--devices 13 --global_batch_size 8", "No layout of --devices 13"),
        ("--devices 1 --micro_batch_size many", "a whole number or auto"),
        ("--devices 1 --amp_level O2", "--use_amp"),
        ("--devices 1 --max_seq_len 2048", "--max_seq_len"),
    ],
)
def test_bad_input(capsys, flags, message):
    status, _, error = plan(capsys, f"--model_name_or_path gpt2-en --memory_gb 16 {flags}")
    assert status == 2
    assert message in error
