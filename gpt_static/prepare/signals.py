"""Letting a signal that would end the process at once clear up first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpt_static.errors import StoppedError

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Leave the block as Ctrl-C would, then die of the signal. One that is ignored or handled stays so."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second must not break off the clearing up.
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            raise StoppedError(received[0], "stopped by a signal")  # A container's first process outlives it.
