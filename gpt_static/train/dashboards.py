"""The dashboards that mirror a run's metrics."""

import re
import struct
import time
from pathlib import Path
from typing import Protocol

from visualdl.component.base_component import scalar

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
        # Not through LogWriter, whose thread dies on a full disk and leaves its caller waiting for ever.
        self._file = (folder / f"vdlrecords.{stamp}.log").open("ab")

    def add(self, tag: str, step: int, value: float) -> None:
        record = scalar(tag, value, step, round(1000 * time.time())).SerializeToString()
        self._file.write(struct.pack("<Q", len(record)) + record)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()
