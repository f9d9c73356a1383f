"""Whatever the cores do, a stop ends the cell in time, and kills only those that cannot answer."""

import math

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scripted_cores import ScriptedCores

from xla_magics.cluster.messages import BudgetCut, Poll
from xla_magics.cluster.worker.gate import Gate
from xla_magics.training.events import StopOrder, Stopped
from xla_magics.xla.launch_records import Collective, Launched

TICK = 0.25
LONG_TICK = 2.5  # when there has been no new order for a while
MOST_SECONDS = 3500  # every kind of wait, each to its limit


class Core:
    """Runs a program through a real gate. It yields whenever time must pass."""

    def __init__(self, cores, rank, iteration, handler, slowness):
        self.cores, self.rank, self.slowness = cores, rank, slowness
        self.gate, self.counts, self.last = Gate(cores.clock), {}, None
        self.doing, self.deaf_at = None, -math.inf
        self.is_done = self.is_between_iterations = self.has_traced = False
        self.sees_turns = False  # as on a real core, only after a sync during the stop
        self.gate.phase = "running"
        self.program = self.run(iteration, handler)

    def run(self, iteration, handler):
        try:
            while True:
                for act in iteration:
                    yield from self.perform(*act)
                yield from self.turn()
        except Stopped:
            self.stopped_at = self.gate.progress[:2]
        try:
            for act in handler:
                yield from self.perform(*act)
        except Stopped:
            pass

    def turn(self):
        if not self.sees_turns:
            return
        self.is_between_iterations = True
        with self.gate.during("parked"):
            while self.gate.must_park:
                yield
        self.gate.between_iterations()
        self.is_between_iterations = False

    def perform(self, kind, seconds=0, only_rank=None):
        if only_rank not in (None, self.rank):
            return
        while self.cores.is_held:
            yield
        if kind in ("step", "update"):
            self.gate.before_collective()
            self.gate.before_update()
            self.gate.after_update()
            self.has_traced = True
        if kind in ("step", "predict", "loader"):
            yield from self.sync()
        if kind == "loader":  # it syncs in the `for` line, which is between two iterations
            yield from self.turn()
        elif kind == "rendezvous":
            yield from self.meet(f"box {self.gate.stops}")
        elif kind not in ("step", "update", "predict"):
            yield from self.spend(kind, seconds)

    def sync(self):
        """Launches the collective that was traced, and waits for the other core to do so."""
        if self.has_traced:
            self.has_traced = False
            with self.gate.during("sync"):
                yield from self.meet("")
        yield from self.spend("sync", self.slowness)
        while self.cores.is_held:
            yield
        self.gate.after_boundary()
        self.sees_turns |= self.gate.is_parking

    def meet(self, on_host):
        self.last = Collective("meeting", 9, (0, 1), on_host)
        count = self.counts[self.last.channel] = self.counts.get(self.last.channel, 0) + 1
        self.doing = "host" if on_host else "device"
        try:
            while any(c.counts.get(self.last.channel, 0) < count for c in self.cores.running):
                yield
        finally:
            self.doing = None

    def spend(self, kind, seconds):
        phase = {"compile": "sync", "sync": "sync", "save": "saving"}.get(kind, "running")
        end, self.doing = self.cores.clock.now + seconds, kind
        try:
            with self.gate.during(phase):
                while self.cores.clock.now < end:
                    yield
        finally:
            self.doing = None

    def tick(self):
        try:
            if self.doing != "native" and self.gate.claim_interrupt():
                self.program.throw(Stopped())
            else:
                next(self.program)
        except StopIteration:
            self.is_done, self.gate.phase = True, "idle"
        is_waiting, is_compiling = self.doing in ("host", "device"), self.doing == "compile"
        self.cores.stand(
            self.rank,
            phase=self.gate.phase,
            progress=self.gate.progress,
            saving="/best.pt" if self.doing == "save" else None,
            was_stopped=self.gate.stops > 0,
            launched=Launched({**self.counts}, self.last, is_waiting, is_compiling=is_compiling),
        )
        if self.doing in ("native", "compile", "device"):
            self.deaf_at = self.cores.clock.now
        if self.is_done:
            self.cores.finish(self.rank, cut=BudgetCut(4, frozenset()))


class ProgrammedCores(ScriptedCores):
    def __init__(self, iteration, handler, slowness):
        super().__init__()
        self.is_held, self.ordered_at = False, 0
        self.running = [Core(self, r, iteration, handler, slowness[r]) for r in range(2)]

    def send(self, message, only_if_answering=False):
        if isinstance(message, StopOrder):
            self.is_held = False
            if not self.orders or message != self.orders[-1][1]:
                self.ordered_at = self.clock.now
            for core in self.running:
                core.gate.give(message)
        self.is_held |= isinstance(message, Poll) and message.hold
        super().send(message)

    def receive(self, timeout):
        if not self._said:  # an answer takes no time
            self.clock.now += TICK if self.clock.now < self.ordered_at + 40 else LONG_TICK
            for core in self.running:
                if not core.is_done:
                    core.tick()
        return super().receive(0)


def end(cores, how, at):
    if how in ("timeout", "budget"):
        return cores.supervise(**{how: at})
    for press in range(how):
        cores.at(at + 7 * press, cores.press)
    return cores.supervise()


RANKS = st.sampled_from([None, 0, 1])
SECONDS = st.sampled_from([0.3, 5, 50, math.inf])
SHARED = st.sampled_from([("step",), ("predict",), ("rendezvous",)])
OWN = st.tuples(st.sampled_from(["sleep", "save", "predict"]), SECONDS, RANKS)
DEAF = st.tuples(st.sampled_from(["native", "compile", "step", "rendezvous"]), SECONDS, RANKS)
SLOWNESS = st.tuples(*[st.sampled_from([0.1, 0.4])] * 2)
ENDINGS = st.sampled_from(["timeout", "budget", 1, 2])
MOMENTS = st.floats(0.1, 9)
seeded = settings(
    max_examples=100, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)


def programs(acts):
    return st.lists(acts, max_size=4).map(lambda acts: [("predict",), *acts])


@seeded
@given(
    programs(SHARED | OWN | DEAF), st.lists(SHARED | OWN, max_size=2), SLOWNESS, ENDINGS, MOMENTS
)
def test_the_cell_ends_and_only_cores_that_cannot_answer_are_killed(
    iteration, handler, slowness, how, at
):
    cores = ProgrammedCores(iteration, handler, slowness)
    message = end(cores, how, at)
    assert cores.clock.now < MOST_SECONDS
    if cores.outcome.was_killed:
        assert max(core.deaf_at for core in cores.running) >= cores.clock.now - 2 * LONG_TICK
    if cores.outcome.was_killed or cores.outcome.wrap_up_was_cut:
        assert message
    if how in ("timeout", "budget"):
        assert "Press stop" not in "".join(cores.notes)


@seeded
@given(programs(SHARED | st.just(("predict", 0, 0))), SLOWNESS, st.booleans(), MOMENTS)
def test_a_loop_of_steps_is_stopped_level_and_between_iterations(iteration, slowness, meets, at):
    iteration = [act for act in iteration if meets or act != ("rendezvous",)]
    cores = ProgrammedCores(iteration, [], slowness)
    assert end(cores, "budget", at) is None and cores.clock.now < at + 10
    first, second = cores.running
    assert first.stopped_at == second.stopped_at
    assert meets or (first.is_between_iterations and second.is_between_iterations)


@pytest.mark.parametrize("sync", ["loader", "predict"])
@seeded
@given(st.sampled_from([0.3, 3]), SLOWNESS, MOMENTS)
def test_no_core_is_left_waiting_for_a_step_that_a_parked_one_has_not_launched(
    sync, seconds, slowness, at
):
    cores = ProgrammedCores([(sync,), ("sleep", seconds), ("update",)], [], slowness)
    assert end(cores, "budget", at) is None and not cores.outcome.was_forced
    first, second = cores.running
    assert first.stopped_at == second.stopped_at
    assert first.is_between_iterations and second.is_between_iterations
