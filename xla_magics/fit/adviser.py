"""Trace and size the changes that might cure a real out-of-memory error.

Advice is traced exactly as it is printed. So a line that does not run, or a setting that the loop
ignores, never gets a figure.
"""

from dataclasses import replace
from typing import Any

from xla_magics.base.figures import format_bytes
from xla_magics.diagnose.batch_memory import keep_global_batch, temporaries_in
from xla_magics.diagnose.facts import RunFacts, SizedAdvice, SizedChange, Spelling
from xla_magics.diagnose.model import Report
from xla_magics.errors import XlaMagicsError
from xla_magics.fit import search
from xla_magics.fit.judge import Judge
from xla_magics.fit.request import Request, Trial
from xla_magics.fit.result import Candidate
from xla_magics.fit.trace_jobs import LONGEST_GROUP, Remedy
from xla_magics.fit.trace_records import FLOAT32
from xla_magics.source.named_variable import Variable

_ACCUMULATE_FLAG = "`--accumulate`"
# A change that does not fit alone is still offered if it saves this share of the need.
_LEAST_SAVING = 0.1
# Memory that the trace does not account for is mentioned above this share of the capacity.
_NOTABLE_UNSEEN = 0.1
# If the chip needed more times our temporaries than this, and nothing cures it, the trace has not
# seen what failed.
_MOST_SCALE = 4
_SIZE_MULTIPLE = 32  # a smaller image side or sequence length is rounded down to a multiple of it


def with_spellings(request: Request, facts: RunFacts) -> Request:
    """Return the request with a variable for each number that the advice may change."""
    batch = facts.batch_spelling
    others = [
        each
        for each in (facts.accumulation_spelling, facts.size_spelling)
        if each and each != batch
    ]
    return replace(
        request,
        batch=Variable.parse(_variable_name(batch)) if batch else None,
        trials=tuple(Trial(Variable.parse(_variable_name(each)), values=()) for each in others),
        literals={_variable_name(each): each for each in (batch, *others) if each and each.number},
        trains=facts.trains,
    )


def _variable_name(spelling: Spelling) -> str:
    """Return the user's name for a number, or make one up for a number written in a line."""
    if spelling.number or not spelling.name:
        return f"tpu_fit_{spelling.value}_at_{spelling.number}_{spelling.spans[0][0]}"
    return spelling.name


class Adviser:
    """Sizes a smaller batch, and then the other changes, for a step that ran out of memory.

    Each figure is added to `facts` as soon as `run` has it. Another thread may read `facts`.
    """

    def __init__(self, judge: Judge, request: Request, report: Report, facts: RunFacts) -> None:
        self._judge = judge
        self._request = request
        self._report = report
        self.facts = facts
        self._scale = 1.0  # the chip's temporaries, divided by our estimate of them
        self._unseen_bytes = 0  # what the core must have held beyond all that the trace shows
        self._flag_refusal: str | None = None  # why `--accumulate` cannot be used

    def run(self) -> None:
        judge = self._judge
        unsized_facts = self.facts
        judge.start()
        self._written = self._calibrate(judge.judge(judge.batch, {}))
        base = self._search_batch() if judge.batch else self._written
        # Where a smaller batch is enough, the other changes are alternatives. Else they add to it.
        self._size_other_changes(self._written if base.within_margin else base)
        changes = self._sized.changes.values()
        if self._scale > _MOST_SCALE and not any(change.fits for change in changes):
            self.facts = unsized_facts
            raise XlaMagicsError("The trace needs far less than the chip asked for.")

    @property
    def _sized(self) -> SizedAdvice:
        assert self.facts.sized
        return self.facts.sized

    def _update_sized(self, **fields: Any) -> None:
        self.facts = replace(self.facts, sized=replace(self._sized, **fields))

    def _add_remark(self, remark: str) -> None:
        self._update_sized(remarks=(*self._sized.remarks, remark))

    def _calibrate(self, written: Candidate) -> Candidate:
        """Correct our figures so that the failed step needs what the chip said, and does not fit.

        Returns the cell as written, with the correction.
        """
        report = self._report
        capture = self._judge.written
        capacity = self._request.target.capacity_bytes
        if not report.is_estimate and written.split and written.split.temporaries:
            estimated = written.split.temporaries
            self._scale = (temporaries_in(report) or estimated) / estimated
        room = report.contiguous_bytes or report.free_bytes
        shortfall = (report.requested_bytes or 0) - room if room else 0
        least_need = capacity + max(1, shortfall)
        self._unseen_bytes = max(0, least_need - (self._corrected(written).needed_bytes or 0))
        self.facts = replace(
            self.facts,
            framework=capture.framework if self.facts.trains else self.facts.framework,
            accumulation=capture.accumulation,
            has_batch_norm=capture.has_batch_norm,
            sized=SizedAdvice(is_scaled=self._scale != 1),
        )
        if self._unseen_bytes > _NOTABLE_UNSEEN * capacity:
            self._add_remark(
                f"The core held {format_bytes(self._unseen_bytes)} (estimate) that the cell's own "
                "code does not account for. Each figure includes it."
            )
        return self._corrected(written)

    def _corrected(self, judged: Candidate) -> Candidate:
        """Return the verdict with the correction that `_calibrate` found.

        Only the temporaries are scaled, since the rest is not estimated but counted from shapes.
        """
        if not (judged.needed_bytes and judged.split and judged.at_worst_bytes):
            return judged
        more = round((judged.split.temporaries or 0) * (self._scale - 1)) + self._unseen_bytes
        needed = judged.needed_bytes + more
        at_worst = round(needed * judged.at_worst_bytes / judged.needed_bytes)
        fits = at_worst <= self._request.target.capacity_bytes and needed <= self._request.limit
        return replace(judged, needed_bytes=needed, at_worst_bytes=at_worst, within_margin=fits)

    def _search_batch(self) -> Candidate:
        """Return the largest batch that fits and keeps the global one, or else the smallest."""
        judge = self._judge
        assert judge.batch
        tried = [self._written]
        choices = search.divisions(judge.batch, judge.written.accumulation, judge.batch_step)
        while batch := search.next_batch(tried, self._request.limit, judge.batch_step, choices):
            latest = self._judge_change(batch)
            tried.append(latest)
            if latest.problem or not judge.changes_inputs(latest):
                problem = latest.problem.partition("\n")[0] or "It changes no shape in the step."
                self._add_remark(f"A batch of {batch} could not be sized. {problem}")
                return max(tried, key=lambda each: (each.within_margin, each.batch))
            if latest.within_margin or batch == choices[0]:
                self._record("batch", self._written, latest, batch, accumulates=self._accumulates)
        fitting = [each for each in tried if each.within_margin]
        if not fitting:
            return min(tried, key=search.batch_of)
        best = max(fitting, key=search.batch_of)
        for phase in best.phases:
            if phase.fits is False and phase.trains != self.facts.trains:
                need = format_bytes(phase.needed_bytes or 0)
                self._add_remark(
                    f"The {phase.name} would still need {need} (estimate): cut its batch."
                )
        return best

    @property
    def _accumulates(self) -> bool:
        """Whether the advice can keep the global batch, by the loop's setting or by our flag."""
        if not self.facts.trains:
            return False
        if self.facts.accumulation_setting:
            return True
        is_plain_loop = self.facts.framework == "torch_xla"
        accumulates_by_itself = self._judge.written.accumulation != self._request.flags.accumulate
        return is_plain_loop and not accumulates_by_itself and not self._flag_refusal

    def _judge_change(
        self,
        batch: int | None,
        values: dict[str, int] | None = None,
        autocast: bool = False,
        remedy: Remedy | None = None,
    ) -> Candidate:
        """Judge a change, with the accumulation that keeps the global batch.

        If the trace shows that this way of accumulating does not work, it is given up, and the
        change is judged again.
        """
        judge = self._judge
        written_steps = judge.written.accumulation
        changed = dict(values or {})
        steps_by_flag = steps_by_setting = None
        if batch and judge.batch and batch != judge.batch and self._accumulates:
            steps, _ = keep_global_batch(judge.batch, written_steps, batch, 1)
            if setting := self.facts.accumulation_setting:
                steps_by_setting = min(steps, LONGEST_GROUP)
                changed[_variable_name(setting)] = steps_by_setting
            else:
                steps_by_flag = steps
        judged = judge.judge(batch, changed, autocast, accumulate=steps_by_flag, remedy=remedy)
        if steps_by_flag and (refusal := self._flag_refusal_in(judged)):
            self._flag_refusal = refusal
            self._add_remark(f"{refusal}.")
            return self._judge_change(batch, values, autocast, remedy)
        has_new_setting = steps_by_setting not in (None, written_steps) and not judged.problem
        if has_new_setting and judge.capture_of(judged).accumulation == written_steps:
            self.facts = replace(self.facts, accumulation_spelling=None)  # the loop ignores it
            return self._judge_change(batch, values, autocast, remedy)
        return self._corrected(judged)

    def _flag_refusal_in(self, judged: Candidate) -> str | None:
        """Return the sentence with which `--accumulate` ended the candidate's trace, if it did."""
        endings = (judged.problem,) if judged.problem else self._judge.capture_of(judged).ended
        for ending in endings:
            if _ACCUMULATE_FLAG in ending:
                return ending[ending.index(_ACCUMULATE_FLAG) :].partition(". ")[0]
        return None

    def _size_other_changes(self, base: Candidate) -> None:
        """Size each change other than the batch, one at a time, on top of `base`."""
        capture = self._judge.written
        if self.facts.trains and capture.framework == "torch_xla":
            # This one is sized at the written batch: an accumulation would keep its sums instead.
            judged = self._judge_change(self._written.batch, remedy="gradients")
            self._record("gradients", self._written, judged)
        if capture.precision == FLOAT32:
            self._record("precision", base, self._judge_change(base.batch, autocast=True))
        if self.facts.trains:
            judged = self._judge_change(base.batch, remedy="checkpointing")
            self._record("checkpointing", base, judged)
        size = self.facts.size_spelling
        if size and size != self.facts.batch_spelling:
            three_quarters = size.value * 3 // 4
            smaller = three_quarters - three_quarters % _SIZE_MULTIPLE
            if smaller:
                judged = self._judge_change(base.batch, {_variable_name(size): smaller})
                self._record("size", base, judged, smaller)

    def _record(
        self, action: str, base: Candidate, judged: Candidate, value: int = 0, **more: bool
    ) -> None:
        """Add a change's figure to `facts`. Its saving is measured against `base`."""
        needed = judged.needed_bytes or 0
        fits = judged.within_margin
        saves = 0 < needed <= (1 - _LEAST_SAVING) * (base.needed_bytes or 0)
        code = "" if judged.problem else self._judge.capture_of(judged).remedy
        change = SizedChange(needed, fits, fits or saves, value, code, **more)
        self._update_sized(changes=self._sized.changes | {action: change})
