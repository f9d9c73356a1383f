"""The latest sample: a bar for each core and one for the host, as HTML and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xla_magics.base.display.chart_style import CORE_COLOURS
from xla_magics.base.display.html import Rendered, render
from xla_magics.base.figures import format_bytes, format_seconds
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.finding import Finding
from xla_magics.watch.timeline import Sample, Temporaries, host_warning
from xla_magics.watch.training import Pace

_CAPTIONS = {
    "measured": "HBM buffers in use (measured). The running program's temporaries may come on "
    "top, so the rest is not free.",
    "rehearsal": "Live XLA tensors in a CPU rehearsal. These are not HBM figures.",
}
_NOT_STARTED = "No reading from a core: they start with %%tpu_step."
_TEXT_BAR = 20
_MOST_VALUES = 8


@dataclass(frozen=True)
class Gauge:
    name: str
    text: str
    colour: str
    used: float = 0  # shares of the bar
    peak: float = 0
    temporaries: float = 0


def render_gauges(
    samples: Sequence[Sample],
    known: Temporaries | None = None,
    findings: Sequence[Finding] = (),
    remarks: Sequence[str] = (),
    why_no_readings: str | None = None,
    values: Mapping[str, float] | None = None,
) -> Rendered:
    last = samples[-1]
    temporaries = last.temporaries(known or {})
    ranks = sorted({rank for sample in samples[-60:] for rank in sample.cores})
    extra = temporaries[0] if temporaries else 0
    largest = max((max(m.peak or 0, m.used + extra) for m in last.cores.values()), default=0)
    cores = [_core_gauge(rank, last.cores.get(rank), largest, extra) for rank in ranks]
    source = next((memory.source for memory in last.cores.values()), None)
    caption = _CAPTIONS[source] if source else why_no_readings or _NOT_STARTED
    if temporaries and source:
        caption += (
            f" Grey: {format_bytes(extra)} of temporaries (estimate, for a {temporaries[1]})."
        )
    wide = [_host_gauge(last)]
    if (duty := last.duty_percent) is not None:
        text = f"{duty:.0f}% of the time (measured duty cycle)"
        wide.insert(0, Gauge("TPU busy", text, CORE_COLOURS[1], min(1, duty / 100)))
    if (pace := next((each.pace for each in reversed(samples) if each.pace), None)) or values:
        wide.append(_training_gauge(pace, values or {}))
    warnings = [text for text in (host_warning(list(samples)), *remarks) if text]
    lines = [caption, *map(_as_text, [*cores, *wide]), *warnings]
    html = render(
        "watch/views/gauges.html", caption=caption, cores=cores, wide=wide, warnings=warnings
    )
    return Rendered("\n".join(lines), html + render("watch/views/findings.html", findings=findings))


def _core_gauge(rank: int, memory: DeviceMemory | None, largest: int, temporaries: int) -> Gauge:
    name, colour = f"core {rank}", CORE_COLOURS[rank % len(CORE_COLOURS)]
    if memory is None:
        return Gauge(name, "no reading", colour)
    text = format_bytes(memory.used) + (f" of {format_bytes(memory.limit)}" if memory.limit else "")
    if memory.peak is not None:
        text += f", peak {format_bytes(memory.peak)}"
    whole = memory.limit or max(largest, 1)
    used = min(1, memory.used / whole)
    peak = min(1, (memory.peak or 0) / whole)
    return Gauge(name, text, colour, used, peak, min(1 - used, temporaries / whole))


def _host_gauge(sample: Sample) -> Gauge:
    text = f"{format_bytes(sample.host_used)} of {format_bytes(sample.host_limit)} (measured)"
    if shares := sample.host_shares:
        text += (
            f": kernel {format_bytes(shares.kernel)}, cores {format_bytes(shares.cores)}, "
            f"workers {format_bytes(shares.workers)}"
        )
    if sample.cpu_percent is not None:
        text += f" · CPU {sample.cpu_percent:.0f}%"
    return Gauge("host RAM", text, CORE_COLOURS[0], min(1, sample.host_used / sample.host_limit))


def _training_gauge(pace: Pace | None, values: Mapping[str, float]) -> Gauge:
    parts, done = [f"step {pace.step:,}"] if pace else [], 0.0
    if pace and (rate := pace.steps_per_second) is not None:
        parts.append(f"{rate:.3g} steps/s" if rate < 999 else f"{rate:,.0f} steps/s")
    if pace and pace.batch and pace.batches and pace.seconds_left is not None:
        done = min(1, pace.batch / pace.batches)
        parts.append(f"about {format_seconds(pace.seconds_left)} left in this pass")
    parts += [f"{name} {value:.4g}" for name, value in values.items()][:_MOST_VALUES]
    return Gauge("training", " · ".join(parts), CORE_COLOURS[2], done)


def _as_text(gauge: Gauge) -> str:
    filled = round(gauge.used * _TEXT_BAR)
    return f"{gauge.name:<9}{'█' * filled}{'·' * (_TEXT_BAR - filled)} {gauge.text}"
