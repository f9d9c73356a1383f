"""From the compiler's answer about one graph to what a core must hold while it runs."""

from collections.abc import Mapping
from dataclasses import replace

from xla_magics.diagnose.diagnosis import read_error
from xla_magics.diagnose.model import Allocation, Report
from xla_magics.diagnose.shapes import Shape
from xla_magics.fit.assignment import Assignment, Memory
from xla_magics.fit.compiler import Compiled
from xla_magics.fit.lifetimes import Buffer
from xla_magics.fit.picture import make_picture
from xla_magics.fit.result import Candidate, Split
from xla_magics.protocol import hlo
from xla_magics.protocol.graphs import Graph

_MOST_BUFFERS = 100
_NO_ERROR = "The compiler gave no error: this step compiles, and would fail when it runs."


def with_need(
    candidate: Candidate, graph: Graph, compiled: Compiled, capacity: int, labels: Mapping[str, str]
) -> Candidate:
    """Compiling is not fitting: the compiler checks neither outputs nor bystanders."""
    held, memory, early = graph.holdings, compiled.memory, compiled.assignment
    lasting = held.weights + held.optimizer + held.inputs
    candidate = replace(candidate, is_final=early is None)
    temporaries: int | None
    if memory is not None:
        temporaries, total = memory.temporaries, memory.total + held.untouched
        compiles = early is None or memory.arguments + temporaries <= capacity
        candidate = replace(candidate, fits=total <= capacity, compiles=compiles)
        if total > capacity:
            allocations = _allocations(early, graph, labels) if early else ()
            report = _report(memory, total, capacity, allocations)
            candidate = replace(
                candidate, report=report, message=early.summary if early else _NO_ERROR
            )
    else:
        report, message = read_error(hlo.name_origins(compiled.report, graph.origins, labels))
        candidate = replace(
            candidate, fits=False, report=report, message=message, is_lower_bound=True
        )
        used = report.used_bytes or report.requested_bytes
        if not report.kind.startswith("hbm") or used is None:
            return candidate
        temporaries = report.program_bytes or (None if report.argument_bytes else used)
        # A report leaves the arguments out when the temporaries alone are too many.
        total = used + (held.untouched if report.argument_bytes else lasting)
    split = Split(
        weights=held.weights,
        optimizer=held.optimizer,
        inputs=held.inputs,
        temporaries=temporaries,
        other=max(0, total - lasting - (temporaries or 0)),
        prefetched=held.prefetched,
        prefetched_batches=held.prefetched_batches,
    )
    picture = make_picture(early, graph, labels) if early else None
    return replace(candidate, needed_bytes=total, split=split, picture=picture)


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
