"""What `--timeout` and `--budget` ask for, as time passes."""

import pytest
from clock import Clock

from xla_magics.cluster.kernel.deadline import Deadline
from xla_magics.training.cue_records import WRAP_UP_SECONDS


def due_after(seconds, timeout=None, budget=None, stop_reason=None, can_wrap_up=False):
    clock = Clock()
    clock.now = 1000.0  # the limits count from the start of the run, not from the clock's zero
    deadline = Deadline(timeout, budget, clock)
    clock.now += seconds
    return deadline.due(stop_reason, lambda: can_wrap_up)


def test_a_run_with_no_limit_is_never_stopped():
    assert due_after(1e9) is None


@pytest.mark.parametrize("limit", ["timeout", "budget"])
def test_a_limit_is_due_once_it_has_passed(limit):
    assert due_after(20, **{limit: 20}) is None
    assert due_after(20.5, **{limit: 20}) == limit


@pytest.mark.parametrize("budget", [0, -5])
def test_a_budget_with_no_time_left_is_due_at_once(budget):
    assert due_after(0.01, budget=budget) == "budget"


@pytest.mark.parametrize(
    ("seconds", "due"),
    [(5, None), (6, "wrap_up"), (5 + WRAP_UP_SECONDS, "wrap_up"), (6 + WRAP_UP_SECONDS, "budget")],
)
def test_a_cell_that_asks_the_time_may_wrap_up_for_a_while(seconds, due):
    assert due_after(seconds, budget=5, can_wrap_up=True) == due


def test_a_timeout_cuts_a_wrap_up_short():
    assert due_after(21, timeout=20, budget=5, can_wrap_up=True) == "timeout"


def test_a_timeout_overtakes_a_budget_s_stop():
    assert due_after(19, timeout=20, budget=5, stop_reason="budget") is None
    assert due_after(21, timeout=20, budget=5, stop_reason="budget") == "timeout"


@pytest.mark.parametrize("stop_reason", ["button", "timeout"])
def test_nothing_overtakes_any_other_stop(stop_reason):
    assert due_after(21, timeout=20, budget=5, stop_reason=stop_reason, can_wrap_up=True) is None


def test_the_cell_is_not_consulted_before_the_budget_has_run_out():
    assert Deadline(None, 5, Clock()).due(None, lambda: pytest.fail("asked too early")) is None
