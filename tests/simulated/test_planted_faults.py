"""The simulated accelerator fails on faults that a CPU cannot show."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated.runs import SETTINGS, workspace_of
from tests.support.runs import as_arguments

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("faulty_worker.py")


def run_with(fault, accelerator, folder, **flags):
    command = [sys.executable, WORKER, *as_arguments(workspace_of("gpt", folder).flags(device="gpu", **flags))]
    environment = os.environ | accelerator | {"PLANTED_FAULT": fault}
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=200)


def test_a_host_read_of_device_memory_faults(accelerator, tmp_path):
    done = run_with("host_read", accelerator, tmp_path)
    assert done.returncode == -signal.SIGSEGV and "Device: gpu" in done.stdout


def test_an_argument_in_the_wrong_place_is_refused(accelerator, tmp_path):
    done = run_with("seed_on_device", accelerator, tmp_path, use_amp=True, attention_probs_dropout_prob=0.1)
    assert done.returncode != 0 and "input 3 of flash_attn is in the wrong place" in done.stderr


@pytest.mark.parametrize(
    ("fault", "order", "stages"),
    [("lane_does_not_wait", "early", 1), ("nothing_waits_for_lane", "late", 1), ("inputs_freed_early", "late", 2)],
)
def test_a_race_between_streams_changes_the_result(accelerator, tmp_path, fault, order, stages):
    workspace, flags = workspace_of("gpt", tmp_path), SETTINGS | {"max_steps": 3}
    environment = accelerator | {"PLANTED_FAULT": fault, "SIMULATED_ORDER": order}
    layout = {"device": "gpu", "overlap_comm": True, "pp_degree": stages}
    run = workspace.fleetrun("faulty", 2, environment, script=WORKER, **layout | flags)
    found, expected = run.column("grad_norm"), workspace.train(**flags).column("grad_norm")
    assert len(found) == len(expected) and found != pytest.approx(expected, rel=1e-2)
