"""Where a run keeps its checkpoints."""

import re
from pathlib import Path


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / f"model_{step}"


def saved_steps(output_dir: Path) -> list[int]:
    """The steps of the checkpoints in a run folder, rising."""
    names = (re.fullmatch(r"model_(0|[1-9][0-9]*)", path.name) for path in output_dir.glob("model_*"))
    return sorted(int(name[1]) for name in names if name)
