"""Where a core stops, for each order that the kernel can give."""

import threading

import pytest
from clock import Clock

from xla_magics.cluster.worker.gate import Gate
from xla_magics.training.events import Progress, StopOrder, Stopped


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def gate(clock):
    gate = Gate(clock)
    gate.phase = "running"
    return gate


def train(gate, steps):
    for _ in range(steps):
        gate.before_collective()
        gate.before_update()
        gate.after_update()
        gate.after_boundary()


@pytest.mark.parametrize(
    ("order", "stands_at"),
    [
        (StopOrder(max_collectives=3), Progress(3, 3, 1)),
        (StopOrder(max_updates=2), Progress(3, 2, 0)),
        (StopOrder(max_collectives=3, max_updates=3, now=True), Progress(3, 3, 1)),
    ],
)
def test_an_order_stops_the_core_at_its_place_and_only_once(gate, order, stands_at):
    train(gate, 1)
    gate.give(order)
    with pytest.raises(Stopped):
        train(gate, 9)
    assert gate.progress == stands_at and gate.stops == 1
    gate.give(order)
    train(gate, 1)  # as a handler that saves would
    assert gate.progress.collectives == stands_at.collectives + 1


def test_a_core_parks_once_it_is_level_and_its_gradients_are_used(gate):
    train(gate, 1)
    gate.give(StopOrder(park_at=Progress(2, 2)))
    assert not gate.must_park
    train(gate, 1)
    gate.has_gradients = True
    assert not gate.must_park
    train(gate, 1)
    threading.Timer(0.05, gate.give, [StopOrder(now=True)]).start()
    with pytest.raises(Stopped):
        gate.between_iterations()


def test_a_held_core_waits_for_the_order(gate):
    gate.hold()
    core = threading.Thread(target=gate.before_collective)
    core.start()
    core.join(0.05)
    assert core.is_alive() and gate.progress == Progress()
    gate.give(StopOrder())
    core.join()
    assert gate.progress.collectives == 1


def test_a_held_core_goes_on_when_the_kernel_has_gone_quiet(gate, clock):
    gate.hold()
    clock.now += 3
    train(gate, 1)
    assert gate.progress == Progress(1, 1, 1)


def test_an_interrupt_waits_for_a_safe_place(gate):
    assert not gate.claim_interrupt()
    gate.give(StopOrder(max_collectives=1, now=True))
    assert not gate.claim_interrupt()  # behind the others
    gate.before_collective()
    with gate.during("saving"), gate.during("sync"):
        assert gate.phase == "saving" and not gate.claim_interrupt()
    gate.protection += 1
    assert not gate.claim_interrupt()
    gate.protection -= 1
    with gate.during("data"):
        assert gate.claim_interrupt()
    assert not gate.claim_interrupt()


def test_a_stop_that_was_taken_back_comes_again(gate):
    gate.give(StopOrder(now=True))
    assert gate.claim_interrupt()
    gate.take_back_stop()
    assert gate.stops == 0 and gate.claim_interrupt()
