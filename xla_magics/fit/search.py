"""Choose the next batch to judge, so that a few traces find the largest that fits.

Throughout, `step` is what a batch must be a multiple of, for the cores to split it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xla_magics.fit.result import Candidate

# Powers of two and the halves between them: from 16 up, they fill the TPU's tiles of 8.
SENSIBLE_BATCHES = sorted({size << power for size in (1, 3) for power in range(25)})
MOST_BATCH = 2**24
# The most times the best batch that the next may be. A line through two tiny batches says little,
# and a batch takes host RAM.
_LONGEST_LEAP = 64
# Accumulating this many batches or more, of any size, comes within 5% of the global batch.
_LONG_GROUP = 10
_TILE_ROWS = 8


class _Point(NamedTuple):
    batch: int
    needed: int
    fixed: int  # the weights and the optimizer's state, which a batch of 0 would need too


def batch_of(candidate: Candidate) -> int:
    """Return the candidate's batch, or 0 if it has none, so that candidates can be compared."""
    return candidate.batch or 0


def best_of(tried: Sequence[Candidate], step: int = 1) -> int | None:
    """Return the largest batch that fitted within the margin."""
    fitting = (batch_of(each) for each in tried if each.within_margin)
    return max((batch for batch in fitting if batch % step == 0), default=None)


def first_failure(tried: Sequence[Candidate], step: int = 1) -> Candidate | None:
    """Return the smallest batch above the best that did not fit, or could not be judged."""
    best = best_of(tried, step) or 0
    failed = (each for each in tried if not each.within_margin and batch_of(each) > best)
    return min(failed, key=batch_of, default=None)


def divisions(batch: int, accumulation: int, step: int) -> list[int]:
    """Return the smaller batches that advice may offer in place of `batch`, up to half of it.

    They are those from which accumulation restores the samples of an update exactly, and a few
    that fill the gaps between those.
    """
    per_update = batch * accumulation
    largest = batch // 2
    exact = [size for size in range(step, largest + 1, step) if per_update % size == 0]
    sizes = set(exact)
    # Where the divisors are far apart, as a prime's are, a power of two stands in.
    for power in range((largest // step).bit_length()):
        size = step << power
        if not any(size / 2 <= divisor <= size for divisor in exact):
            sizes.add(size)
    # A divisor's 5/4 and 6/4 serve too, if they fill whole tiles and restore the batch nearly.
    for divisor in exact:
        for quarters in (5, 6):
            size, remainder = divmod(divisor * quarters, 4)
            fills_tiles = not remainder and size % (_TILE_ROWS * step) == 0
            if fills_tiles and round(per_update / size) >= _LONG_GROUP:
                sizes.add(size)
    return sorted(size for size in sizes if size <= largest)


def next_batch(
    tried: Sequence[Candidate], limit: int, step: int = 1, among: Sequence[int] | None = None
) -> int | None:
    """Return the batch to judge next, or None once the one next above the best has failed.

    `limit` is the capacity less the margin. `among` lists the batches to choose from, the smallest
    first, in place of the sensible ones.
    """
    best = best_of(tried, step) or 0
    failure = first_failure(tried, step)
    ceiling = batch_of(failure) if failure else MOST_BATCH + 1
    if among is None:
        among = [size * step for size in SENSIBLE_BATCHES]
    choices = [size for size in among if best < size < ceiling]
    if not choices:
        return None
    guess = _predict(tried, limit) or math.inf
    if best:
        guess = min(guess, _LONGEST_LEAP * best)
    if failure and guess >= ceiling:
        # What failed gave no figure, or none that the line agrees with, so bisect.
        return choices[len(choices) // 2]
    return max((batch for batch in choices if batch <= guess), default=choices[0])


def _predict(tried: Sequence[Candidate], limit: int) -> float | None:
    """Return the batch at which a line through the two needs nearest to `limit` reaches it."""
    points = [
        _Point(
            batch=each.batch,
            needed=each.at_worst_bytes or each.needed_bytes,
            fixed=each.split.weights + each.split.optimizer,
        )
        for each in tried
        if each.batch and each.needed_bytes and each.split
    ]
    if not points:
        return None
    points.sort(key=lambda point: abs(point.needed - limit))
    nearest = points[0]
    # Without a second point that makes the line rise, it starts from a batch of 0.
    other = nearest._replace(batch=0, needed=nearest.fixed)
    if len(points) > 1:
        second = points[1]
        if (second.needed - nearest.needed) * (second.batch - nearest.batch) > 0:
            other = second
    bytes_per_sample = max(1.0, (nearest.needed - other.needed) / (nearest.batch - other.batch))
    return max(1.0, nearest.batch + (limit - nearest.needed) / bytes_per_sample)
