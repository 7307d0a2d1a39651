"""Start the workers of a one-machine run, and end them together."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from gpt_static.backend.process import start_paddle, untuned_environment
from gpt_static.config.options import to_arguments
from gpt_static.config.train import TrainConfig
from gpt_static.errors import InputError, RunError

_GRACE_SECONDS = 5


def launch(config: TrainConfig, workers: int) -> None:
    with untuned_environment():
        start_paddle()
    from gpt_static.backend.device import gpu_count, open_device
    from gpt_static.backend.launcher import worker_environments

    if open_device(config.hardware.device).kind == "gpu" and gpu_count() < workers:
        raise InputError(
            f"The degrees need {workers} GPUs, but {gpu_count()} are visible. Lower them, or use fleetrun."
        )
    environments = worker_environments(workers)
    command = [sys.executable, "-m", "gpt_static", "train", *to_arguments(config)]
    processes = [subprocess.Popen(command, env=each, stdin=subprocess.DEVNULL) for each in environments]
    try:
        _watch(processes)
    finally:
        _end(processes)


def _watch(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    while True:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                ending = (
                    f"exited with status {status}" if status > 0 else f"was ended by {signal.Signals(-status).name}"
                )
                raise (InputError if status == 2 else RunError)(f"Worker {rank} {ending}.")
        if None not in statuses:
            return
        time.sleep(0.05)


def _end(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
