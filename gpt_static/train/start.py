"""From a configuration to a finished run."""

import os
from contextlib import ExitStack

from gpt_static.backend.process import start_paddle
from gpt_static.config.train import TrainConfig
from gpt_static.errors import InputError
from gpt_static.train.job import open_job
from gpt_static.train.launch import launch
from gpt_static.train.resume import find_resume_point


def train(config: TrainConfig) -> None:
    """Run as one of a launcher's workers. Without a launcher, start as many as the degrees ask for."""
    workers = int(os.environ["PADDLE_TRAINERS_NUM"]) if "PADDLE_TRAINERS_NUM" in os.environ else None
    if config.parallel.dry_run:
        _dry_run(config, workers)
        return
    job = open_job(config, workers)
    resumed = find_resume_point(job)
    try:
        config.files.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --output_dir {config.files.output_dir}: {error.strerror}.") from None
    if workers is None and job.layout.workers > 1:
        launch(config, job.layout.workers)
        return
    start_paddle(int(os.environ.get("PADDLE_LOCAL_SIZE", 1)))
    from gpt_static.train.loop import Run  # Imports Paddle, which must come after its settings.

    with ExitStack() as resources:
        Run(job, resumed, resources).train()


def _dry_run(config: TrainConfig, workers: int | None) -> None:
    start_paddle()
    from gpt_static.train.dry_run import dry_run

    if os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
        for line in dry_run(config, workers):
            print(line, flush=True)
