"""Calls a run's callbacks, and keeps their state and their requests."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from enum import IntFlag
from pathlib import Path
from typing import Any

from gpt_static.checkpoint.manifest import Extensions
from gpt_static.errors import InputError
from gpt_static.train.callback import Callback, Run
from gpt_static.train.records import EvaluationRecord, TrainRecord


class Request(IntFlag):
    SAVE = 1
    STOP = 2


class Hooks:
    def __init__(self, rank: int, kinds: Mapping[str, type[Callback]]) -> None:
        self._run = Run(rank)
        self._own = {name: kind() for name, kind in kinds.items()}
        self._reports: list[Callback] = []
        self._carried: dict[str, Any] = {}

    def add_reports(self, reports: Sequence[Callback]) -> None:
        """They are called last, and so see what the others log."""
        self._reports += reports

    def stepped(self, record: TrainRecord) -> None:
        self._run._record = record
        for callback in self._all:
            callback.on_step(self._run, record)

    def evaluated(self, record: EvaluationRecord) -> None:
        self._run._record = record
        for callback in self._all:
            callback.on_evaluation(self._run, record)

    def saved(self, folder: Path) -> None:
        self._run._record = None
        for callback in self._all:
            callback.on_save(self._run, folder)

    def take_requests(self) -> Request:
        """What this worker's hooks have asked for since the last call."""
        run = self._run
        asked = Request(Request.SAVE * run._save | Request.STOP * run._stop)
        run._save = run._stop = False
        return asked

    def states(self) -> dict[str, Any]:
        """A copy, which later steps do not change."""
        states = dict(self._carried)
        for name, callback in self._own.items():
            state = callback.state_dict()
            try:
                states |= {} if state is None else {name: json.loads(json.dumps(state))}
            except (TypeError, ValueError) as error:
                raise InputError(f"The state_dict of the callback {name} must hold JSON values: {error}.") from None
        return states

    def restore(self, stored: Extensions) -> Iterator[str]:
        """Yields a warning for each state whose callback is not loaded. Later checkpoints still get that state."""
        for name, state in stored.callbacks.items():
            if name in self._own:
                self._own[name].load_state_dict(state)
            else:
                self._carried[name] = state
                plugin = shlex.quote(stored.plugins.get(f"callback {name}", "FILE.py"))
                yield f"The callback {name} is not loaded, and its state is kept. To run it, pass --plugins {plugin}"

    @property
    def _all(self) -> list[Callback]:
        return [*self._own.values(), *self._reports]
