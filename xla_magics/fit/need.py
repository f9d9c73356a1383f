"""From the compiler's answer about one graph to what a core must hold while it runs."""

from collections.abc import Mapping
from dataclasses import replace

from xla_magics.diagnose.diagnosis import read_error
from xla_magics.diagnose.model import Report
from xla_magics.fit.compiler import Compiled
from xla_magics.fit.result import Candidate, Split
from xla_magics.protocol import hlo
from xla_magics.protocol.graphs import Graph


def with_need(
    candidate: Candidate, graph: Graph, compiled: Compiled, capacity: int, labels: Mapping[str, str]
) -> Candidate:
    """Compiling is not fitting: the compiler checks neither outputs nor bystanders."""
    held, memory = graph.holdings, compiled.memory
    lasting = held.weights + held.optimizer + held.inputs
    temporaries: int | None
    if memory is not None:
        temporaries, total = memory.temporaries, memory.total + held.untouched
        candidate = replace(candidate, fits=total <= capacity, compiles=True)
        if total > capacity:
            message = "The compiler gave no error: this step compiles, and would fail when it runs."
            report = Report(
                "hbm_compile",
                "report",
                used_bytes=total,
                capacity_bytes=capacity,
                exceeded_bytes=total - capacity,
                program_bytes=memory.temporaries + memory.code or None,
                argument_bytes=memory.arguments,
                output_bytes=memory.outputs,
            )
            candidate = replace(candidate, report=report, message=message)
    else:
        report, message = read_error(hlo.name_origins(compiled.report, graph.origins, labels))
        candidate = replace(candidate, fits=False, report=report, message=message)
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
    return replace(candidate, needed_bytes=total, split=split)
