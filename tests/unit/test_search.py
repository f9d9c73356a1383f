"""The search, against memory curves of every slope."""

from hypothesis import given, settings
from hypothesis import strategies as st

from xla_magics.fit import search
from xla_magics.fit.result import Candidate, Split

LIMIT = 16 * 10**9


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    start=st.sampled_from([1, 8, 20, 64, 100, 512]),
    largest=st.integers(1, 4000),
    fixed=st.integers(0, LIMIT // 2),
)
def test_five_compiles_find_the_largest_sensible_batch_on_a_straight_line(start, largest, fixed):
    def judge(batch):
        needed = fixed + (LIMIT - fixed) * batch / (largest + 0.5)
        split = Split(fixed, 0, 0, needed - fixed, 0)
        fits = needed <= LIMIT
        return Candidate("", batch, fits=fits, within_margin=fits, needed_bytes=needed, split=split)

    tried = [judge(start)]
    while batch := search.next_batch(tried, LIMIT):
        tried.append(judge(batch))
    assert len(tried) <= 5
    assert search.best_of(tried) >= max(b for b in search.SENSIBLE_BATCHES if b <= largest)
