"""The stop button as a count, so that it never lands in the middle of a message."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class StopPresses:
    count: int = 0


@contextlib.contextmanager
def counting_presses() -> Iterator[StopPresses]:
    presses = StopPresses()
    if threading.current_thread() is not threading.main_thread():  # signals never come here
        yield presses
        return

    def count(*_: object) -> None:
        presses.count += 1

    previous = signal.signal(signal.SIGINT, count)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, previous)
