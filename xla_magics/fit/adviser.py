"""Trace and size the changes that might cure an OOM, each as it would be pasted."""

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
from xla_magics.fit.trace_jobs import LONGEST_GROUP
from xla_magics.fit.trace_records import FLOAT32
from xla_magics.source.named_variable import Variable

_FLAG = "`--accumulate`"
_LEAST_SAVING = 0.1  # that is worth a change which does not fit alone
_MOST_SCALE = 4  # beyond it, a trace that finds no cure has not seen what failed


def with_spellings(request: Request, facts: RunFacts) -> Request:
    """It can then change each number that the advice may change."""
    spellings = filter(None, (facts.accumulation_spelling, facts.size_spelling))
    others = [each for each in spellings if each != facts.batch_spelling]
    batch = Variable.parse(_variable(facts.batch_spelling)) if facts.batch_spelling else None
    return replace(
        request,
        batch=batch,
        trials=tuple(Trial(Variable.parse(_variable(each)), ()) for each in others),
        literals={
            _variable(each): each
            for each in (facts.batch_spelling, *others)
            if each and each.number
        },
        trains=facts.trains,
    )


def _variable(spelling: Spelling) -> str:
    if spelling.number or not spelling.name:
        return f"tpu_fit_{spelling.value}_at_{spelling.number}_{spelling.spans[0][0]}"
    return spelling.name


class Adviser:
    """`facts` grows while `run` works, and can be read from another thread."""

    def __init__(self, judge: Judge, request: Request, report: Report, facts: RunFacts) -> None:
        self._judge, self._request, self._report, self.facts = judge, request, report, facts
        self._scale, self._unseen = 1.0, 0
        self._refusal: str | None = None  # why the flag cannot be used

    def run(self) -> None:
        judge, unsized = self._judge, self.facts
        judge.start()
        self._written = self._calibrate(judge.judge(judge.batch, {}))
        base = self._search() if judge.batch else self._written
        self._try_the_rest(self._written if base.within_margin else base)
        changes = self._sized.changes.values()
        if self._scale > _MOST_SCALE and not any(change.fits for change in changes):
            self.facts = unsized
            raise XlaMagicsError("The trace needs far less than the chip asked for.")

    @property
    def _sized(self) -> SizedAdvice:
        assert self.facts.sized
        return self.facts.sized

    def _update(self, *remarks: str, **values: Any) -> None:
        sized = replace(self._sized, remarks=(*self._sized.remarks, *remarks), **values)
        self.facts = replace(self.facts, sized=sized)

    def _calibrate(self, written: Candidate) -> Candidate:
        """So that the step which failed needs what the chip said, and does not fit."""
        report, capture = self._report, self._judge.written
        capacity, ours = self._request.target.capacity_bytes, written.split
        if not report.is_estimate and ours and ours.temporaries:
            self._scale = (temporaries_in(report) or ours.temporaries) / ours.temporaries
        room = report.contiguous_bytes or report.free_bytes
        short = (report.requested_bytes or 0) - room if room else 0
        self._unseen = max(0, capacity + max(1, short) - (self._scaled(written).needed_bytes or 0))
        written = self._scaled(written)
        self.facts = replace(
            self.facts,
            framework=capture.framework if self.facts.trains else self.facts.framework,
            accumulation=capture.accumulation,
            has_batch_norm=capture.has_batch_norm,
            sized=SizedAdvice(is_scaled=self._scale != 1),
        )
        if self._unseen > _LEAST_SAVING * capacity:
            self._update(
                f"The core held {format_bytes(self._unseen)} (estimate) that the cell's own code "
                "does not account for. Each figure includes it."
            )
        return written

    def _scaled(self, judged: Candidate) -> Candidate:
        """Only the temporaries are estimated: the rest is counted from shapes."""
        if not (judged.needed_bytes and judged.split and judged.at_worst_bytes):
            return judged
        more = round((judged.split.temporaries or 0) * (self._scale - 1)) + self._unseen
        needed = judged.needed_bytes + more
        at_worst = round(needed * judged.at_worst_bytes / judged.needed_bytes)
        fits = at_worst <= self._request.target.capacity_bytes and needed <= self._request.limit
        return replace(judged, needed_bytes=needed, at_worst_bytes=at_worst, within_margin=fits)

    def _search(self) -> Candidate:
        """The largest batch that fits and keeps the global one; failing that, the smallest."""
        judge, tried = self._judge, [self._written]
        assert judge.batch
        choices = search.divisions(judge.batch, judge.written.accumulation, judge.batch_step)
        while batch := search.next_batch(tried, self._request.limit, judge.batch_step, choices):
            tried.append(latest := self._at(batch))
            if latest.problem or not judge.changes_inputs(latest):
                problem = latest.problem.partition("\n")[0] or "It changes no shape in the step."
                self._update(f"A batch of {batch} could not be sized. {problem}")
                return max(tried, key=lambda each: (each.within_margin, each.batch))
            if latest.within_margin or batch == choices[0]:
                self._record("batch", self._written, latest, batch, accumulates=self._accumulates)
        best = max(tried, key=lambda c: (c.batch or 0) if c.within_margin else -(c.batch or 0))
        for phase in best.phases if best.within_margin else ():
            if phase.fits is False and phase.trains != self.facts.trains:
                need = format_bytes(phase.needed_bytes or 0)
                self._update(f"The {phase.name} would still need {need} (estimate): cut its batch.")
        return best

    @property
    def _accumulates(self) -> bool:
        is_plain = self.facts.framework == "torch_xla"
        takes_flag = is_plain and self._judge.written.accumulation == self._request.flags.accumulate
        return self.facts.trains and bool(
            self.facts.accumulation_setting or (takes_flag and not self._refusal)
        )

    def _at(
        self, batch: int | None, values: dict[str, int] | None = None, **more: Any
    ) -> Candidate:
        """With the accumulation that keeps the global batch."""
        judge, changed, flag, group = self._judge, dict(values or {}), None, None
        if batch and judge.batch and batch != judge.batch and self._accumulates:
            steps, _ = keep_global_batch(judge.batch, judge.written.accumulation, batch, 1)
            if setting := self.facts.accumulation_setting:
                changed[_variable(setting)] = group = min(steps, LONGEST_GROUP)
            else:
                flag = steps
        judged = judge.judge(batch, changed, accumulate=flag, **more)
        ends = (judged.problem,) if judged.problem else judge.capture_of(judged).ended
        if flag and (refusal := next((each for each in ends if _FLAG in each), None)):
            self._refusal = refusal[refusal.index(_FLAG) :].partition(". ")[0]
            self._update(f"{self._refusal}.")
            return self._at(batch, values, **more)
        is_changed = group not in (None, judge.written.accumulation) and not judged.problem
        if is_changed and judge.capture_of(judged).accumulation == judge.written.accumulation:
            self.facts = replace(self.facts, accumulation_spelling=None)  # the loop ignores it
            return self._at(batch, values, **more)
        return self._scaled(judged)

    def _try_the_rest(self, base: Candidate) -> None:
        capture, size = self._judge.written, self.facts.size_spelling
        if self.facts.trains and capture.framework == "torch_xla":
            # At the written batch: an accumulation would keep its sums instead.
            self._record(
                "gradients", self._written, self._at(self._written.batch, remedy="gradients")
            )
        if capture.precision == FLOAT32:
            self._record("precision", base, self._at(base.batch, autocast=True))
        if self.facts.trains:
            self._record("checkpointing", base, self._at(base.batch, remedy="checkpointing"))
        if size and size != self.facts.batch_spelling and (smaller := size.value * 3 // 128 * 32):
            self._record("size", base, self._at(base.batch, {_variable(size): smaller}), smaller)

    def _record(
        self, action: str, base: Candidate, judged: Candidate, value: int = 0, **more: bool
    ) -> None:
        needed, fits = judged.needed_bytes or 0, judged.within_margin
        saves = 0 < needed <= (1 - _LEAST_SAVING) * (base.needed_bytes or 0)
        code = "" if judged.problem else self._judge.capture_of(judged).remedy
        change = SizedChange(needed, fits, fits or saves, value, code, **more)
        self._update(changes=self._sized.changes | {action: change})
