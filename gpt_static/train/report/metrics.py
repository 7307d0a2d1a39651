"""metrics.jsonl, the record of a run, and the dashboards that mirror it."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt_static.files import atomic_file
from gpt_static.train.callback import Callback, Run
from gpt_static.train.records import EvaluationRecord, TrainRecord
from gpt_static.train.report.dashboards import DASHBOARDS, Dashboard, Start

METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"


class Metrics(Callback):
    def __init__(self, output_dir: Path, step: int, report_to: Sequence[str], flags: Mapping[str, object]) -> None:
        """Go on after `step`."""
        path = output_dir / METRICS
        rewound = path.exists() and _rewind(path, step)
        self._file = path.open("a", encoding="utf-8")
        start = Start(output_dir, step, rewound, flags)
        self._dashboards = [open_one(start) for name, open_one in DASHBOARDS.items() if name in report_to]
        self._evaluated: set[tuple[str, int]] = set()
        empty = [dashboard for dashboard in self._dashboards if dashboard.is_empty]
        for _, record in read_metrics(path):
            if record:
                self._mirror(record, empty)

    def on_step(self, run: Run, record: TrainRecord) -> None:
        self._add(record)

    def on_evaluation(self, run: Run, record: EvaluationRecord) -> None:
        self._add(record)

    def _add(self, entry: TrainRecord | EvaluationRecord) -> None:
        if (entry.split, entry.step) in self._evaluated:
            return
        fields = {
            key: value for key, value in vars(entry).items() if key not in ("pace", "extras") and value is not None
        }
        record = _finite({"split": entry.split} | fields | entry.extras)
        self._file.write(json.dumps(record) + "\n")
        self._file.flush()
        self._mirror(record, self._dashboards)
        for dashboard in self._dashboards:
            dashboard.flush()

    def flush(self) -> None:
        """Call before a checkpoint, so that the records of its steps last as long as it does."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        for dashboard in self._dashboards:
            dashboard.close()
        self._file.close()

    def _mirror(self, record: dict[str, Any], dashboards: Sequence[Dashboard]) -> None:
        if record["split"] == "train":
            values = {key: value for key, value in record.items() if key not in ("split", "step")}
        else:
            self._evaluated.add((record["split"], record["step"]))
            values = {
                f"{record['split']}_{key}": value for key, value in record.items() if key not in ("step", "tokens")
            }
            values |= {f"{record['split']}_loss/{name}": loss for name, loss in record.get("datasets", {}).items()}
        numbers = {tag: float(value) for tag, value in values.items() if isinstance(value, int | float)}
        for dashboard in dashboards:
            dashboard.add(record["step"], numbers)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rewind(path: Path, step: int) -> bool:
    """Move the records after `step`, which a killed run left, to a file beside this one. True if there were any."""
    superseded = []
    with atomic_file(path) as kept:
        for line, record in read_metrics(path):
            if record is not None and record["step"] <= step:
                kept.write(line + b"\n")
            else:
                superseded.append(line + b"\n")
        if superseded:
            with path.with_name(SUPERSEDED).open("ab") as aside:
                aside.writelines(superseded)
    return bool(superseded)


def read_metrics(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Each line with its record, or with None if it is not one, as when a kill cut it short."""
    with path.open("rb") as lines:
        for line in filter(None, (line.strip() for line in lines)):
            try:
                record = json.loads(line)
                whole = type(record["step"]) is int and type(record["split"]) is str
            except (ValueError, KeyError, TypeError, RecursionError):
                whole = False
            yield line, record if whole else None
