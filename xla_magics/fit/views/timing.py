"""Puts a step's time into words: the forecast, what sets the pace, and what is left out."""

from typing import NamedTuple

from xla_magics.base.figures import format_seconds, join_words, plural
from xla_magics.fit.hlo.roofline import RANGE
from xla_magics.fit.result import FitResult, Timing
from xla_magics.fit.views.modules import group_modules

_MOST_PARTS = 4  # of the chip's time that get a row
_LEAST_PART_SHARE = 0.01  # of the chip's time
_LEAST_READ_SHARE = 0.05  # of a step's time, for reads from the device to be mentioned
_MEASURED = "measured on this machine"
_LEFT_OUT = "compiling", "uploads", "validation", "later changes to the step"
_WHAT_SETS_THE_PACE = {
    "chip": "The chip sets the pace.",
    "tracing": "The host's tracing sets the pace, and does not grow with the batch.",
    "loading": "Loading sets the pace: give the DataLoader more `num_workers`, or less to do.",
}


class TimingWords(NamedTuple):
    """The report's section on time, ready to be laid out as text or as HTML."""

    forecast: list[str]
    rows: list[tuple[str, str, str]]  # what, its time, and where that figure came from
    remarks: list[str]


def timing_words(result: FitResult) -> TimingWords | None:
    """Return the section on time, or None if the fit has no timing."""
    timing = result.timing
    if timing is None:
        return None
    return TimingWords(_forecast(result, timing), _rows(timing, result.target), _remarks(timing))


def _forecast(result: FitResult, timing: Timing) -> list[str]:
    """Return a sentence on the time of a step, and one on a pass over the loader if it is known."""
    conditions = []
    if len(result.candidates) > 1:
        conditions.append("as written")
    if not result.fits:
        conditions.append("if it fits")
    if timing.tracing_seconds is None:
        conditions.append("on the chip alone")
    opening = ", ".join([*conditions, "roughly"]).capitalize()
    step = f"a step of {plural(timing.samples, 'sample')}" if timing.samples else "a step"
    first = f"{opening} {_with_range(timing.seconds)} {step}"
    if rate := timing.samples_per_second:
        decimals = 0 if rate >= 10 else 2
        first += f": {_two_digits(rate):,.{decimals}f} samples a second"
    forecast = [f"{first}."]
    if timing.pass_seconds and timing.steps_in_a_pass:
        steps = plural(max(1, round(timing.steps_in_a_pass)), "step")
        forecast.append(f"A pass over the loader, {steps}: {_with_range(timing.pass_seconds)}.")
    return forecast


def _remarks(timing: Timing) -> list[str]:
    """Return sentences on what sets the pace, what reads cost, and what has no estimate."""
    if timing.tracing_seconds:
        remarks = [_WHAT_SETS_THE_PACE[timing.limit]]
    else:
        remarks = ["The host may be slower."]
    if timing.read_seconds > _LEAST_READ_SHARE * timing.seconds:
        cost = _rough(timing.read_seconds)
        remarks.append(f"Reading from the device, as `.item()` does, adds {cost} to a step.")
    remarks.append(f"No estimate for {join_words([*timing.uncounted, *_LEFT_OUT])}.")
    return remarks


def _rows(timing: Timing, target: str) -> list[tuple[str, str, str]]:
    """Return the rows for the chip and its largest parts, for tracing and for loading."""
    tracing = timing.tracing_seconds
    loading = timing.loading_seconds
    rows = [("chip", _rough(timing.chip_seconds), f"estimate, from a {target}'s published rates")]
    for words, share in _largest_parts(timing):
        if share >= _LEAST_PART_SHARE:
            rows.append(("", f"{share:.0%}", words))
    if tracing is None:
        rows.append(("tracing", "unknown", "too few steps were traced to measure it"))
    else:
        rows.append(("tracing", _rough(tracing), _MEASURED))
    if loading is not None:
        how = (
            f"divided among {plural(timing.workers, 'worker')}" if timing.workers else "no workers"
        )
        rows.append(("loading", _rough(loading), f"{_MEASURED}; {how}"))
    return rows


def _largest_parts(timing: Timing) -> list[tuple[str, float]]:
    """Return the labels of what takes most of the chip's time, each with its share of it."""
    groups = group_modules(timing.by_module).items()
    parts = {words: sum(timing.by_module[name] for name in names) for words, names in groups}
    parts |= {"the update": timing.update_seconds, "collectives": timing.collective_seconds}
    largest = sorted(parts.items(), key=lambda pair: -pair[1])[:_MOST_PARTS]
    return [(words, seconds / timing.chip_seconds) for words, seconds in largest]


def _with_range(seconds: float) -> str:
    """Return a rough time, followed by the range in which real steps have fallen."""
    least, most = (_rough(seconds * factor) for factor in RANGE)
    return f"{_rough(seconds)} ({least} to {most})"


def _rough(seconds: float) -> str:
    """Return a time to two significant digits, which is all that an estimate deserves."""
    if seconds < 1e-4:
        return "<0.1 ms"
    number, unit = format_seconds(seconds).split()
    return f"{_two_digits(float(number)):g} {unit}"


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
