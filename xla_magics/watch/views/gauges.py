"""Shows the latest sample as a bar for each core and one for the host, in HTML and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xla_magics.base.display.chart_style import CORE_COLOURS, core_colour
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
_TEXT_BAR = 20  # characters
_MOST_VALUES = 8  # of those that were logged
_RECENT_SAMPLES = 60  # a core keeps its gauge until it has been silent for this many


@dataclass(frozen=True)
class Gauge:
    """One labelled bar. `used`, `peak` and `temporaries` are shares of its length."""

    name: str
    text: str
    colour: str
    used: float = 0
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
    """Return the gauges of the newest sample, followed by any warnings and findings.

    `known` has the runs' estimated temporaries, and `values` the last value of each logged name.
    """
    temporaries = samples[-1].temporaries(known or {})
    caption = _caption(samples[-1], temporaries, why_no_readings)
    cores = _core_gauges(samples, temporaries[0] if temporaries else 0)
    wide = _wide_gauges(samples, values or {})
    warnings = [text for text in (host_warning(list(samples)), *remarks) if text]
    lines = [caption, *map(_as_text, [*cores, *wide]), *warnings]
    html = render(
        "watch/views/gauges.html", caption=caption, cores=cores, wide=wide, warnings=warnings
    )
    return Rendered("\n".join(lines), html + render("watch/views/findings.html", findings=findings))


def _caption(
    sample: Sample, temporaries: tuple[int, str] | None, why_no_readings: str | None
) -> str:
    """Return the sentence that says what the cores' figures are, or why there are none."""
    source = next((memory.source for memory in sample.cores.values()), None)
    if source is None:
        return why_no_readings or _NOT_STARTED
    caption = _CAPTIONS[source]
    if temporaries:
        size, target = temporaries
        caption += f" Grey: {format_bytes(size)} of temporaries (estimate, for a {target})."
    return caption


def _core_gauges(samples: Sequence[Sample], temporaries: int) -> list[Gauge]:
    readings = samples[-1].cores
    ranks = sorted({rank for sample in samples[-_RECENT_SAMPLES:] for rank in sample.cores})
    heights = (max(memory.peak or 0, memory.used + temporaries) for memory in readings.values())
    largest = max(heights, default=0)
    return [_core_gauge(rank, readings.get(rank), largest, temporaries) for rank in ranks]


def _wide_gauges(samples: Sequence[Sample], values: Mapping[str, float]) -> list[Gauge]:
    """Return the gauges that take a whole row: the duty cycle, the host and the training."""
    gauges = []
    duty = samples[-1].duty_percent
    if duty is not None:
        text = f"{duty:.0f}% of the time (measured duty cycle)"
        gauges.append(Gauge("TPU busy", text, CORE_COLOURS[1], used=min(1, duty / 100)))
    gauges.append(_host_gauge(samples[-1]))
    latest_pace = next((sample.pace for sample in reversed(samples) if sample.pace), None)
    if latest_pace or values:
        gauges.append(_training_gauge(latest_pace, values))
    return gauges


def _core_gauge(rank: int, memory: DeviceMemory | None, largest: int, temporaries: int) -> Gauge:
    """Return one core's gauge. A full bar is its limit, or the `largest` figure if it has none."""
    name = f"core {rank}"
    colour = core_colour(rank)
    if memory is None:
        return Gauge(name, "no reading", colour)
    text = format_bytes(memory.used)
    if memory.limit:
        text += f" of {format_bytes(memory.limit)}"
    if memory.peak is not None:
        text += f", peak {format_bytes(memory.peak)}"
    whole = memory.limit or max(largest, 1)
    used = min(1, memory.used / whole)
    peak = min(1, (memory.peak or 0) / whole)
    return Gauge(
        name, text, colour, used=used, peak=peak, temporaries=min(1 - used, temporaries / whole)
    )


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
    """Return the gauge of the pace and the logged values. Its bar is the loader's pass."""
    parts = [f"step {pace.step:,}"] if pace else []
    done = 0.0
    if pace and pace.steps_per_second is not None:
        rate = pace.steps_per_second
        parts.append(f"{rate:.3g} steps/s" if rate < 999 else f"{rate:,.0f} steps/s")
    if pace and pace.batch and pace.batches and pace.seconds_left is not None:
        done = min(1, pace.batch / pace.batches)
        parts.append(f"about {format_seconds(pace.seconds_left)} left in this pass")
    parts += [f"{name} {value:.4g}" for name, value in values.items()][:_MOST_VALUES]
    return Gauge("training", " · ".join(parts), CORE_COLOURS[2], done)


def _as_text(gauge: Gauge) -> str:
    filled = round(gauge.used * _TEXT_BAR)
    return f"{gauge.name:<9}{'█' * filled}{'·' * (_TEXT_BAR - filled)} {gauge.text}"
