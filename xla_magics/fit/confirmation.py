"""Judge one graph by libtpu's compiler, whose figure replaces our estimate."""

from collections.abc import Mapping
from dataclasses import replace

from xla_magics.base.debug_log import Suppressed
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiler, CompilerOutOfRam
from xla_magics.fit.need import with_need, with_refusal
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate
from xla_magics.fit.trace_records import Graph

# How far an early figure may be from the final one, as a share of the capacity.
EARLY_FIGURE_ERROR = 0.03


def with_compile(
    candidate: Candidate,
    graph: Graph,
    request: Request,
    labels: Mapping[str, str],
    compiler: Compiler,
) -> Candidate:
    """Return the candidate with the compiler's verdict on this graph.

    A compile is stopped early, once it has assigned its buffers, since the rest takes minutes. It
    is finished only with `--finish`, or to settle a single verdict that is close to the capacity.
    """
    capacity = request.target.capacity_bytes
    candidate = replace(candidate, source="compiler")

    def judge(finish: bool) -> Candidate:
        compiled = compiler.compile(graph.hlo, finish)
        if compiled.memory is None:
            return with_refusal(candidate, graph, compiled.report, labels)
        return with_need(candidate, graph, compiled.memory, compiled.assignment, capacity, labels)

    early = judge(finish=False)
    if early.is_final:
        return early
    if request.finish:
        return _with_early_details(judge(finish=True), early)
    if abs((early.needed_bytes or 0) - capacity) > EARLY_FIGURE_ERROR * capacity:
        return early
    if request.batch is None and not request.trials:
        with Suppressed(CompilerOutOfRam, doing="finishing a compile to settle a close verdict"):
            return _with_early_details(judge(finish=True), early)
    return replace(early, fits=False, is_too_close=True)


def _with_early_details(final: Candidate, early: Candidate) -> Candidate:
    """Add what is alive at the peak to a final verdict. Only a stopped compile tells that."""
    report = final.report
    # A step that compiles is over only by its results, so the compiler listed no allocations.
    if report and early.report and final.compiles:
        report = replace(report, allocations=early.report.allocations)
    picture = early.picture.for_need(final.needed_bytes) if early.picture else None
    return replace(final, report=report, picture=picture)
