"""Phase 5 of a step: show the findings and the diagnosis, set `last_run`, and close or raise."""

import dataclasses
import math
import time

from IPython.display import display

from xla_magics.advice.explain import diagnose
from xla_magics.cluster.kernel.failures import describe_cut_files
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.diagnose.model import Diagnosis
from xla_magics.fit.request import Request
from xla_magics.notebook.step import summary
from xla_magics.notebook.step.advising import show_sized
from xla_magics.notebook.step.closing import closing_lines, describe_cut, describe_kept, step_error
from xla_magics.notebook.step.collecting import CollectedRun
from xla_magics.notebook.step.context import StepContext
from xla_magics.notebook.step.facts import collect_facts, step_facts
from xla_magics.notebook.step.forecast import Forecast
from xla_magics.notebook.step.observing import RunObserver
from xla_magics.notebook.step.result import RunResult, StepError
from xla_magics.notebook.step.view import render_findings


def report(
    step: StepContext,
    collected: CollectedRun,
    observer: RunObserver,
    presses: StopPresses,
    started: float,
    oom_kills_before: int | None,
) -> None:
    """Tells the user how the run went. Raises `StepError` if it failed or was stopped."""
    session, outcome, forecast = step.session, collected.outcome, observer.forecast
    diagnosis = _diagnose_failure(step, collected, oom_kills_before)
    forecast.finish(is_impatient=lambda: presses.count > 0 or not step.reports_forecast)
    observer.draw_temporaries()
    # A step that is too large for a TPU is often too large for the host that rehearses it.
    foreseen = None
    if not diagnosis or diagnosis.kind == "host_ram":
        foreseen = _diagnose_forecast(step, forecast)
    if foreseen and diagnosis and diagnosis.cause_name == "one_tensor":
        diagnosis = dataclasses.replace(diagnosis, advice=())

    findings = observer.findings(outcome)
    seconds = time.perf_counter() - started
    session.monitor.note_run(findings, outcome.compilations)
    if findings:
        display(render_findings(findings))
    if diagnosis:
        if diagnosis.is_oom:
            session.monitor.mark("oom")
        diagnosis = _show_diagnosis(step, diagnosis, presses, seconds)
    if foreseen:
        foreseen = _show_diagnosis(step, foreseen, presses, seconds)

    result = session.last_run = summary.of_run_on_cores(
        outcome,
        has_failed=collected.failure is not None,
        seconds=seconds,
        findings=findings,
        training=observer.training,
        diagnosis=diagnosis or foreseen,
        estimate=forecast.estimate() if step.reports_forecast else None,
    )
    _show_what_a_stop_left(step, collected, result)
    if collected.failure:
        independent = step.options.flags.independent
        raise step_error(outcome, collected.failure, diagnosis, collected.restart, independent)
    print(closing_lines(result))
    if presses.count:
        raise StepError("Stopped, after the cell had run to its end.", interrupted=True)


def _diagnose_failure(
    step: StepContext, collected: CollectedRun, oom_kills_before: int | None
) -> Diagnosis | None:
    """Returns the diagnosis of the run's failure, if it failed in a way that we know."""
    failure = collected.failure
    if not (failure and failure.evidence):
        return None
    facts = collect_facts(
        step.session,
        collected.outcome,
        failure,
        step.cell,
        collected.restart,
        oom_kills_before,
        step.options,
    )
    diagnosis = diagnose(*failure.evidence, facts=facts)
    return None if diagnosis.kind == "none" else diagnosis


def _diagnose_forecast(step: StepContext, forecast: Forecast) -> Diagnosis | None:
    """Returns the out-of-memory error that this rehearsal would have met on the TPU, if any."""
    worst = forecast.worst
    if not (step.reports_forecast and worst and worst.judged.report):
        return None
    facts = step_facts(step.session, worst.graph.activity, step.layout, step.cell, step.options)
    facts = dataclasses.replace(facts, cell_line=worst.graph.line)
    return diagnose(worst.judged.report, "", facts=facts)


def _show_diagnosis(
    step: StepContext, diagnosis: Diagnosis, presses: StopPresses, seconds_spent: float
) -> Diagnosis:
    """Shows a diagnosis, sizes its advice in the time that is left, and returns it as sized."""
    options = step.options
    flags = dataclasses.replace(options.flags, cores=step.layout.cores)
    request = Request(step.cell.source, step.target, flags=flags)
    seconds = min(options.sizing_seconds, (options.budget or math.inf) - seconds_spent)
    if step.local.keys() & step.names.reads:  # a trace has only the notebook's names
        seconds = 0
    return show_sized(step.session, diagnosis, request, seconds, lambda: presses.count > 0)


def _show_what_a_stop_left(step: StepContext, collected: CollectedRun, result: RunResult) -> None:
    """Says what a stop or a budget has skipped, kept, saved, or left half written."""
    outcome = collected.outcome
    if result.status == "budget" or outcome.unset:
        print(describe_cut(outcome, result))
    are_cores_alive = step.session.pool.layout and not collected.restart
    if are_cores_alive and (kept := describe_kept(outcome)):
        print(kept)
    for model in collected.saved_models:
        print(model)
    if outcome.cut_files and not collected.failure:  # a failure's message names them itself
        step.relay.note(describe_cut_files(outcome))
