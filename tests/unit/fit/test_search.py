"""The search, against memory curves of every slope."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xla_magics.fit import search
from xla_magics.fit.result import Candidate, Split

LIMIT = 16 * 10**9


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    start=st.sampled_from([1, 8, 20, 64, 100, 512]),
    largest=st.integers(1, 400_000),
    fixed=st.integers(0, LIMIT // 2),
    bend=st.sampled_from([0.4, 1, 2]),
    step=st.sampled_from([1, 8]),
)
def test_a_search_ends_below_a_batch_that_was_seen_to_fail(start, largest, fixed, bend, step):
    def judge(batch):
        needed = fixed + (LIMIT - fixed) * (batch / (largest + 0.5)) ** bend
        split = Split(fixed, 0, 0, needed - fixed, 0)
        fits = needed <= LIMIT
        return Candidate("", batch, fits=fits, within_margin=fits, needed_bytes=needed, split=split)

    tried = [judge(start)]
    while batch := search.next_batch(tried, LIMIT, step):
        assert batch % step == 0
        tried.append(judge(batch))
    best = search.best_of(tried, step) or 0
    following = min(b * step for b in search.SENSIBLE_BATCHES if b * step > best)
    assert best <= largest < search.first_failure(tried, step).batch <= following
    assert len(tried) <= (6 if bend == 1 else 12)


@pytest.mark.parametrize(
    ("batch", "steps", "step", "expected"),
    [
        (96, 1, 1, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48]),
        (256, 1, 1, [1, 2, 4, 8, 16, 24, 32, 64, 128]),
        (37, 1, 1, [1, 4, 8, 16]),
        (9, 2, 1, [1, 2, 3]),
        (80, 1, 8, [8, 16, 40]),
        (8, 1, 8, []),
    ],
)
def test_advice_tries_the_batches_that_accumulation_restores(batch, steps, step, expected):
    assert search.divisions(batch, steps, step) == expected
