"""Counts presses of the stop button, so that none interrupts us in the middle of a message."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

PRESS_AGAIN = "Press stop again to cut that short."


@dataclass
class StopPresses:
    """How often the user has pressed the stop button."""

    count: int = 0


@contextlib.contextmanager
def counting_presses() -> Iterator[StopPresses]:
    """Counts each SIGINT during the block, in place of raising `KeyboardInterrupt`."""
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
