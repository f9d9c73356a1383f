"""Work out what a core must hold while it runs a graph, from that graph's own memory."""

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

# A report lists this many buffers at most, and none under this share of the largest.
_MOST_BUFFERS = 100
_LEAST_SHARE = 0.01
_NO_ERROR = "The compiler gave no error: this step compiles, and would fail when it runs."


def with_need(
    candidate: Candidate,
    graph: Graph,
    memory: Memory,
    assignment: Assignment | None,
    capacity: int,
    labels: Mapping[str, str],
) -> Candidate:
    """Return the candidate with this graph's need and verdict, and a report if it does not fit.

    Compiling is not fitting: the compiler checks neither the graph's results nor the tensors that
    it leaves untouched, so both are added here. `assignment` has the buffers, from our estimate or
    from a compile that was stopped early. It is None after a finished compile.
    """
    total = memory.total + graph.holdings.untouched
    candidate = replace(
        candidate,
        fits=total <= capacity,
        compiles=assignment is None or memory.arguments + memory.temporaries <= capacity,
        is_final=assignment is None,
        needed_bytes=total,
        split=_split(graph, total, memory.temporaries),
        picture=make_picture(assignment, graph, labels, candidate.source) if assignment else None,
    )
    if candidate.fits:
        return candidate
    largest = _largest_allocations(assignment, graph, labels) if assignment else ()
    report = _report(memory, total, capacity, largest)
    report = replace(report, is_estimate=candidate.source == "estimate")
    return replace(
        candidate, report=report, message=assignment.summary if assignment else _NO_ERROR
    )


def with_refusal(
    candidate: Candidate, graph: Graph, error: str, labels: Mapping[str, str]
) -> Candidate:
    """Return the candidate with the verdict of a compile that ended in an out-of-memory error."""
    held = graph.holdings
    report, message = read_error(traced_module.name_origins(error, graph.origins, labels))
    candidate = replace(
        candidate, fits=False, report=report, message=message, is_lower_bound=True, is_final=True
    )
    used = report.used_bytes or report.requested_bytes
    if not report.kind.startswith("hbm") or used is None:
        return candidate
    if report.argument_bytes:
        temporaries = report.program_bytes or None
        total = used + held.untouched
    else:  # a report leaves the arguments out when the temporaries alone are too many
        temporaries = report.program_bytes or used
        total = used + held.lasting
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
    """Return a report like one read from a chip's error, so that it is diagnosed alike."""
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


def _largest_allocations(
    assignment: Assignment, graph: Graph, labels: Mapping[str, str]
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

    buffers = assignment.peak[:_MOST_BUFFERS]  # the largest come first
    return tuple(describe(each) for each in buffers if each.size >= _LEAST_SHARE * buffers[0].size)
