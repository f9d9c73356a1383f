"""Figures and charts that can be trusted at a glance."""

import dataclasses
import io

import numpy
import pytest
from PIL import Image

from xla_magics.base.figures import GIB, format_bytes, format_gap
from xla_magics.base.targets import TARGETS
from xla_magics.fit.result import Candidate
from xla_magics.fit.views.charts import chart_png
from xla_magics.fit.views.table import make_table
from xla_magics.notebook.step.closing import closing_lines
from xla_magics.notebook.step.result import RunResult
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.timeline import Sample
from xla_magics.watch.views.chart import Chart
from xla_magics.watch.views.gauges import render_gauges


@pytest.mark.parametrize("name", TARGETS)
def test_a_core_has_the_same_size_in_a_message_and_in_a_fit(name):
    capacity = TARGETS[name].capacity_bytes
    assert format_bytes(round(capacity / GIB, 2) * GIB) == format_bytes(capacity)


@pytest.mark.parametrize(
    ("need", "gap"),
    [(32.16, "16.5 GiB"), (9.507, "6.2 GiB"), (15.76, "12.3 MiB"), (0.5, "15.2 GiB")],
)
def test_a_gap_is_the_difference_of_the_figures_beside_it(need, gap):
    assert format_gap(need * GIB, 15.748 * GIB) == gap


def test_the_closing_line_breaks_between_its_parts():
    result = RunResult("budget", 8, None, 99.0, 12345, 0.012, 12, 2**20, "rehearsal")
    lines = closing_lines(result).splitlines()
    assert " · ".join(lines) == str(result) and max(map(len, lines)) <= 80


def samples(times, stopped_before=None):
    cores = {rank: DeviceMemory(GIB, 2 * GIB, 16 * GIB, "measured") for rank in range(8)}
    return [
        Sample(time, cores, GIB, 4 * GIB, None, 50, (), 3.0, time == stopped_before)
        for time in times
    ]


def running(key, times):
    return [dataclasses.replace(sample, run=key) for sample in samples(times)]


def test_temporaries_are_drawn_only_over_their_own_run():
    chart, known = Chart(), {1: (12 * GIB, "v5e-8"), 3: (GIB, "v5e-8")}
    points = [*running(1, [0]), *samples([1]), *running(2, [2]), *running(3, [3])]
    chart.draw(points, temporaries=known)
    drawn = numpy.nan_to_num(chart._lines["temporaries"].get_ydata()) / GIB
    assert drawn.tolist() == [13, 0, 0, 2]
    assert "1.00 GiB of temporaries (estimate, for a v5e-8)" in render_gauges(points, known).text
    assert "Grey" not in render_gauges(points[:3], known).text
    assert chart.draw(points[1:3], temporaries=known) == Chart().draw(points[1:3])


def test_a_stopped_interval_is_a_gap():
    times = [*range(10), *range(50, 60)]
    joined, parted = (
        numpy.asarray(Image.open(io.BytesIO(Chart().draw(samples(times, stop)))).convert("L"))
        for stop in (None, 50)
    )
    middle = numpy.s_[:, 200:300]
    assert (parted[middle] < 200).sum() < (joined[middle] < 200).sum() - 200


@pytest.mark.parametrize("seconds", [20, 110, 290, 1700, 40000, 10**6])
def test_ticks_are_round_and_nothing_is_clipped(seconds):
    chart = Chart()
    chart.draw(running("a", [0, seconds]), temporaries={"a": (GIB, "v5e-8")})
    figure = chart._figure
    for axes in figure.axes:
        counts = [label.get_text().split()[0] for label in axes.get_xticklabels()]
        assert counts[0] == "now" and all(int(n) % 5 == 0 or int(n) >= -12 for n in counts[1:])
    assert_nothing_is_clipped(figure)


def test_the_unit_beside_four_digits_is_not_clipped():
    chart = Chart()
    chart.draw([Sample(0, {0: DeviceMemory(800 * 1024, None, None, "rehearsal")}, GIB, 2 * GIB)])
    assert chart._figure.axes[0].get_yticklabels()[-1].get_text() == "1000"
    assert_nothing_is_clipped(chart._figure)


def assert_nothing_is_clipped(figure):
    boxes = [axes.get_tightbbox(bbox_extra_artists=[]) for axes in figure.axes]
    for box in (*boxes, *(legend.get_tightbbox() for legend in figure.legends)):
        assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= figure.bbox.x1 and box.y1 <= figure.bbox.y1


def test_an_idle_tpu_shows_in_the_bars():
    assert "3% of the time (measured duty cycle)" in render_gauges(samples([0])).text


def test_a_bar_that_is_cut_short_is_broken():
    def pieces_of_red(need):
        rows = [Candidate("float32", fits=False, needed_bytes=need * GIB)]
        image = Image.open(io.BytesIO(chart_png(make_table(rows, None), 16 * GIB, 0.05)))
        red, green, _ = numpy.asarray(image.convert("RGB"), int).transpose(2, 0, 1)
        is_red = red - green > 100
        row = is_red[int(numpy.median(numpy.nonzero(is_red)[0]))]
        return int((row[1:] & ~row[:-1]).sum())

    assert pieces_of_red(200) == pieces_of_red(24) + 1
