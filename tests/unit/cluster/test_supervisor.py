"""When the supervisor waits, warns, gives an order, or ends the cores."""

import pytest
from scripted_cores import ERROR, ScriptedCores

from xla_magics.cluster.kernel.core_processes import CoreDied
from xla_magics.cluster.messages import BudgetCut, Text
from xla_magics.training.cue_records import CuePosition
from xla_magics.training.events import Progress, StopOrder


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


def test_cores_are_stopped_once_all_have_parked_level(cores):
    cores.stand(1, progress=Progress(7, 7, 1))
    cores.at(1, cores.press)
    cores.at(1.4, cores.stand, 1, progress=Progress(8, 8, 1), phase="parked")
    cores.at(2, cores.stand, 0, progress=Progress(8, 8, 1), phase="parked")
    finish_at(cores, 2.5)
    assert cores.supervise().startswith("Stopped.") and not cores.outcome.was_forced
    assert [*dict.fromkeys(order for _, order in cores.orders)] == [
        StopOrder(park_at=Progress(7, 7, 2)),
        StopOrder(park_at=Progress(8, 8, 0)),
        StopOrder(max_collectives=8, max_updates=8, now=True),
    ]


def test_cores_that_do_not_stop_are_interrupted_and_then_ended(cores):
    message = cores.supervise(timeout=20)
    assert next(at for at, order in cores.orders if order.now) == 23 and cores.killed_at == 30
    assert "Timed out after 20 s" in message and "all 2 cores: at cell line 2" in message


def test_a_budget_waits_for_a_slow_step_and_is_no_failure(cores):
    for rank in range(2):
        cores.at(120, cores.finish, rank, cut=BudgetCut(4, frozenset()))
    assert cores.supervise(budget=100) is None and cores.outcome.stop_reason == "budget"
    assert cores.orders[0] == (100, StopOrder(park_at=Progress(0, 0, 1), is_budget=True))
    assert not any(order.now for _, order in cores.orders)


def test_a_cell_that_ends_before_its_budget_s_stop_arrives_was_not_cut(cores):
    finish_at(cores, 6)
    assert cores.supervise(budget=5) is None and cores.outcome.stop_reason is None


def test_a_budget_that_has_to_end_the_cores_is_a_failure(cores):
    assert cores.supervise(budget=5).startswith("The budget ran out. The cores could not stop")
    assert next(at for at, order in cores.orders if order.now) == 35 and cores.killed_at == 42


def test_the_stop_button_still_fails_a_cell_whose_budget_has_run_out(cores):
    cores.at(6, cores.press)
    for rank in range(2):
        cores.at(7, cores.finish, rank, cut=BudgetCut(4, frozenset()))
    assert cores.supervise(budget=5).startswith("Stopped.")


def test_a_checkpoint_is_waited_for_until_a_second_press(cores):
    cores.stand(0, phase="saving", saving="/best.pt")
    cores.at(1, cores.press)
    cores.at(200, cores.press)
    assert "do not load: /best.pt" in cores.supervise()
    assert cores.killed_at == 202 and "Press stop again" in cores.notes[0]


def test_a_hang_inside_a_save_is_not_waited_for(cores):
    cores.launch(0, 1, is_waiting=True)
    cores.stand(0, phase="saving", saving="/best.pt")
    cores.at(1, cores.finish, 1)
    assert "would hang a TPU" in cores.supervise(budget=0.5)
    assert cores.killed_at == 3 and cores.notes == []


def park_rank_1_while_rank_0_waits_in_a_save(cores, is_busy):
    cores.launch(0, 2, is_waiting=True)
    cores.launch(1, 1, is_busy=is_busy)
    cores.stand(0, phase="saving", saving="/best.pt", progress=Progress(1, 1, 0))
    cores.stand(1, progress=Progress(1, 1, 0))
    cores.at(1, cores.stand, 1, phase="parked", progress=Progress(1, 1, 1))


def first_stop(cores):
    return min(seconds for seconds, order in cores.orders if order.now)


def test_a_save_that_hangs_on_a_parked_core_is_not_waited_for(cores):
    park_rank_1_while_rank_0_waits_in_a_save(cores, is_busy=False)
    cores.at(4, cores.stand, 1, was_stopped=True)
    cores.at(4, cores.finish, 1, cut=BudgetCut(4, frozenset()))
    assert "would hang a TPU" in cores.supervise(budget=0.5)
    assert first_stop(cores) == 3 and cores.killed_at == 6 and cores.notes == []


def test_a_save_may_wait_for_a_parked_core_whose_step_still_runs(cores):
    park_rank_1_while_rank_0_waits_in_a_save(cores, is_busy=True)
    for rank in range(2):
        cores.at(60, cores.launch, rank, 2)
        cores.at(60, cores.stand, rank, phase="parked", saving=None, progress=Progress(1, 1, 1))
        cores.at(61, cores.finish, rank, cut=BudgetCut(4, frozenset()))
    assert cores.supervise(budget=0.5) is None
    assert first_stop(cores) == 60 and not cores.outcome.was_forced


@pytest.mark.parametrize(("ends", "is_cut"), [(500, False), (700, True)])
def test_a_wrap_up_whose_steps_complete_has_ten_minutes(cores, ends, is_cut):
    for rank in range(2):
        cores.stand(rank, phase="parked", progress=Progress(1, 1, 1))
        for second in range(4, ends, 4):
            progress = Progress(1, 1, second)
            cores.at(
                second, cores.stand, rank, phase="running", was_stopped=True, progress=progress
            )
        cores.at(606 if is_cut else ends, cores.finish, rank, cut=BudgetCut(4, frozenset()))
    message = cores.supervise(budget=1)
    assert ("wrap-up had to be cut short" in message) if is_cut else message is None
    assert "Press stop" not in "".join(cores.notes) and cores.killed_at is None


def test_a_core_that_raises_holds_the_others_back_from_the_next_collective(cores):
    cores.at(1, cores.finish, 1, ERROR)
    cores.at(2, cores.finish, 0)
    assert cores.supervise().startswith("KeyError on rank 1")
    assert cores.orders == [(1, StopOrder(max_collectives=0))] and cores.killed_at is None


def test_a_core_that_has_finished_cannot_be_waited_for(cores):
    cores.launch(1, 1, is_waiting=True)
    cores.at(1, cores.finish, 0)
    message = cores.supervise()
    assert (
        "would hang a TPU" in message and "rank 1: waits in a collective at cell line 9" in message
    )
    assert cores.killed_at == 3


def test_a_collective_that_was_traced_and_never_launched_is_no_hang(cores):
    cores.stand(1, progress=Progress(1, 0, 0))
    cores.at(1, cores.finish, 0)
    cores.at(20, cores.finish, 1)
    assert cores.supervise() is None and cores.notes == []


def test_cores_that_wait_for_each_other_in_different_groups_are_ended(cores):
    cores.launch(0, 1, line=4, is_waiting=True)
    cores.launch(1, 1, line=6, members=(1, 0), is_waiting=True)
    message = cores.supervise()
    assert "different collectives" in message and "line 4" in message and "line 6" in message
    assert cores.killed_at == 2


def test_a_core_that_waits_on_the_host_is_interrupted_and_keeps_its_variables(cores):
    cores.launch(0, 1, on_host="box", is_waiting=True)
    cores.at(1, cores.finish, 1)
    cores.at(4, cores.launch, 0, 1, on_host="box")
    cores.at(4, cores.finish, 0)
    assert "Rank 1 finished the cell" in cores.supervise()
    assert cores.orders[0][0] == 3 and cores.orders[0][1].now and cores.killed_at is None


def test_a_slow_core_gets_a_warning_now_and_then_and_goes_on(cores):
    cores.launch(1, 1, is_waiting=True)
    cores.at(200, cores.launch, 0, 1)
    finish_at(cores, 201)
    assert cores.supervise() is None and cores.killed_at is None
    first, second = cores.notes
    assert "waited 10.0 s for rank 0" in first and "waited 100.0 s for rank 0" in second
    assert "rank 0: launched 0 collectives" in cores.notes[0]


def test_when_no_core_progresses_the_counts_of_a_chip_suggest_why(cores):
    cores.launch(0, 5, is_waiting=True, early_reads=1)
    cores.launch(1, 5)
    cores.at(1, cores.leave, 0)
    cores.at(1, cores.finish, 1)
    cores.at(60, cores.finish, 0)
    assert cores.supervise() is None
    [warning] = cores.notes
    assert "No core has made progress" in warning and "rank 0: has left the cell, and" in warning
    assert "Only rank 0 read a value" in warning and "torch_xla.sync()" in warning


def test_a_long_compile_is_not_a_stall(cores):
    cores.launch(0, 1, is_waiting=True)
    cores.launch(1, 0, is_compiling=True)
    cores.at(900, cores.launch, 1, 1)
    finish_at(cores, 901)
    assert cores.supervise() is None and cores.notes == []


def test_a_loop_that_prints_is_not_a_stall(cores):
    for second in range(0, 100, 10):
        cores.at(second, cores.say, Text(0, "stdout", "downloading"))
    finish_at(cores, 100)
    cores.supervise()
    assert not [note for note in cores.notes if isinstance(note, str)]


def test_an_error_is_shown_when_the_others_cannot_finish_on_a_chip(cores):
    for rank in range(2):
        cores.launch(rank, 5, is_waiting=rank == 0)
    cores.at(1, cores.finish, 1, ERROR)
    cores.at(1, cores.leave, 0)
    message = cores.supervise()
    assert message.startswith("KeyError on rank 1") and "could not finish" in message
    assert cores.notes[0] == "Rank 1 raised KeyError: 'x'" and cores.killed_at == 31


@pytest.mark.parametrize("presses_again", [False, True])
def test_a_stop_waits_for_a_compile_until_a_second_press(cores, presses_again):
    cores.launch(0, 0, is_compiling=True)
    cores.at(1, cores.press)
    if presses_again:
        cores.at(100, cores.press)
    cores.at(600, cores.launch, 0, 0)
    finish_at(cores, 603)
    assert ("had to be ended" in cores.supervise()) == presses_again
    assert "compiling" in cores.notes[0] and "Press stop again" in cores.notes[0]
    assert cores.killed_at == (101 if presses_again else None)


@pytest.mark.parametrize("limit", ["timeout", "budget"])
def test_a_first_press_is_never_asked_for_and_never_kills(cores, limit):
    cores.launch(0, 0, is_compiling=True)
    cores.at(100, cores.press)
    finish_at(cores, 200)
    cores.supervise(**{limit: 1})
    before, after = cores.notes
    assert "Press" not in before and "Press stop again" in after and cores.killed_at is None


def test_a_stop_waits_while_the_device_works_off_its_queue(cores):
    for second in range(32):
        cores.at(2 * second, cores.launch, 0, 0, graphs_done=second)
    cores.at(1, cores.press)
    finish_at(cores, 64)
    assert "keep their variables" in cores.supervise() and cores.killed_at is None


@pytest.mark.parametrize(("independent", "killed_at"), [(False, 1), (True, None)])
def test_a_death_ends_the_others_unless_they_work_alone(cores, independent, killed_at):
    cores.at(1, setattr, cores.processes[1], "exit_code", -11)
    cores.at(1, cores.say, CoreDied(cores.processes[1]))
    cores.at(60, cores.finish, 0)
    assert "Rank 1 was killed by SIGSEGV" in cores.supervise(independent=independent)
    assert cores.killed_at == killed_at


def test_the_others_get_a_moment_to_meet_the_same_xla_failure(cores):
    cores.at(1, cores.finish, 0, ERROR, xla_failed=True)
    assert "destroys the tensors" in cores.supervise()
    assert cores.killed_at == 6


def test_a_cell_that_asks_the_time_is_stopped_ten_minutes_after_its_budget(cores):
    for rank in range(2):
        cores.stand(rank, standing=CuePosition(has_asked=True))
    cores.supervise(budget=5)
    assert cores.orders[0][0] == 605 and cores.orders[0][1].is_budget


@pytest.mark.parametrize(("parks", "stopped_at"), [(True, 9), (False, 34)])
def test_a_stop_waits_for_a_checkpoints_save_unless_nothing_moves(cores, parks, stopped_at):
    for rank in range(2):
        cores.stand(rank, standing=CuePosition(is_looping=True))
        cores.at(9, cores.stand, rank, phase="parked" if parks else "running")
    cores.at(1, cores.press)
    cores.supervise()
    when, order = cores.orders[0]
    assert when == stopped_at and order.now == parks
