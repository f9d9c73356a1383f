"""libtpu's answer about one graph, in place of ours."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from xla_magics.fit.hlo.libtpu.compiler import Compiler, CompilerOutOfRam
from xla_magics.fit.need import with_need, with_refusal
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate
from xla_magics.fit.trace_records import Graph

CLOSE = 0.03  # of the capacity: how far an early figure may be from the final one


def with_compile(
    candidate: Candidate,
    graph: Graph,
    request: Request,
    labels: Mapping[str, str],
    compiler: Compiler,
) -> Candidate:
    capacity, candidate = request.target.capacity_bytes, replace(candidate, source="compiler")

    def judge(finish: bool) -> Candidate:
        compiled = compiler.compile(graph.hlo, finish)
        if compiled.memory is None:
            return with_refusal(candidate, graph, compiled.report, labels)
        return with_need(candidate, graph, compiled.memory, compiled.assignment, capacity, labels)

    def finish(early: Candidate) -> Candidate:
        """Only the early files tell what is alive at the peak."""
        final = judge(finish=True)
        report = final.report
        if report and early.report and final.compiles:  # it is over only by its results
            report = replace(report, allocations=early.report.allocations)
        picture = early.picture.for_need(final.needed_bytes) if early.picture else None
        return replace(final, report=report, picture=picture)

    judged = judge(finish=False)
    if judged.is_final:
        return judged
    if request.finish:
        return finish(judged)
    if abs((judged.needed_bytes or 0) - capacity) > CLOSE * capacity:
        return judged
    if request.batch is None and not request.trials:
        with contextlib.suppress(CompilerOutOfRam):
            return finish(judged)
    return replace(judged, fits=False, is_too_close=True)
