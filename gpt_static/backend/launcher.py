"""Ask Paddle's launcher what this machine's workers should be told: ranks, endpoints and devices."""

import socket
import sys
import tempfile

from paddle.distributed.launch.context import Context
from paddle.distributed.launch.controllers.collective import CollectiveController
from paddle.distributed.launch.controllers.master import Master
from paddle.distributed.launch.job.job import Job
from paddle.distributed.launch.job.pod import Pod


class _Planner(CollectiveController):  # type: ignore[misc]
    """A controller that only lays out its pod. Paddle's constructor would take over this process's signals."""

    def __init__(self, context: Context) -> None:
        self.ctx, self.master, self.pod = context, Master.factory(context), Pod()
        self.job = Job(nnodes=context.args.nnodes, mode=context.args.run_mode, jid=context.args.job_id)
        self._tuner_run_mode = None
        context.set_envs({"POD_NAME": self.pod.name})


def worker_environments(workers: int) -> list[dict[str, str]]:
    """The environments of `fleetrun --nproc_per_node WORKERS`, on loopback.

    The caller starts the processes. The launcher would write the whole environment, secrets included, to its log
    folder, print it on any failure, and keep the terminal from the first worker.
    """
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1", "--nproc_per_node", str(workers)]
        flags += ["--log_dir", folder, "--log_level", "error", "--enable_gpu_log", "false"]
        controller = _Planner(_context(flags))
        controller.build_pod()
    return [container.env for container in controller.pod.containers]


def _context(flags: list[str]) -> Context:
    """The launcher reads its flags from the command line alone."""
    own, sys.argv = sys.argv, ["fleetrun", *flags, "worker.py"]
    try:
        return Context()
    finally:
        sys.argv = own


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
