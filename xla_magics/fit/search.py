"""Choose the next batch to judge, so that a few traces find the largest that fits."""

import math
from collections.abc import Sequence

from xla_magics.fit.result import Candidate

# Powers of two and the halves between them: from 16 up, they fill the TPU's tiles of 8.
SENSIBLE_BATCHES = sorted({size << power for size in (1, 3) for power in range(25)})
MOST_BATCH = 2**24
_LONGEST_LEAP = 64  # a line through two tiny batches says little, and a batch takes host RAM
_LONG_GROUP = 10  # so many batches of any size come within 5% of the global batch


def best_of(tried: Sequence[Candidate], step: int = 1) -> int | None:
    fitting = (each.batch or 0 for each in tried if each.within_margin)
    return max((batch for batch in fitting if batch % step == 0), default=None)


def first_failure(tried: Sequence[Candidate], step: int = 1) -> Candidate | None:
    """The smallest batch above the best that did not fit, or could not be judged."""
    best = best_of(tried, step) or 0
    failed = (each for each in tried if not each.within_margin and (each.batch or 0) > best)
    return min(failed, key=lambda each: each.batch or 0, default=None)


def divisions(batch: int, steps: int, step: int) -> list[int]:
    """Up to half of `batch`: those that accumulation restores exactly, and some in their gaps."""
    exact = [size for size in range(step, batch // 2 + 1, step) if batch * steps % size == 0]
    powers = (step << power for power in range((batch // 2 // step).bit_length()))
    in_wide_gaps = (p for p in powers if not any(p / 2 <= d <= p for d in exact))
    between = (
        size * part // 4 for size in exact for part in (5, 6) if size * part % (32 * step) == 0
    )
    near = (size for size in between if round(batch * steps / size) >= _LONG_GROUP)
    return sorted(size for size in {*exact, *in_wide_gaps, *near} if size <= batch // 2)


def next_batch(
    tried: Sequence[Candidate], limit: int, step: int = 1, among: Sequence[int] | None = None
) -> int | None:
    """None once the batch next above the best has failed. `limit` is the capacity less the margin.

    Every batch is a multiple of `step`.
    """
    best, failure = best_of(tried, step) or 0, first_failure(tried, step)
    ceiling = (failure and failure.batch) or MOST_BATCH + 1
    among = [size * step for size in SENSIBLE_BATCHES] if among is None else among
    choices = [size for size in among if best < size < ceiling]
    if not choices:
        return None
    guess = min(_predict(tried, limit) or math.inf, _LONGEST_LEAP * best or math.inf)
    if (
        failure and guess >= ceiling
    ):  # what failed gave no figure, or none that the line agrees with
        return choices[len(choices) // 2]
    return max((batch for batch in choices if batch <= guess), default=choices[0])


def _predict(tried: Sequence[Candidate], limit: int) -> float | None:
    """Where a line through the two points nearest to the limit reaches it."""
    points = [
        (each.batch, each.at_worst_bytes or each.needed_bytes, each.split)
        for each in tried
        if each.batch and each.needed_bytes and each.split
    ]
    if not points:
        return None
    points.sort(key=lambda point: abs(point[1] - limit))
    batch, needed, split = points[0]
    other_batch, other_needed = 0, split.weights + split.optimizer
    if len(points) > 1 and (points[1][1] - needed) * (points[1][0] - batch) > 0:
        other_batch, other_needed, _ = points[1]
    slope = max(1.0, (needed - other_needed) / (batch - other_batch))
    return max(1.0, batch + (limit - needed) / slope)
