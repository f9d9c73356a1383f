"""The making of a diagnosis: it reads a message, finds the cause and adds the advice."""

import operator
from collections.abc import Sequence
from dataclasses import fields, replace

from xla_magics.advice import wording
from xla_magics.advice.device_advice import device_advice
from xla_magics.advice.host_ram import host_advice
from xla_magics.advice.on_chip import on_chip_advice
from xla_magics.advice.setup_advice import setup_advice
from xla_magics.base.figures import Source
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.causes import device_cause, on_chip_cause
from xla_magics.diagnose.clean import printable
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.diagnose.host_causes import host_cause
from xla_magics.diagnose.input_text import (
    UnreadableInput,
    exception_frames,
    exception_text,
    relevant_text,
)
from xla_magics.diagnose.model import Advice, Cause, Diagnosis, Report
from xla_magics.diagnose.other_causes import other_causes
from xla_magics.diagnose.parse import parse
from xla_magics.diagnose.setup_errors import SETUP_ERRORS
from xla_magics.diagnose.shapes import infer_batch
from xla_magics.diagnose.view import DisplayableDiagnosis

_MAX_BATCH = 10**9
# The fields that a diagnosis copies from its report.
_FROM_THE_REPORT = {f.name for f in fields(Report)} & {f.name for f in fields(Diagnosis)}
_NOT_RECOGNISED = Cause(
    "none", "The text holds no out-of-memory message that we know, and no TPU setup error."
)


def explain(
    source: str | bytes | BaseException,
    batch: int | None = None,
    facts: RunFacts | None = None,
    *,
    label: str | None = None,
) -> Diagnosis:
    """Diagnose an error message, a log or an exception.

    `batch` is the per-core batch that failed, `facts` is what the run knows, and `label` is
    shown above the result. Raises UnreadableInput, a ValueError, for input that is empty, binary
    or too large.
    """
    report, message = read_error(source)
    return diagnose(report, message, batch, facts, label)


def read_error(source: str | bytes | BaseException) -> tuple[Report, str]:
    """Return what an error says, and the part of its text that says it."""
    if isinstance(source, BaseException):
        text = relevant_text(exception_text(source))
        frames = exception_frames(source)
    elif isinstance(source, str | bytes):
        text = relevant_text(source)
        frames = ""
    else:
        raise TypeError(f"Expected text, bytes or an exception, not {type(source).__name__}.")
    return parse(text, frames), printable(text)


def revise(
    diagnosis: Diagnosis,
    *,
    batch: int | None = None,
    compiled: Sequence[CompiledCandidate] = (),
    label: str | None = None,
) -> Diagnosis:
    """Return the same failure, diagnosed again with what has been learnt since."""
    facts = diagnosis.facts
    if compiled:
        facts = facts or RunFacts()
        latest = {(c.batch, c.precision): c for c in (*facts.compiled, *compiled)}
        facts = replace(facts, compiled=tuple(latest.values()), sized=None)
    if facts and batch not in (None, diagnosis.batch):
        facts = replace(facts, sized=None)  # it was traced with the other batch
    if batch is None and not diagnosis.batch_inferred:
        batch = diagnosis.batch
    return diagnose(diagnosis.report, diagnosis.message, batch, facts, label or diagnosis.label)


def diagnose(
    report: Report,
    message: str,
    batch: int | None = None,
    facts: RunFacts | None = None,
    label: str | None = None,
) -> Diagnosis:
    """Return the diagnosis of a report that has been read already. `message` is only shown."""
    known = facts or RunFacts()
    report = _with_facts(report, known)
    stated = known.batch if batch is None else _checked_batch(batch)
    case = Case(report, known, stated or _batch_in_shapes(report, known))
    inferred = stated is None and case.batch is not None
    cause, advice = _cause_and_advice(case)
    return DisplayableDiagnosis(
        **{name: getattr(report, name) for name in _FROM_THE_REPORT},
        headline=wording.headline(case),
        figures_source=_figures_source(report),
        batch=case.batch,
        batch_inferred=inferred,
        cause_name=cause.name,
        cause=cause.text,
        other_causes=tuple(other_causes(case, cause)),
        advice=advice,
        check=wording.fit_check(case, ran_in_step=facts is not None),
        notes=tuple(wording.notes(case, inferred, advice)),
        label=label,
        message=message,
        report=report,
        facts=facts,
    )


def _checked_batch(batch: int) -> int:
    is_integer = hasattr(batch, "__index__") and not isinstance(batch, bool)
    if not is_integer or not 1 <= batch <= _MAX_BATCH:
        raise UnreadableInput(
            f"The batch must be a whole number from 1 to {_MAX_BATCH:,}, not {batch!r}."
        )
    return operator.index(batch)


def _with_facts(report: Report, facts: RunFacts) -> Report:
    """Return the report, corrected where the run knows better than the message."""
    # The count of OOM kills is the whole machine's, so it can only confirm a death.
    if facts.killed_for_memory and report.kind == "host_ram":
        report = replace(report, ambiguous=False)
    return replace(report, dialect=facts.framework) if facts.framework else report


def _batch_in_shapes(report: Report, facts: RunFacts) -> int | None:
    """Return the batch that the inputs' shapes suggest, or else the listed tensors' shapes."""
    if report.kind not in ("hbm_compile", "hbm_runtime", "gpu"):
        return None
    leading = {shape[0] for shape in facts.input_shapes if shape and shape[0]}
    return leading.pop() if len(leading) == 1 else infer_batch(report.allocations)


def _cause_and_advice(case: Case) -> tuple[Cause, tuple[Advice, ...]]:
    match case.report.kind:
        case "none" if error := case.report.earlier_error:
            text = f"The process that died had failed before, with this error: {error}"
            return Cause("earlier_error", text), (Advice("earlier_error", "Cure that error."),)
        case "none":
            return _NOT_RECOGNISED, ()
        case "setup":
            form = case.report.form
            return Cause(form, SETUP_ERRORS[form].cause), setup_advice(case)
        case "host_ram":
            return host_cause(case), host_advice(case)
        case "vmem":
            return on_chip_cause(case), on_chip_advice(case)
        case _:
            cause = device_cause(case)
            return cause, device_advice(case, cause)


def _figures_source(report: Report) -> Source | None:
    """Return where a report's figures come from, or None for a kind that has no figures."""
    if report.kind in ("none", "setup"):
        return None
    if report.form == "xla_cpu" and report.kind == "host_ram":
        return "rehearsal"
    if report.is_estimate:
        return "estimate"
    is_compiled = report.kind in ("hbm_compile", "vmem") or report.form == "offload"
    return "compiler" if is_compiled else "measured"
