"""The dashboards that mirror a run's metrics."""

import contextlib
import io
import re
import time
from pathlib import Path
from typing import Protocol

from visualdl import LogWriter

LOG_FOLDER = "train_log"


class Dashboard(Protocol):
    is_empty: bool
    """Whether it must first be given the steps before the one that the run resumes from."""

    def add(self, tag: str, step: int, value: float) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class VisualDL:
    """VisualDL shows the last file of a folder. A resumed run appends to it, unless it holds steps that will be run
    again. Then the run starts a new file, and leaves the old one as it is."""

    def __init__(self, output_dir: Path, *, rewound: bool) -> None:
        folder = output_dir / LOG_FOLDER
        folder.mkdir(exist_ok=True)
        names = (re.fullmatch(r"vdlrecords\.(\d{10})\.log", path.name) for path in folder.iterdir())
        last = max((int(name[1]) for name in names if name), default=0)
        self.is_empty = rewound or not last
        stamp = max(int(time.time()), last + 1) if self.is_empty else last
        with contextlib.redirect_stdout(io.StringIO()):  # It announces that it appends.
            self._writer = LogWriter(str(folder), file_name=f"vdlrecords.{stamp}.log", max_queue=1000, flush_secs=5)

    def add(self, tag: str, step: int, value: float) -> None:
        self._writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
