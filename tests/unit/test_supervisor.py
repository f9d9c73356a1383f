"""When the supervisor waits, warns, gives an order, or ends the cores."""

import pytest
from scripted_cores import ERROR, ScriptedCores

from xla_magics.cores.group import Died
from xla_magics.protocol.events import Progress, StopOrder


@pytest.fixture
def cores():
    return ScriptedCores()


def finish_at(cores, seconds):
    for rank in range(2):
        cores.at(seconds, cores.finish, rank)


def test_a_run_that_goes_well_is_left_alone(cores):
    finish_at(cores, 5)
    assert cores.supervise() is None
    assert (cores.orders, cores.notes, cores.killed_at) == ([], [], None)


@pytest.mark.parametrize(
    ("furthest", "order"),
    [
        (Progress(7, 7, 6), StopOrder(after_collective=7)),
        (Progress(0, 7, 6), StopOrder(at_boundary=7)),
    ],
)
def test_a_stop_names_a_place_that_no_core_has_passed(cores, furthest, order):
    cores.stand(1, progress=furthest)
    cores.at(1, cores.press)
    cores.at(2, cores.stand, 0, progress=furthest)
    finish_at(cores, 2)
    assert cores.supervise().startswith("Stopped.")
    assert cores.orders == [(1, order)] and cores.killed_at is None


def test_cores_that_do_not_stop_are_interrupted_and_then_ended(cores):
    message = cores.supervise(timeout=20)
    assert next(at for at, order in cores.orders if order.now) == 23 and cores.killed_at == 30
    assert "Timed out after 20 s" in message and "all 2 cores: at cell line 2" in message


def test_a_checkpoint_is_waited_for_until_a_second_press(cores):
    cores.stand(0, phase="saving", saving="/best.pt")
    cores.at(1, cores.press)
    cores.at(500, cores.press)
    assert "do not load: /best.pt" in cores.supervise()
    assert cores.killed_at == 500 and "Press stop again" in cores.notes[0]


def test_a_core_that_raises_holds_the_others_back_from_the_next_collective(cores):
    cores.at(1, cores.finish, 1, ERROR)
    cores.at(2, cores.finish, 0)
    assert cores.supervise().startswith("KeyError on rank 1")
    assert cores.orders == [(1, StopOrder(max_collectives=0))] and cores.killed_at is None


def test_a_core_that_has_left_cannot_be_waited_for(cores):
    cores.stand(1, phase="collective", progress=Progress(1, 0, 0), line=9)
    cores.at(1, cores.finish, 0)
    assert "rank 1: waits in a collective at cell line 9" in cores.supervise()
    assert cores.killed_at == 3


def test_a_slow_core_gets_one_warning_and_goes_on(cores):
    cores.stand(1, phase="collective", progress=Progress(1, 0, 0))
    cores.at(100, cores.stand, 0, progress=Progress(1, 0, 0))
    finish_at(cores, 101)
    assert cores.supervise() is None
    [warning] = cores.notes
    assert "for rank 0" in warning and cores.killed_at is None


@pytest.mark.parametrize(("independent", "killed_at"), [(False, 1), (True, None)])
def test_a_death_ends_the_others_unless_they_work_alone(cores, independent, killed_at):
    cores.at(1, setattr, cores.processes[1], "exit_code", -11)
    cores.at(1, cores.say, Died(cores.processes[1]))
    cores.at(60, cores.finish, 0)
    assert "Rank 1 was killed by SIGSEGV" in cores.supervise(independent=independent)
    assert cores.killed_at == killed_at


def test_the_others_get_a_moment_to_meet_the_same_xla_failure(cores):
    cores.at(1, cores.finish, 0, ERROR, xla_failed=True)
    assert "destroys its tensors" in cores.supervise()
    assert cores.killed_at == 6
