"""A start waits for the chips, and is tried again while they are busy."""

import subprocess
import sys

import psutil
import pytest
from clock import Clock

from xla_magics import XlaMagicsError
from xla_magics.base.hardware import Layout
from xla_magics.cluster.kernel.core_processes import Process
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.kernel.starting import start_cores
from xla_magics.cluster.messages import StartFailed

BUSY = "RuntimeError: TPU initialization failed: open(/dev/vfio/0): Device or resource busy"


class Chips:
    """In place of a `Group`: a start fails with `reason` until the time `free_at`."""

    def __init__(self, free_at=0, reason=BUSY):
        self.clock, self.free_at, self.reason = Clock(), free_at, reason
        self.dying, self.processes, self.forks, self.said = [], [], [], []
        self.meanwhile = lambda: None

    def start(self, presses=None):
        start_cores(self, Layout(1, 1), (), presses or StopPresses(), self.said.append, self.clock)

    def fork(self, layout, modules):
        self.forks.append(self.clock.now)
        self.processes = [Process(None, {}, 1, [0] if self.clock.now >= self.free_at else [])]

    def receive(self, timeout):
        self.clock.now += timeout
        self.meanwhile()
        return [StartFailed(self.reason)] * len(self.processes) if self.reason else []

    def kill_cores(self):
        self.processes = []


def test_a_busy_start_is_tried_again_with_progress():
    chips = Chips(free_at=25)
    chips.start()
    assert 25 <= chips.forks[-1] < 28 and len(chips.said) == 3
    assert "The TPU is busy" in chips.said[0] and "Waited 21 s of up to 60 s" in chips.said[2]


def test_after_a_minute_the_cause_is_given():
    chips = Chips(free_at=999)
    with pytest.raises(XlaMagicsError, match="Another process holds the TPU"):
        chips.start()
    assert 60 <= chips.clock.now < 63


def test_any_other_failure_is_not_tried_again():
    chips = Chips(free_at=999, reason="ImportError: no such module")
    with pytest.raises(XlaMagicsError, match="no such module"):
        chips.start()
    assert len(chips.forks) == 1


def test_the_stop_button_ends_the_wait():
    chips, presses = Chips(free_at=999), StopPresses()
    chips.meanwhile = lambda: setattr(presses, "count", chips.clock.now > 5)
    with pytest.raises(XlaMagicsError, match="Stopped"):
        chips.start(presses)
    assert chips.clock.now < 6


def test_a_silent_start_shows_progress_and_fails_after_five_minutes():
    chips = Chips(free_at=999, reason=None)
    with pytest.raises(
        XlaMagicsError, match=r"in 300 s \(0 of 1 ready\).*\n.*not ready.: no output"
    ):
        chips.start()
    assert [int(text.split()[6]) for text in chips.said[:5]] == [8, 16, 32, 62, 92]


def test_nothing_starts_until_the_last_cores_processes_have_gone():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as worker:
        chips = Chips()
        chips.dying.append(psutil.Process(worker.pid))
        chips.meanwhile = lambda: chips.clock.now > 20 and (worker.kill(), worker.wait())
        chips.start()
    assert 20 < chips.forks[0] < 21 and "still letting go" in chips.said[0]
