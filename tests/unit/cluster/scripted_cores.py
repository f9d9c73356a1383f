"""Cores that say what a test tells them to, at the times that it sets."""

from types import SimpleNamespace

from clock import Clock

from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import Layout
from xla_magics.cluster.kernel.core_processes import Process
from xla_magics.cluster.kernel.failures import describe_failure
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.kernel.supervisor import Supervisor
from xla_magics.cluster.messages import CellEnded, Finished, Poll, Raised, Status
from xla_magics.diagnose.model import Report
from xla_magics.training.events import Activity, Progress, StopOrder
from xla_magics.xla.launch_records import Collective, Launched

NO_PID = 2**22 + 1  # above any that Linux gives
ERROR = Raised("KeyError", "'x'", "KeyError: 'x'", (("cell", 3),), 3, Report("none", "none"), None)


class ScriptedCores:
    """In place of a `Group` of two. Time passes only while the supervisor listens."""

    def __init__(self):
        self.clock, self.presses, self.layout = Clock(), StopPresses(), Layout(2, 2)
        self.processes = [Process(None, {}, NO_PID, [rank]) for rank in range(2)]
        self.states = [
            {"phase": "running", "progress": Progress(), "line": 2, "launched": Launched()}
            for _ in range(2)
        ]
        self.orders, self.notes, self.killed_at = [], [], None
        self._script, self._said = [], []

    def at(self, seconds, action, *args, **kwargs):
        self._script.append((seconds, lambda: action(*args, **kwargs)))

    def stand(self, rank, **state):
        self.states[rank].update(state)

    def launch(self, rank, count, line=9, members=(0, 1), on_host="", **state):
        """The core has traced and launched this many collectives."""
        last = Collective("all_reduce", line, members, on_host)
        launched = Launched({last.channel: count}, last, **state)
        self.stand(rank, progress=Progress(count, 0, 0), launched=launched)

    def press(self):
        self.presses.count += 1

    def say(self, event):
        self._said.append(event)

    def leave(self, rank, raised=None, xla_failed=False):
        self.stand(rank, phase="finishing")
        self.say(CellEnded(rank, self.states[rank]["progress"], raised, xla_failed, Activity()))

    def finish(self, rank, raised=None, xla_failed=False, cut=None):
        self.leave(rank, raised, xla_failed)
        launched = self.states[rank]["launched"]
        self.say(Finished(rank, Activity(), raised, xla_failed, None, launched, cut=cut))

    def supervise(self, timeout=None, independent=False, budget=None):
        """The failure's message, or None."""
        run = SimpleNamespace(
            cell=SimpleNamespace(filename="cell"), flags=RunFlags(independent=independent)
        )
        relay = SimpleNamespace(add=self.notes.append, note=self.notes.append, tick=lambda: None)
        supervisor = Supervisor(self, run, relay, self.presses, timeout, bool, budget, self.clock)
        self.outcome = supervisor.supervise()
        failure = describe_failure(self.outcome, timeout)
        return failure and failure.message

    # What the supervisor calls

    @property
    def living(self):
        return [process for process in self.processes if process.exit_code is None]

    def send(self, message, only_if_answering=False):
        if isinstance(message, StopOrder):
            self.orders.append((round(self.clock.now), message))
        elif isinstance(message, Poll):
            for process in self.living:
                process.unanswered = 1
            rest = {"activity": Activity(), "memory": None, "saving": None}
            rest |= {"was_stopped": False, "answers_poll": True}
            self._said += [Status(rank, **rest | state) for rank, state in enumerate(self.states)]

    def receive(self, timeout):
        self.clock.now += timeout
        assert self.clock.now < 5000, "the supervisor waits for ever"
        for due in [step for step in self._script if step[0] <= self.clock.now]:
            self._script.remove(due)
            due[1]()
        said, self._said = self._said, []
        for process in self.processes:
            process.unanswered = 0
        return said

    def dump_stacks(self, process):
        pass

    def kill_cores(self):
        self.killed_at = round(self.clock.now)
