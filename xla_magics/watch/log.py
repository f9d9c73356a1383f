"""Samples in files: the log that survives a killed kernel, and the CSV export.

A log is JSON Lines. A header line gives the version, and stands again wherever a watch was
started on the same file.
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

FORMAT, VERSION = "xla_magics.hbm_watch", 1
_LAST_TIME = 2**35


class Log:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        has_content = os.path.isfile(path) and os.path.getsize(path) > 0
        if has_content:
            with open(path, "rb") as file:
                _check_header(_parse(file.readline(1024)), path)
        # The line break ends a last line that was cut off.
        self._write("\n" * has_content + json.dumps({"format": FORMAT, "version": VERSION}))

    def append(self, sample: Sample) -> None:
        record = dataclasses.asdict(dataclasses.replace(sample, metrics={}))
        del record["follows_a_stop"]  # the header says so
        del record["run"]
        record["metrics"] = {  # JSON has no NaN
            name: [(step, value if math.isfinite(value) else str(value)) for step, value in series]
            for name, series in sample.metrics.items()
        } or None
        for name in ("duty_percent", "pace", "metrics"):
            if record[name] is None:
                del record[name]
        self._write(json.dumps(record, separators=(",", ":")))

    def _write(self, line: str) -> None:
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(line + "\n")


def read_log(path: str, timeline: Timeline | None = None) -> list[Sample]:
    timeline, cut, is_first = timeline or Timeline(), None, True
    with open(path, "rb") as file:
        _check_header(_parse(file.readline(1024)), path)
        for number, line in enumerate(file, start=2):
            if not line.strip():
                continue
            record = _parse(line)
            if "format" in record:
                _check_header(record, path)
                cut, is_first = None, True
            elif cut:
                raise XlaMagicsError(f"Line {cut} of {path} is damaged.")
            elif not record:
                cut = number  # which is fine for the last line that a kernel wrote
            else:
                try:
                    timeline.add(_sample(record, is_first))
                except (KeyError, TypeError, ValueError, AttributeError) as error:
                    why = f"it has no {error}" if isinstance(error, KeyError) else error
                    raise XlaMagicsError(f"Line {number} of {path} is damaged: {why}.") from None
                is_first = False
    return timeline.samples()


def write_csv(samples: Sequence[Sample], path: str) -> None:
    ranks = sorted({rank for sample in samples for rank in sample.cores})
    parts = [field.name for field in dataclasses.fields(HostShares)]
    columns = ["time", "host_used_bytes", "host_limit_bytes"]
    columns += [f"host_{part}_bytes" for part in parts] + ["cpu_percent", "events", "core_source"]
    figures = ("used", "peak", "limit")
    columns += [f"core{rank}_{figure}_bytes" for rank in ranks for figure in figures]
    names = [*dict.fromkeys(name for sample in samples for name in sample.metrics)]
    columns += ["duty_percent", "step", "steps_per_second", *(f"log_{name}" for name in names)]
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for sample in samples:
            writer.writerow(
                [
                    datetime.fromtimestamp(sample.time, timezone.utc).isoformat(),
                    sample.host_used,
                    sample.host_limit,
                    *(getattr(sample.host_shares, part, None) for part in parts),
                    sample.cpu_percent,
                    " ".join(sample.events),
                    next((memory.source for memory in sample.cores.values()), None),
                    *(getattr(sample.cores.get(r), name, None) for r in ranks for name in figures),
                    sample.duty_percent,
                    *(getattr(sample.pace, name, None) for name in ("step", "steps_per_second")),
                    *(sample.metrics[n][-1][1] if sample.metrics.get(n) else None for n in names),
                ]
            )


def _parse(line: bytes) -> dict[str, Any]:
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


def _sample(record: dict[str, Any], is_first: bool) -> Sample:
    shares, pace = record["host_shares"], record.get("pace")
    return Sample(
        time=float(_number(record, "time", most=_LAST_TIME)),
        cores={int(rank): _memory(memory) for rank, memory in record["cores"].items()},
        host_used=_number(record, "host_used"),
        host_limit=_number(record, "host_limit", least=1),
        host_shares=HostShares(**{name: _number(shares, name) for name in shares})
        if shares
        else None,
        cpu_percent=_optional(record, "cpu_percent"),
        events=tuple(_one_of(event, Event) for event in record["events"]),
        duty_percent=_optional(record, "duty_percent"),
        follows_a_stop=is_first,
        pace=_pace(pace) if pace else None,
        metrics={name: _series(pairs) for name, pairs in record.get("metrics", {}).items()},
    )


def _pace(record: dict[str, Any]) -> Pace:
    others = (_optional(record, field.name) for field in dataclasses.fields(Pace)[1:])
    return Pace(_number(record, "step"), *others)


def _series(pairs: list[Any]) -> Series:
    steps = (_number({"step": step}, "step", least=-(2**63)) for step, _ in pairs)
    return [(step, float(value)) for step, (_, value) in zip(steps, pairs, strict=True)]


def _memory(record: dict[str, Any]) -> DeviceMemory:
    sizes = _number(record, "used"), _optional(record, "peak"), _optional(record, "limit")
    return DeviceMemory(*sizes, _one_of(record["source"], Literal["measured", "rehearsal"]))


def _number(record: dict[str, Any], name: str, least: int = 0, most: int = 2**63) -> Any:
    if type(value := record[name]) not in (int, float) or not least <= value <= most:
        raise ValueError(f"`{name}` is {json.dumps(value):.40}")
    return value


def _optional(record: dict[str, Any], name: str) -> Any:
    return None if record.get(name) is None else _number(record, name)


def _one_of(value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        raise ValueError(f"{json.dumps(value):.40} is not one of {', '.join(get_args(choices))}")
    return value
