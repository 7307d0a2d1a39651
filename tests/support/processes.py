"""Runs that a test watches and disturbs while they go on."""

import contextlib
import subprocess
import sys

import psutil

from tests.support.runs import as_arguments

ENDLESS = {"max_steps": 10**6, "save_steps": 10**6, "eval_freq": 10**6}


def start(workspace, environment=None, entry=("-m", "gpt_static", "train"), **changes):
    command = [sys.executable, *entry, *as_arguments(workspace.flags(**changes))]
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
