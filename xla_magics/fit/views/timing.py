"""A step's time in words: the forecast, what sets the pace, and what it leaves out."""

from typing import NamedTuple

from xla_magics.base.figures import format_seconds, join_words, plural
from xla_magics.fit.hlo.roofline import RANGE
from xla_magics.fit.result import FitResult, Timing
from xla_magics.fit.views.modules import group_modules

_MOST_PARTS = 4
_MEASURED = "measured on this machine"
_LEFT_OUT = "compiling", "uploads", "validation", "later changes to the step"
_LIMITS = {
    "chip": "The chip sets the pace.",
    "tracing": "The host's tracing sets the pace, and does not grow with the batch.",
    "loading": "Loading sets the pace: give the DataLoader more `num_workers`, or less to do.",
}


class TimingWords(NamedTuple):
    forecast: list[str]
    rows: list[tuple[str, str, str]]  # what, its time, and where that figure came from
    remarks: list[str]


def timing_words(result: FitResult) -> TimingWords | None:
    if (timing := result.timing) is None:
        return None
    step = f"a step of {plural(timing.samples, 'sample')}" if timing.samples else "a step"
    conditions = {
        "as written": bool(result.candidates[1:]),
        "if it fits": not result.fits,
        "on the chip alone": timing.tracing_seconds is None,
    }
    opening = ", ".join([*filter(conditions.get, conditions), "roughly"]).capitalize()
    first = f"{opening} {_about(timing.seconds)} {step}"
    if rate := timing.samples_per_second:
        first += f": {_rounded(rate):,.{0 if rate >= 10 else 2}f} samples a second"
    forecast = [f"{first}."]
    if timing.pass_seconds and timing.steps_in_a_pass:
        steps = plural(max(1, round(timing.steps_in_a_pass)), "step")
        forecast.append(f"A pass over the loader, {steps}: {_about(timing.pass_seconds)}.")
    remarks = [_LIMITS[timing.limit] if timing.tracing_seconds else "The host may be slower."]
    if timing.read_seconds > 0.05 * timing.seconds:
        cost = _rough(timing.read_seconds)
        remarks.append(f"Reading from the device, as `.item()` does, adds {cost} to a step.")
    remarks.append(f"No estimate for {join_words([*timing.uncounted, *_LEFT_OUT])}.")
    return TimingWords(forecast, _rows(timing, result.target), remarks)


def _rows(timing: Timing, target: str) -> list[tuple[str, str, str]]:
    chip, tracing, loading = timing.chip_seconds, timing.tracing_seconds, timing.loading_seconds
    rows = [("chip", _rough(chip), f"estimate, from a {target}'s published rates")]
    rows += [("", f"{share:.0%}", words) for words, share in _parts(timing) if share >= 0.01]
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


def _parts(timing: Timing) -> list[tuple[str, float]]:
    groups = group_modules(timing.by_module).items()
    parts = {words: sum(timing.by_module[name] for name in names) for words, names in groups}
    parts |= {"the update": timing.update_seconds, "collectives": timing.collective_seconds}
    largest = sorted(parts.items(), key=lambda pair: -pair[1])[:_MOST_PARTS]
    return [(words, seconds / timing.chip_seconds) for words, seconds in largest]


def _about(seconds: float) -> str:
    least, most = (_rough(seconds * factor) for factor in RANGE)
    return f"{_rough(seconds)} ({least} to {most})"


def _rough(seconds: float) -> str:
    if seconds < 1e-4:
        return "<0.1 ms"
    number, unit = format_seconds(seconds).split()
    return f"{_rounded(float(number)):g} {unit}"


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
