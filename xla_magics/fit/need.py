"""From one graph's memory to what a core must hold while it runs."""

from collections.abc import Mapping
from dataclasses import replace

from xla_magics.advice.explain import read_error
from xla_magics.diagnose.model import Allocation, Report
from xla_magics.diagnose.shapes import Shape
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.hlo.live_ranges import Assignment, Buffer, Memory
from xla_magics.fit.picture import make_picture
from xla_magics.fit.result import Candidate, Split
from xla_magics.fit.trace_records import Graph

_MOST_BUFFERS = 100
_NO_ERROR = "The compiler gave no error: this step compiles, and would fail when it runs."


def with_need(
    candidate: Candidate,
    graph: Graph,
    memory: Memory,
    early: Assignment | None,
    capacity: int,
    labels: Mapping[str, str],
) -> Candidate:
    """Compiling is not fitting: the compiler checks neither outputs nor bystanders.

    `early` is None after a finished compile.
    """
    total = memory.total + graph.holdings.untouched
    candidate = replace(
        candidate,
        fits=total <= capacity,
        compiles=early is None or memory.arguments + memory.temporaries <= capacity,
        is_final=early is None,
        needed_bytes=total,
        split=_split(graph, total, memory.temporaries),
        picture=make_picture(early, graph, labels, candidate.source) if early else None,
    )
    if candidate.fits:
        return candidate
    report = _report(memory, total, capacity, _allocations(early, graph, labels) if early else ())
    report = replace(report, is_estimate=candidate.source == "estimate")
    return replace(candidate, report=report, message=early.summary if early else _NO_ERROR)


def with_refusal(
    candidate: Candidate, graph: Graph, error: str, labels: Mapping[str, str]
) -> Candidate:
    """The compiler ran out of memory."""
    held = graph.holdings
    report, message = read_error(traced_module.name_origins(error, graph.origins, labels))
    candidate = replace(
        candidate, fits=False, report=report, message=message, is_lower_bound=True, is_final=True
    )
    used = report.used_bytes or report.requested_bytes
    if not report.kind.startswith("hbm") or used is None:
        return candidate
    temporaries = report.program_bytes or (None if report.argument_bytes else used)
    # A report leaves the arguments out when the temporaries alone are too many.
    total = used + (held.untouched if report.argument_bytes else held.lasting)
    return replace(candidate, needed_bytes=total, split=_split(graph, total, temporaries))


def _split(graph: Graph, total: int, temporaries: int | None) -> Split:
    held = graph.holdings
    return Split(
        weights=held.weights,
        optimizer=held.optimizer,
        inputs=held.inputs,
        temporaries=temporaries,
        other=max(0, total - held.lasting - (temporaries or 0)),
        prefetched=held.prefetched,
        prefetched_batches=held.prefetched_batches,
    )


def _report(memory: Memory, total: int, capacity: int, largest: tuple[Allocation, ...]) -> Report:
    return Report(
        "hbm_compile",
        "report",
        used_bytes=total,
        capacity_bytes=capacity,
        exceeded_bytes=total - capacity,
        program_bytes=memory.temporaries + memory.code or None,
        argument_bytes=memory.arguments,
        output_bytes=memory.outputs,
        allocations=largest,
    )


def _allocations(
    early: Assignment, graph: Graph, labels: Mapping[str, str]
) -> tuple[Allocation, ...]:
    def describe(buffer: Buffer) -> Allocation:
        origin = graph.origin(buffer.origin)
        shape = Shape.parse(buffer.shape)
        return Allocation(
            size_bytes=buffer.size,
            shape=buffer.shape,
            layout=buffer.layout,
            unpadded_bytes=shape.size_bytes if shape else None,
            operator=origin.path or None,
            label=buffer.instruction,
            source_file=labels.get(origin.file, origin.file) or None,
            source_line=origin.line or None,
        )

    # The small change would only lengthen the diagnosis.
    smallest = early.peak[0].size / 100 if early.peak else 0
    return tuple(describe(each) for each in early.peak[:_MOST_BUFFERS] if each.size >= smallest)
