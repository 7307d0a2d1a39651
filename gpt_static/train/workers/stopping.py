"""Why a run saves or stops after a step, as all workers come to see it."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from gpt_static.train.hooks import Request
from gpt_static.train.workers.signals import StopSignals

_NOTHING = Request(0)


@dataclass(frozen=True)
class Reasons:
    signal: int = 0
    out_of_time: bool = False
    asked: Request = _NOTHING

    @property
    def stops(self) -> bool:
        return bool(self.signal) or self.out_of_time or Request.STOP in self.asked

    @property
    def number(self) -> int:
        return (self.signal << 1 | self.out_of_time) << len(Request) | self.asked.value

    @classmethod
    def of_all(cls, numbers: Iterable[int]) -> Self:
        """What any worker has had or asked for, from each one's `number`."""
        signal, out_of_time, asked = 0, False, _NOTHING
        for number in numbers:
            rest, own = divmod(number, 1 << len(Request))
            signal, out_of_time, asked = max(signal, rest >> 1), out_of_time or bool(rest & 1), asked | Request(own)
        return cls(signal, out_of_time, asked)


class Watch:
    """This worker's signals and clock. `started` is a reading of `time.monotonic`."""

    def __init__(self, signals: StopSignals, started: float, minutes: float | None) -> None:
        self._signals = signals
        self._deadline = math.inf if minutes is None else started + 60 * minutes

    def reasons(self, asked: Request = _NOTHING) -> Reasons:
        return Reasons(self._signals.number, time.monotonic() >= self._deadline, asked)
