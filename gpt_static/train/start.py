"""From a configuration to a finished run."""

import os
from contextlib import ExitStack

from gpt_static.backend.process import start_paddle
from gpt_static.config.train import TrainConfig
from gpt_static.errors import InputError
from gpt_static.train.job import open_job
from gpt_static.train.resume import find_resume_point


def train(config: TrainConfig) -> None:
    """Run as one of the launcher's workers, or as the only one."""
    job = open_job(config, int(os.environ.get("PADDLE_TRAINERS_NUM", 1)))
    resumed = find_resume_point(job)
    try:
        config.files.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --output_dir {config.files.output_dir}: {error.strerror}.") from None
    start_paddle(int(os.environ.get("PADDLE_LOCAL_SIZE", 1)))
    from gpt_static.train.loop import Run  # Imports Paddle, which must come after its settings.

    with ExitStack() as resources:
        Run(job, resumed, resources).train()
