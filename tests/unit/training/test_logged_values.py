"""The kernel's side of `log` and of the cues."""

import math

import pytest

from xla_magics.training.cue_records import Cue
from xla_magics.training.cues import Cues
from xla_magics.training.events import LoggedPoint
from xla_magics.watch.timeline import Sample, Timeline
from xla_magics.watch.training import TrainingRecord
from xla_magics.watch.views.chart import HEIGHT, Chart


def test_ranks_are_averaged_step_by_step_whoever_sends_first():
    training = TrainingRecord()
    training.add(1, [LoggedPoint("loss", 2, 4.0), LoggedPoint("loss", 2, 8.0)])
    training.add(
        0, [LoggedPoint("loss", 1, 1.0), LoggedPoint("loss", 2, 2.0), LoggedPoint("lr", 2, 0.1)]
    )
    assert training.metrics() == {"loss": [(1, 1.0), (2, 3.0), (2, 8.0)], "lr": [(2, 0.1)]}
    assert training.take(has_ended=False) == {}
    assert sorted(training.take(has_ended=True)["loss"]) == training.metrics()["loss"]
    assert training.take(has_ended=True) == {}


def test_a_run_with_no_optimizer_counts_the_calls():
    training = TrainingRecord()
    training.add(0, [LoggedPoint("score", 0, 5.0), LoggedPoint("score", 0, 6.0)])
    assert training.metrics() == {"score": [(0, 5.0), (1, 6.0)]}


def sample(time, metrics, events=()):
    return Sample(time, {}, 1, 2, events=events, metrics=metrics)


def test_a_curve_stays_small_and_covers_the_whole_run():
    timeline = Timeline()
    for second in range(100):
        steps = range(1000 * second, 1000 * (second + 1))
        timeline.add(sample(second, {"loss": [(step, 2.0 * step) for step in steps]}))
    points = timeline.curves()["loss"]
    assert 200 <= len(points) <= 400 and points[0][0] < 500 and points[-1][0] > 99_500
    assert all(value == 2 * step for step, value in points)
    assert timeline.samples()[-1].metrics == {"loss": [(99_999, 199_998.0)]}


def test_curves_last_until_another_cell_logs():
    timeline = Timeline()
    timeline.add(sample(0, {"loss": [(5, 1.0)]}))
    timeline.add(sample(1, {}, ("cell",)))
    assert timeline.latest_values() == {"loss": 1.0}
    timeline.add(sample(2, {"score": [(9, 2.0)]}))
    assert timeline.latest_values() == {"score": 2.0}


@pytest.mark.parametrize("values", [[0.0], [math.nan], [1e-30, 1e30, math.inf], [-3.0, -3.0]])
def test_any_values_under_any_name_can_be_drawn(values):
    chart, names = Chart(), ["$\\bad{$", "a/rank0", "a/rank1", "b", "c"]
    image = chart.draw([sample(0, {})], curves={name: [*enumerate(values)] for name in names})
    assert image.startswith(b"\x89PNG") and chart.height == HEIGHT + 2 * 170


@pytest.mark.parametrize("updates_a_turn", [0, 1])
def test_a_rank_that_asks_more_often_hears_that_time_is_up_in_the_same_iteration(updates_a_turn):
    ranks, answers = [Cues(), Cues()], []
    for turn in range(6):
        updates = turn * updates_a_turn
        ranks[0].time_is_up("a line that only rank 0 runs", updates)
        answers.append([cues.time_is_up("the loop's", updates) for cues in ranks])
        if turn == 2:
            _, asks = max(cues.standing(updates).asked for cues in ranks)
            for cues in ranks:
                cues.give(Cue("time", 1, (updates, asks + 1)))
    assert answers == [[False, False]] * 3 + [[True, True]] * 3
