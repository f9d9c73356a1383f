"""The batch arithmetic: how much of the memory scales with the batch, and what will fit."""

from dataclasses import dataclass

from xla_magics.base.figures import Source
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.diagnose.model import Report
from xla_magics.diagnose.shapes import share_after_cut

# Aim this far below the limit: a report's total is a lower bound.
_TARGET_SHARE = 0.88
# Guesses at the share of a core that weights and optimizer state take, where nothing states it.
# A report's table at least shows that they are not in its total; a bare headline shows nothing.
_FIXED_SHARE_WITH_TABLE = 0.07
_FIXED_SHARE_WITHOUT_TABLE = 0.25
# Several tensors like the largest are alive at once, beside everything else.
_ONE_TENSOR_SHARE = 1 / 8
# Near the limit the compiler already recomputes to save memory, so a small cut saves little.
_LARGEST_CUT = 0.5
_MOST_LEFT = 0.6  # of the activations, where padding keeps them from shrinking with the batch


@dataclass(frozen=True)
class BatchSizing:
    """What to cut the batch to. `batch` is None when the present batch is unknown."""

    divisor: int
    batch: int | None = None
    needed_bytes: int | None = None
    source: Source | None = None  # None for a rule of thumb, with no figure behind it
    is_padded: bool = False  # the cut is deeper than the excess suggests, because of the tiling
    is_judged: bool = False  # by `%tpu_fit`, and not scaled from the failure


def fixed_bytes(report: Report, facts: RunFacts) -> int | None:
    """What a step holds at any batch: weights and optimizer state, or else all its arguments."""
    if facts.parameter_bytes:
        return facts.parameter_bytes + (facts.optimizer_bytes or 0)
    return report.argument_bytes or None


def no_batch_fits(report: Report, facts: RunFacts) -> bool:
    fixed = fixed_bytes(report, facts)
    if fixed is None or not report.capacity_bytes or any(c.fits for c in own_compiled(facts)):
        return False
    return fixed >= 0.95 * report.capacity_bytes


def own_compiled(facts: RunFacts) -> list[CompiledCandidate]:
    """The compiled candidates that are in the run's own precision."""
    precision = facts.precision or (facts.compiled[0].precision if facts.compiled else None)
    return [candidate for candidate in facts.compiled if candidate.precision == precision]


def size_batch(report: Report, facts: RunFacts, batch: int | None) -> BatchSizing | None:
    """A smaller batch that should fit, or None if there is none."""
    if batch and facts.sized and (sized := facts.sized.changes.get("batch")):
        return BatchSizing(-(-batch // sized.value), sized.value, sized.needed_bytes, "estimate")
    compiled = [c for c in own_compiled(facts) if batch is None or c.batch < batch]
    if fitting := [candidate for candidate in compiled if candidate.fits]:
        best = max(fitting, key=lambda candidate: candidate.batch)
        divisor = -(-(batch or best.batch) // best.batch)
        return BatchSizing(divisor, best.batch, best.needed_bytes, best.source, is_judged=True)
    smallest_failure = min((candidate.batch for candidate in compiled), default=batch)
    if smallest_failure == 1 or no_batch_fits(report, facts):
        return None

    share = min(_MOST_LEFT, _share_that_fits(report, facts))
    if batch is None or smallest_failure is None:
        return BatchSizing(next((d for d in (2, 4, 8, 16, 32) if 1 / d <= share), 64))
    smaller = _tidy_batch(int(min(batch * share, smallest_failure * _LARGEST_CUT)), batch)
    while (left := share_after_cut(report.allocations, batch, smaller)) > share and smaller > 1:
        smaller = _tidy_batch(smaller - 1 - smaller // 256, batch)
    if smaller % facts.batch_step:
        smaller = max(1, smaller // facts.batch_step) * facts.batch_step
        left = share_after_cut(report.allocations, batch, smaller)
        if smaller >= smallest_failure:
            return None
    split = _split(report, facts)
    needed = round(split[0] + split[1] * left) if split else None
    source: Source | None = "estimate" if split else None
    return BatchSizing(-(-batch // smaller), smaller, needed, source, left > 1.5 * smaller / batch)


def keep_global_batch(batch: int, steps: int, new_batch: int, cores: int) -> tuple[int, int]:
    """The accumulation that comes nearest to the old global batch, and the global batch then."""
    new_steps = max(1, round(batch * steps / new_batch))
    return new_steps, new_batch * new_steps * cores


def temporaries_in(report: Report) -> int | None:
    """A total with no table beside it is taken to leave the arguments out, as it may."""
    if report.program_bytes or report.form == "program":
        return report.program_bytes or report.requested_bytes
    return report.used_bytes and max(1, report.used_bytes - (report.argument_bytes or 0))


def _split(report: Report, facts: RunFacts) -> tuple[float, float] | None:
    """The bytes that stay and the bytes that scale with the batch, from a compiler's totals."""
    if report.kind != "hbm_compile" or not report.used_bytes or not report.capacity_bytes:
        return None
    fixed: float | None = fixed_bytes(report, facts)
    if fixed is None:
        share = _FIXED_SHARE_WITH_TABLE if report.program_bytes else _FIXED_SHARE_WITHOUT_TABLE
        fixed = share * report.capacity_bytes
    return fixed, temporaries_in(report) or 1


def _share_that_fits(report: Report, facts: RunFacts) -> float:
    capacity, requested = report.capacity_bytes, report.requested_bytes
    if capacity and (split := _split(report, facts)):
        return (_TARGET_SHARE * capacity - split[0]) / split[1]
    if requested and capacity and (report.form == "allocation" or requested > capacity):
        return _ONE_TENSOR_SHARE * capacity / requested
    room = report.contiguous_bytes or report.free_bytes
    if requested and room and report.form == "program":
        return _TARGET_SHARE * room / requested
    return _LARGEST_CUT


def _tidy_batch(limit: int, batch: int) -> int:
    """The largest batch up to `limit` that fills the TPU's tiles of 8 and 128.

    One that divides the old batch is worth a little room: accumulation then restores it exactly.
    """
    most = max(1, limit)
    tile = 128 if most >= 256 else 8 if most >= 8 else 1
    largest = most // tile * tile
    for smaller in range(largest, largest * 2 // 3 - 1, -tile)[:64]:
        if smaller and batch % smaller == 0:
            return smaller
    return largest
