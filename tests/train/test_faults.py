"""Each fault is caused for real."""

import contextlib
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from gpt_static import InputError
from gpt_static.backend.launcher import worker_environments
from tests.support.runs import Result, as_arguments, run_command

ENDLESS = {"max_steps": 10**6, "save_steps": 10**6, "eval_freq": 10**6}


def damage(checkpoint):
    (piece,) = checkpoint.glob("static_vars/*.safetensors")
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")


def start(workspace, environment=None, **changes):
    command = [sys.executable, "-m", "gpt_static", "train", *as_arguments(workspace.flags(**changes))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


@contextlib.contextmanager
def running(workspace, steps=2, **changes):
    """A run that has taken `steps` more steps."""
    with start(workspace, **changes) as process:
        try:
            lines = (line for line in process.stdout if line.startswith("global step"))
            assert all(next(lines, None) for _ in range(steps)), process.stderr.read()
            yield process
        finally:
            process.kill()


def workers_of(process):
    return sorted(psutil.Process(process.pid).children(), key=lambda each: each.environ()["PADDLE_TRAINER_ID"])


@pytest.mark.parametrize(
    "harm",
    [damage, lambda c: (c / "static_vars" / "manifest.json").unlink(), lambda c: (c / "config.json").write_text("{")],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(workspace, capsys, harm):
    run = workspace.train(save_steps=2)
    losses = run.column("loss")
    harm(run.folder / "model_4")
    workspace.train(save_steps=2, save_total_limit=1)
    assert "warning: Passing over model_4" in capsys.readouterr().err
    assert run.column("loss") == losses
    assert sorted(path.name for path in run.folder.glob("model_*")) == ["model_4", "model_4_passed_over"]


def test_with_every_checkpoint_damaged_the_run_does_not_start_again(workspace):
    run = workspace.train(save_steps=2)
    for checkpoint in run.folder.glob("model_*"):
        damage(checkpoint)
    with pytest.raises(InputError, match=r"No checkpoint in .* can be resumed.*checksum"):
        workspace.train()
    assert run.column("step") == [1, 2, 3, 4]


def test_a_background_save_holds_the_state_of_its_own_step(workspace):
    every = workspace.train("every", max_steps=6, save_steps=1, save_total_limit=4)
    assert sorted(path.name for path in every.folder.glob("model_*")) == [f"model_{step}" for step in (3, 4, 5, 6)]
    np.testing.assert_equal(every.tensors(3), workspace.train(max_steps=3).tensors(3))


def test_save_only_model(workspace):
    assert not any("moment" in name for name in workspace.train(save_only_model=True).tensors(4))
    with pytest.raises(InputError, match="holds weights, but not the state of a run"):
        workspace.train(max_steps=5)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "message"), [(250_000, "Cannot save"), (1000, "Cannot write to")])
def test_a_failed_write_stops_the_run_and_harms_nothing(workspace, limit, message):
    run = workspace.train(max_steps=2)
    done = run_command(
        "train",
        *as_arguments(workspace.flags()),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in run.folder.glob("model_*")] == ["model_2"]
    assert workspace.train().column("loss") == workspace.train("straight").column("loss")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "target", "number"), [(1, None, signal.SIGINT), (2, None, signal.SIGTERM), (2, 1, signal.SIGTERM)]
)
def test_a_signal_to_any_process_saves_and_exits(workspace, stages, target, number):
    with running(workspace, pp_degree=stages, **ENDLESS) as process:
        with pytest.raises(InputError, match="Another run is using"):
            workspace.train(**ENDLESS)
        victim = process if target is None else workers_of(process)[target]
        for _ in range(3):
            victim.send_signal(number)
        _, errors = process.communicate(timeout=60)
    run = Result(workspace.folder / "run")
    last = run.column("step")[-1]
    assert (process.returncode, errors.count(f"Stopped by {number.name} after step {last}.")) == (128 + number, 1)
    assert [path.name for path in run.folder.glob("model_*")] == [f"model_{last}"]
    assert workspace.train(max_steps=last + 1).column("step") == list(range(1, last + 2))


@pytest.mark.slow
def test_kills_at_random_moments_end_on_the_uninterrupted_curve(workspace):
    chance, flags = random.Random(0), {"save_steps": 1, "save_total_limit": 2}
    for _ in range(4):
        with running(workspace, chance.randint(2, 4), max_steps=10**6, **flags):
            time.sleep(chance.uniform(0, 0.03))
    last = len((workspace.folder / "run" / "metrics.jsonl").read_text().splitlines()) + 2
    resumed, straight = workspace.train(max_steps=last, **flags), workspace.train("straight", max_steps=last)
    assert resumed.column("loss") == straight.column("loss")
    np.testing.assert_equal(resumed.tensors(last), straight.tensors(last))


@pytest.mark.slow
def test_a_killed_worker_is_restarted_from_the_last_checkpoint(workspace):
    with running(workspace, 4, dp_degree=2, max_steps=60, save_steps=1, save_total_limit=1, max_restarts=1) as process:
        workers_of(process)[1].kill()
        output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert "Worker 1 was ended by SIGKILL. Restart 1 of 1." in errors and "Resuming from" in output
    assert Result(workspace.folder / "run").column("step") == list(range(1, 61))


@pytest.mark.slow
def test_a_stuck_worker_ends_the_run_with_the_ring_and_operation(workspace):
    with running(workspace, mp_degree=2, comm_timeout=10, **ENDLESS) as process:
        workers = workers_of(process)
        workers[1].suspend()
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert " ring (ranks [0, 1]) failed: no answer within --comm_timeout" in errors
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [({"mp_degree": 2}, "differ in --mp_degree"), ({"name": "elsewhere"}, "Rank 1 does not see rank 0's --output_dir")],
)
def test_workers_that_were_told_different_things_find_out(workspace, other, message):
    processes = [
        start(workspace, *each[:1], **each[1]) for each in zip(worker_environments(2), ({}, other), strict=True)
    ]
    for process in processes:
        _, errors = process.communicate(timeout=120)
        assert (process.returncode, message in errors) == (2, True), errors
