"""The batch arithmetic: how much of the memory scales with the batch, and what will fit."""

from dataclasses import dataclass

from xla_magics.base.figures import Source
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.diagnose.model import Report
from xla_magics.diagnose.shapes import divide_rounding_up, share_after_cut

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
# The most of the activations that a cut may leave, where padding keeps them from shrinking.
_MOST_LEFT = 0.6
_FULL_SHARE = 0.95  # of a core: weights and optimizer state that take this leave room for no batch
_DIVISORS = (2, 4, 8, 16, 32, 64)  # what we may advise dividing an unknown batch by
_MOST_BATCHES_TRIED = 64  # in the search for one that divides the old batch


@dataclass(frozen=True)
class BatchSizing:
    """A smaller batch, and what it would need. With an unknown batch, only `divisor` is set."""

    divisor: int
    batch: int | None = None
    needed_bytes: int | None = None
    source: Source | None = None  # None for a rule of thumb, with no figure behind it
    is_padded: bool = False  # the cut is deeper than the excess suggests, because of the tiling
    is_judged: bool = False  # by `%tpu_fit`, and not scaled from the failure


def fixed_bytes(report: Report, facts: RunFacts) -> int | None:
    """Return what a step holds at any batch: weights and optimizer state, or else its arguments."""
    if facts.parameter_bytes:
        return facts.parameter_bytes + (facts.optimizer_bytes or 0)
    return report.argument_bytes or None


def no_batch_fits(report: Report, facts: RunFacts) -> bool:
    """Whether what a step holds at any batch fills the core by itself."""
    fixed = fixed_bytes(report, facts)
    if fixed is None or not report.capacity_bytes or any(c.fits for c in own_compiled(facts)):
        return False
    return fixed >= _FULL_SHARE * report.capacity_bytes


def own_compiled(facts: RunFacts) -> list[CompiledCandidate]:
    """Return those of a fit's candidates that are in the run's own precision."""
    precision = facts.precision or (facts.compiled[0].precision if facts.compiled else None)
    return [candidate for candidate in facts.compiled if candidate.precision == precision]


def size_batch(report: Report, facts: RunFacts, batch: int | None) -> BatchSizing | None:
    """Return a smaller batch that should fit, or None if there is none.

    The best evidence wins: a trace of the step, then a fit's candidates, then the message alone.
    """
    sized = facts.sized.changes.get("batch") if facts.sized else None
    if batch and sized:
        return BatchSizing(
            divisor=divide_rounding_up(batch, sized.value),
            batch=sized.value,
            needed_bytes=sized.needed_bytes,
            source="estimate",
        )
    compiled = [each for each in own_compiled(facts) if batch is None or each.batch < batch]
    if fitting := [candidate for candidate in compiled if candidate.fits]:
        best = max(fitting, key=lambda candidate: candidate.batch)
        return BatchSizing(
            divisor=divide_rounding_up(batch or best.batch, best.batch),
            batch=best.batch,
            needed_bytes=best.needed_bytes,
            source=best.source,
            is_judged=True,
        )
    smallest_failure = min((candidate.batch for candidate in compiled), default=batch)
    if smallest_failure == 1 or no_batch_fits(report, facts):
        return None
    share = min(_MOST_LEFT, _share_that_fits(report, facts))
    if batch is None or smallest_failure is None:
        enough = [divisor for divisor in _DIVISORS if 1 / divisor <= share]
        return BatchSizing(divisor=min(enough, default=_DIVISORS[-1]))
    return _cut_batch(report, facts, batch, smallest_failure, share)


def _cut_batch(
    report: Report, facts: RunFacts, batch: int, smallest_failure: int, share: float
) -> BatchSizing | None:
    """Return the cut that leaves this share of the activations, or None if the cores allow none."""
    smaller = _tidy_batch(int(min(batch * share, smallest_failure * _LARGEST_CUT)), batch)
    left = share_after_cut(report.allocations, batch, smaller)
    while left > share and smaller > 1:
        step_down = 1 + smaller // 256  # longer steps keep the search short for a huge batch
        smaller = _tidy_batch(smaller - step_down, batch)
        left = share_after_cut(report.allocations, batch, smaller)
    if smaller % facts.batch_step:
        smaller = max(1, smaller // facts.batch_step) * facts.batch_step
        left = share_after_cut(report.allocations, batch, smaller)
        if smaller >= smallest_failure:
            return None
    needed = None
    if parts := _fixed_and_scaling_bytes(report, facts):
        fixed, scaling = parts
        needed = round(fixed + scaling * left)
    return BatchSizing(
        divisor=divide_rounding_up(batch, smaller),
        batch=smaller,
        needed_bytes=needed,
        source=None if needed is None else "estimate",
        is_padded=left > 1.5 * smaller / batch,
    )


def keep_global_batch(batch: int, steps: int, new_batch: int, cores: int) -> tuple[int, int]:
    """Return the accumulation that best keeps the old global batch, and the new global batch."""
    new_steps = max(1, round(batch * steps / new_batch))
    return new_steps, new_batch * new_steps * cores


def temporaries_in(report: Report) -> int | None:
    """Return the bytes of a step's working memory, as far as the message tells.

    A total with no table beside it may leave the arguments out, so we take it that it does.
    """
    if report.program_bytes or report.form == "program":
        return report.program_bytes or report.requested_bytes
    if not report.used_bytes:
        return report.used_bytes
    return max(1, report.used_bytes - (report.argument_bytes or 0))


def _fixed_and_scaling_bytes(report: Report, facts: RunFacts) -> tuple[float, float] | None:
    """Return the bytes that stay and those that scale with the batch, from a compiler's totals."""
    if report.kind != "hbm_compile" or not report.used_bytes or not report.capacity_bytes:
        return None
    fixed: float | None = fixed_bytes(report, facts)
    if fixed is None:
        share = _FIXED_SHARE_WITH_TABLE if report.program_bytes else _FIXED_SHARE_WITHOUT_TABLE
        fixed = share * report.capacity_bytes
    return fixed, temporaries_in(report) or 1


def _share_that_fits(report: Report, facts: RunFacts) -> float:
    """Return the share of the step's activations that the core has room for."""
    capacity, requested = report.capacity_bytes, report.requested_bytes
    if capacity and (parts := _fixed_and_scaling_bytes(report, facts)):
        fixed, scaling = parts
        return (_TARGET_SHARE * capacity - fixed) / scaling
    if requested and capacity and (report.form == "allocation" or requested > capacity):
        return _ONE_TENSOR_SHARE * capacity / requested
    room = report.contiguous_bytes or report.free_bytes
    if requested and room and report.form == "program":
        return _TARGET_SHARE * room / requested
    return _LARGEST_CUT


def _tidy_batch(limit: int, batch: int) -> int:
    """Return the largest batch up to `limit` that fills the TPU's tiles of 8 and 128.

    One that divides the old batch is worth a little room: accumulation then restores it exactly.
    """
    most = max(1, limit)
    if most >= 256:
        tile = 128
    elif most >= 8:
        tile = 8
    else:
        tile = 1
    largest = most // tile * tile
    for smaller in range(largest, largest * 2 // 3 - 1, -tile)[:_MOST_BATCHES_TRIED]:
        if smaller and batch % smaller == 0:
            return smaller
    return largest
