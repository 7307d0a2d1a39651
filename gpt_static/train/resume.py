"""Which checkpoint a run goes on from, and why it may not."""

import dataclasses
from pathlib import Path

from gpt_static.checkpoint.native import NativeCheckpoint, is_native
from gpt_static.checkpoint.run_folder import checkpoint_folder, saved_steps
from gpt_static.checkpoint.tensors import check_shapes
from gpt_static.config.model import read_model_config
from gpt_static.errors import InputError
from gpt_static.train.job import Job

_ELSEWHERE = "use another --output_dir"


def find_resume_point(job: Job) -> NativeCheckpoint | None:
    files = job.config.files
    if files.output_dir.exists() and not files.output_dir.is_dir():
        raise InputError(f"--output_dir {files.output_dir} is a file. Name a folder.")
    steps = saved_steps(files.output_dir)
    if files.resume == "never" or (files.resume == "auto" and not steps):
        if steps:
            raise InputError(
                f"--resume is never, but {files.output_dir} holds checkpoints, which a new run would overwrite. "
                f"Drop the flag to go on from them, or {_ELSEWHERE}."
            )
        return None
    newest = checkpoint_folder(files.output_dir, steps[-1]) if steps else None
    folder = newest if newest and files.resume == "auto" else Path(files.resume)
    checkpoint = _open(folder, job)
    if newest and newest.resolve() != folder.resolve():
        raise InputError(
            f"--resume names {folder}, but {files.output_dir} already goes up to {newest.name}. "
            f"To branch off without mixing two runs, {_ELSEWHERE}."
        )
    return checkpoint


def _open(folder: Path, job: Job) -> NativeCheckpoint:
    if not is_native(folder):
        raise InputError(
            f"Cannot resume from {folder}: it is not a gpt-static checkpoint. "
            f"To start from its weights, pass it as --model_name_or_path and {_ELSEWHERE}."
        )
    checkpoint = NativeCheckpoint(folder)
    progress, stream = checkpoint.manifest.progress, checkpoint.manifest.stream
    if progress is None or stream is None:
        raise InputError(
            f"Cannot resume from {folder}: it holds no training state. "
            f"To start from its weights, pass it as --model_name_or_path and {_ELSEWHERE}."
        )
    then = read_model_config(folder).architecture() | dataclasses.asdict(stream)
    now = job.model.config.architecture() | dataclasses.asdict(job.stream)
    labels = {"fingerprint": "the data's fingerprint (--input_dir)", **{name: f"--{name}" for name in _FLAGS}}
    changes = [f"{labels.get(key, key)} was {then[key]} and is now {now[key]}" for key in now if then[key] != now[key]]
    if changes:
        raise InputError(f"Cannot resume from {folder}: {'; '.join(changes)}. Change it back, or {_ELSEWHERE}.")
    check_shapes(checkpoint.shapes, job.model.shapes, folder)
    if progress.step > job.config.loop.max_steps:
        raise InputError(
            f"{folder} is at step {progress.step}, past --max_steps {job.config.loop.max_steps}. "
            f"Raise that, or {_ELSEWHERE}."
        )
    return checkpoint


_FLAGS = ("split", "max_seq_len", "seed")
