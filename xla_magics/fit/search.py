"""Choose the next batch to compile, so that a few compiles find the largest that fits."""

from collections.abc import Sequence

from xla_magics.fit.result import Candidate

MAX_COMPILES = 5
LARGEST_BATCH = 8192
# Powers of two and the halves between them: from 16 up, they fill the TPU's tiles of 8.
SENSIBLE_BATCHES = sorted(
    {size * 2**power for size in (1, 3) for power in range(14)} - {12288, 24576}
)


def best_of(tried: Sequence[Candidate]) -> int | None:
    return max((each.batch or 0 for each in tried if each.within_margin), default=None)


def open_batches(tried: Sequence[Candidate]) -> list[int]:
    """Those above the best so far, and below the next one that failed."""
    best = best_of(tried) or 0
    failed = [each.batch or 0 for each in tried if not each.within_margin]
    ceiling = min((batch for batch in failed if batch > best), default=LARGEST_BATCH + 1)
    return [batch for batch in SENSIBLE_BATCHES if best < batch < ceiling]


def next_batch(tried: Sequence[Candidate], limit: int) -> int | None:
    """None when the search is over. `limit` is the capacity less the margin."""
    choices = open_batches(tried)
    remaining = MAX_COMPILES - len(tried)
    if not choices or remaining <= 0:
        return None
    best = best_of(tried)
    guess = _predict(tried, limit) or choices[len(choices) // 2]
    if best is None:
        # Every miss shows that the prediction runs high, and the last compile has to fit.
        guess /= 2 if remaining == 1 else 1.5 if len(tried) > 1 else 1
    index = max(0, sum(batch <= guess for batch in choices) - 1)
    # Near the limit the compiler recomputes, so far more can fit than a line predicts: where it
    # is possible, choose so that the remaining compiles can settle either outcome.
    reach = 2 ** (remaining - 1) - 1
    if len(choices) <= 2 * reach + 1 and (best is not None or remaining > 1):
        index = min(max(index, len(choices) - 1 - reach), reach)
    elif index == 0 and all(each.within_margin for each in tried) and len(tried) > 1:
        index = 1
    return choices[min(index, len(choices) - 1)]


def _predict(tried: Sequence[Candidate], limit: int) -> float | None:
    """Where a line through the two points nearest to the limit reaches it."""
    points = [
        (each.batch, each.needed_bytes, each.split)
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
