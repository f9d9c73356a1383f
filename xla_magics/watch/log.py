"""Writes samples to files: a log that survives a killed kernel, and the CSV export.

A log is JSON Lines, with one sample on each line. A header line gives the format's version, and is
repeated wherever a watch was started again on the same file.
"""

import csv
import dataclasses
import json
import math
import os
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, Literal, get_args

from xla_magics.errors import XlaMagicsError
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.host_load import HostShares
from xla_magics.watch.timeline import Event, Sample, Timeline
from xla_magics.watch.training import Pace, Series

FORMAT = "xla_magics.hbm_watch"
VERSION = 1

_LONGEST_HEADER = 1024  # bytes, so that a large file of another kind is not read whole
_LAST_TIME = 2**35  # seconds since the epoch; a later time is damage, and may not be a valid date
_LARGEST_NUMBER = 2**63
_CORE_FIGURES = ("used", "peak", "limit")
_HOST_PARTS = tuple(field.name for field in dataclasses.fields(HostShares))


class SampleLog:
    """A log file that samples are appended to. It refuses a file that holds anything else."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        header = json.dumps({"format": FORMAT, "version": VERSION})
        if os.path.isfile(path) and os.path.getsize(path) > 0:
            with open(path, "rb") as file:
                _check_header(_parse_line(file.readline(_LONGEST_HEADER)), path)
            header = "\n" + header  # ends a last line that was cut off
        self._write_line(header)

    def append(self, sample: Sample) -> None:
        # The logged values are written below, which spares `asdict` a copy of them.
        record = dataclasses.asdict(dataclasses.replace(sample, metrics={}))
        del record["follows_a_stop"]  # a header before the sample says so
        del record["run"]
        metrics = {name: _series_for_json(series) for name, series in sample.metrics.items()}
        record["metrics"] = metrics or None
        for name in ("duty_percent", "pace", "metrics"):
            if record[name] is None:
                del record[name]
        self._write_line(json.dumps(record, separators=(",", ":")))

    def _write_line(self, line: str) -> None:
        """Append a line and close the file, so that a killed kernel loses nothing in a buffer."""
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(line + "\n")


def read_log(path: str, timeline: Timeline | None = None) -> list[Sample]:
    """Return a log's samples, thinned by the timeline that they are added to.

    The last line that a kernel wrote may be cut off. Any other damage raises.
    """
    timeline = timeline or Timeline()
    cut_line: int | None = None  # did not parse, so only a header or the end may follow
    follows_a_header = True
    with open(path, "rb") as file:
        _check_header(_parse_line(file.readline(_LONGEST_HEADER)), path)
        for number, line in enumerate(file, start=2):
            if not line.strip():
                continue
            record = _parse_line(line)
            if "format" in record:
                _check_header(record, path)
                cut_line = None
                follows_a_header = True
            elif cut_line:
                raise XlaMagicsError(f"Line {cut_line} of {path} is damaged.")
            elif not record:
                cut_line = number
            else:
                try:
                    timeline.add(_read_sample(record, follows_a_header))
                except (KeyError, TypeError, ValueError, AttributeError) as error:
                    why = f"it has no {error}" if isinstance(error, KeyError) else error
                    raise XlaMagicsError(f"Line {number} of {path} is damaged: {why}.") from None
                follows_a_header = False
    return timeline.samples()


def write_csv(samples: Sequence[Sample], path: str) -> None:
    """Write a row for each sample. A figure that a sample does not have is left empty."""
    ranks = sorted({rank for sample in samples for rank in sample.cores})
    logged_names = list(dict.fromkeys(name for sample in samples for name in sample.metrics))
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(_csv_columns(ranks, logged_names))
        for sample in samples:
            writer.writerow(_csv_row(sample, ranks, logged_names))


def _csv_columns(ranks: list[int], logged_names: list[str]) -> list[str]:
    columns = ["time", "host_used_bytes", "host_limit_bytes"]
    columns += [f"host_{part}_bytes" for part in _HOST_PARTS]
    columns += ["cpu_percent", "events", "core_source"]
    for rank in ranks:
        columns += [f"core{rank}_{figure}_bytes" for figure in _CORE_FIGURES]
    columns += ["duty_percent", "step", "steps_per_second"]
    columns += [f"log_{name}" for name in logged_names]
    return columns


def _csv_row(sample: Sample, ranks: list[int], logged_names: list[str]) -> list[object]:
    """Return a sample's values, in the order of `_csv_columns`."""
    time = datetime.fromtimestamp(sample.time, timezone.utc).isoformat()
    row: list[object] = [time, sample.host_used, sample.host_limit]
    row += [getattr(sample.host_shares, part, None) for part in _HOST_PARTS]
    source = next((memory.source for memory in sample.cores.values()), None)
    row += [sample.cpu_percent, " ".join(sample.events), source]
    for rank in ranks:
        row += [getattr(sample.cores.get(rank), figure, None) for figure in _CORE_FIGURES]
    row.append(sample.duty_percent)
    row += [sample.pace.step, sample.pace.steps_per_second] if sample.pace else [None, None]
    for name in logged_names:
        last_value = None
        if series := sample.metrics.get(name):
            _, last_value = series[-1]
        row.append(last_value)
    return row


def _series_for_json(series: Series) -> list[tuple[int, float | str]]:
    """Return the series with NaN and infinities as strings, since JSON has no such numbers."""
    return [(step, value if math.isfinite(value) else str(value)) for step, value in series]


def _parse_line(line: bytes) -> dict[str, Any]:
    """Return the JSON object on a line, or an empty dict if the line holds none."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _check_header(record: dict[str, Any], path: str) -> None:
    if record.get("format") != FORMAT:
        raise XlaMagicsError(f"{path} is not a log of %hbm_watch. It was left as it is.")
    if record.get("version") != VERSION:
        raise XlaMagicsError(
            f"{path} is a log of version {record.get('version')}, and this release reads version "
            f"{VERSION}. Upgrade xla_magics."
        )


def _read_sample(record: dict[str, Any], follows_a_stop: bool) -> Sample:
    """Return the sample in a parsed line, after checking each of its values."""
    shares = record["host_shares"]
    pace = record.get("pace")
    return Sample(
        time=float(_number(record, "time", most=_LAST_TIME)),
        cores={int(rank): _read_device_memory(memory) for rank, memory in record["cores"].items()},
        host_used=_number(record, "host_used"),
        host_limit=_number(record, "host_limit", least=1),
        host_shares=_read_host_shares(shares) if shares else None,
        cpu_percent=_optional_number(record, "cpu_percent"),
        events=tuple(_one_of(event, Event) for event in record["events"]),
        duty_percent=_optional_number(record, "duty_percent"),
        follows_a_stop=follows_a_stop,
        pace=_read_pace(pace) if pace else None,
        metrics={name: _read_series(pairs) for name, pairs in record.get("metrics", {}).items()},
    )


def _read_host_shares(record: dict[str, Any]) -> HostShares:
    return HostShares(**{name: _number(record, name) for name in record})


def _read_pace(record: dict[str, Any]) -> Pace:
    return Pace(
        step=_number(record, "step"),
        steps_per_second=_optional_number(record, "steps_per_second"),
        batch=_optional_number(record, "batch"),
        batches=_optional_number(record, "batches"),
        seconds_left=_optional_number(record, "seconds_left"),
    )


def _read_series(pairs: list[Any]) -> Series:
    return [
        (_number({"step": step}, "step", least=-_LARGEST_NUMBER), float(value))
        for step, value in pairs
    ]


def _read_device_memory(record: dict[str, Any]) -> DeviceMemory:
    return DeviceMemory(
        used=_number(record, "used"),
        peak=_optional_number(record, "peak"),
        limit=_optional_number(record, "limit"),
        source=_one_of(record["source"], Literal["measured", "rehearsal"]),
    )


def _number(record: dict[str, Any], name: str, least: int = 0, most: int = _LARGEST_NUMBER) -> Any:
    """Return a field of a record. Raise ValueError unless it is a number within the bounds."""
    value = record[name]
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(f"`{name}` is {json.dumps(value):.40}")
    return value


def _optional_number(record: dict[str, Any], name: str) -> Any:
    return None if record.get(name) is None else _number(record, name)


def _one_of(value: Any, choices: object) -> Any:
    """Return the value. Raise ValueError unless `choices`, a `Literal` type, allows it."""
    if value not in get_args(choices):
        raise ValueError(f"{json.dumps(value):.40} is not one of {', '.join(get_args(choices))}")
    return value
