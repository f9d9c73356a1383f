"""The log is a stored format."""

import dataclasses
import json
import math

import pytest

from xla_magics import XlaMagicsError
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.host_load import HostShares
from xla_magics.watch.log import SampleLog, read_log
from xla_magics.watch.timeline import Sample, Timeline
from xla_magics.watch.training import Pace

# Every later release must read these bytes.
VERSION_1 = """\
{"format": "xla_magics.hbm_watch", "version": 1}
{"time":5.0,"cores":{"3":{"used":1,"peak":2,"limit":9,"source":"measured"}},"host_used":4,\
"host_limit":8,"host_shares":{"kernel":1,"cores":2,"workers":0},"cpu_percent":7.5,"events":["oom"]}
"""
SAMPLE = Sample(
    5.0, {3: DeviceMemory(1, 2, 9, "measured")}, 4, 8, HostShares(1, 2, 0), 7.5, ("oom",)
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


def test_version_1_is_what_is_written_and_read(path):
    SampleLog(path).append(SAMPLE)
    assert path.read_text() == VERSION_1
    assert read_log(path) == [SAMPLE]


def test_a_last_line_cut_anywhere_passes_and_the_log_can_go_on(path):
    line, later = VERSION_1.splitlines()[1], dataclasses.replace(SAMPLE, time=6.0)
    for length in range(len(line)):
        path.write_text(VERSION_1 + line[:length])
        assert read_log(path) == [SAMPLE]
        SampleLog(path).append(later)
        assert read_log(path) == [SAMPLE, later]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("my notes\n", "not a log"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2"),
        (VERSION_1 + "???\n" + VERSION_1.splitlines()[1], "Line 3"),
    ],
)
def test_other_files_are_refused(path, text, phrase):
    path.write_text(text)
    with pytest.raises(XlaMagicsError, match=phrase):
        read_log(path)


def test_a_file_that_is_no_log_is_never_written_to(path):
    path.write_text("my notes")
    with pytest.raises(XlaMagicsError):
        SampleLog(path)
    assert path.read_text() == "my notes"


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ('"host_limit":8', '"host_limit":0'),
        ('"time":5.0', '"time":NaN'),
        ('"time":5.0', '"time":1e300'),
        ('"used":1', '"used":null'),
        ('"used":1,', ""),
        ('"peak":2', '"peak":"2"'),
        ('"measured"', '"guessed"'),
        ('"kernel":1', '"kernel":[]'),
        ("7.5", "Infinity"),
        ('["oom"]', '["party"]'),
    ],
)
def test_a_line_with_an_impossible_value_is_refused_by_its_number(path, good, bad):
    path.write_text(VERSION_1.replace(good, bad))
    with pytest.raises(XlaMagicsError, match=r"Line 2 of .* is damaged: "):
        read_log(path)


def test_the_duty_cycle_and_a_stop_are_kept(path):
    for _ in range(2):
        log = SampleLog(path)
        log.append(SAMPLE)
        log.append(dataclasses.replace(SAMPLE, duty_percent=40.0))
    found = [(each.follows_a_stop, each.duty_percent) for each in read_log(path)]
    assert found == [(True, None), (False, 40.0)] * 2


def test_the_pace_and_every_logged_value_are_kept_beside_older_samples(path):
    path.write_text(VERSION_1)
    metrics = {"loss": [(1, 2.0), (2, math.inf), (3, 0.5)]}
    SampleLog(path).append(
        dataclasses.replace(SAMPLE, pace=Pace(3, 1.5, 3, 9, 4.0), metrics=metrics)
    )
    json.loads(path.read_text().splitlines()[-1], parse_constant=pytest.fail)
    old, new = read_log(path, timeline := Timeline())
    assert old == SAMPLE and new.pace == Pace(3, 1.5, 3, 9, 4.0)
    assert timeline.curves() == metrics
