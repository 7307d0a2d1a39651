"""Checkpoints that appear whole or not at all."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpt_static.backend.peers import Peers
from gpt_static.checkpoint import native
from gpt_static.checkpoint.manifest import Progress
from gpt_static.checkpoint.run_folder import checkpoint_folder
from gpt_static.checkpoint.tensors import Piece
from gpt_static.files import sync, write_json
from gpt_static.train.job import Job

_STAGING = ".checkpoint.partial"


@dataclass(frozen=True)
class Saver:
    job: Job
    peers: Peers

    def save(self, pieces: Iterable[Piece], progress: Progress) -> Path:
        """All workers write into a hidden folder, which the first one then renames."""
        job, peers = self.job, self.peers
        output_dir = job.config.files.output_dir
        staging, folder = output_dir / _STAGING, checkpoint_folder(output_dir, progress.step)
        if peers.is_first:
            shutil.rmtree(staging, ignore_errors=True)  # What a killed save left behind.
        peers.barrier()
        native.write_pieces(staging, peers.rank, pieces)
        peers.barrier()
        if peers.is_first:
            write_json(staging / "config.json", job.model.config.to_json())
            if job.tokenizer:
                job.tokenizer.save(staging)
            native.write_manifest(staging, peers.size, progress, job.stream)
            sync(staging)
            staging.rename(folder)
            sync(output_dir)
        peers.barrier()
        return folder
