"""Ask Paddle's launcher what this machine's workers should be told: ranks, endpoints and devices."""

import signal
import socket
import sys
import tempfile
from contextlib import ExitStack
from unittest import mock

from paddle.distributed.launch.context import Context
from paddle.distributed.launch.controllers.collective import CollectiveController


def worker_environments(workers: int) -> list[dict[str, str]]:
    """The environments of `fleetrun --nproc_per_node WORKERS`, on loopback.

    The caller starts the processes. The launcher would write the whole environment, secrets included, to its log
    folder, print it on any failure, and keep the terminal from the first worker.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = ["--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1", "--nproc_per_node", str(workers)]
        flags += ["--log_dir", folder, "--log_level", "error", "--enable_gpu_log", "false"]
        # It reads its flags from the command line alone, and takes over this process's signals.
        stack.enter_context(mock.patch.object(sys, "argv", ["fleetrun", *flags, "worker.py"]))
        stack.enter_context(mock.patch.object(signal, "signal"))
        controller = CollectiveController(Context())
        controller.build_job()
        controller.build_pod()
    return [container.env for container in controller.pod.containers]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
