"""From the compiler's answer about one graph to what a core must hold while it runs."""

from dataclasses import dataclass

from xla_magics.diagnose.parse import parse
from xla_magics.fit.compiler import Compiled, Memory
from xla_magics.fit.graphs import Graph, Holdings
from xla_magics.fit.result import Split


@dataclass(frozen=True)
class Need:
    total: int | None  # None when the memory that ran out is not HBM
    split: Split | None
    graph: Graph
    compiled: Compiled

    def fits(self, capacity: int) -> bool:
        """Compiling is not fitting: the compiler checks neither outputs nor bystanders."""
        return self.compiled.memory is not None and (self.total or 0) <= capacity


def need_of(graph: Graph, compiled: Compiled) -> Need:
    held = graph.holdings
    temporaries: int | None
    if compiled.memory is not None:
        temporaries = compiled.memory.temporaries
        total = compiled.memory.total + held.untouched
    else:
        report = parse(compiled.report, "")
        used = report.used_bytes or report.requested_bytes
        if not report.kind.startswith("hbm") or used is None:
            return Need(None, None, graph, compiled)
        temporaries = report.program_bytes or (None if report.argument_bytes else used)
        # A report leaves the arguments out when the temporaries alone are too many.
        total = used + (held.untouched if report.argument_bytes else _lasting(held))
    split = Split(
        weights=held.weights,
        optimizer=held.optimizer,
        inputs=held.inputs,
        temporaries=temporaries,
        other=max(0, total - _lasting(held) - (temporaries or 0)),
        prefetched=held.prefetched,
        prefetched_batches=held.prefetched_batches,
    )
    return Need(total, split, graph, compiled)


def describe_overflow(memory: Memory, untouched: int, capacity: int) -> str:
    """For a step that compiles and cannot fit, in the terms that a diagnosis reads."""
    total = memory.total + untouched
    return (
        "Written by %tpu_fit from the compiler's memory analysis: this step compiles, and would "
        "fail when it runs.\n\n"
        f"Ran out of memory in memory space hbm. Used {_size(total)} of {_size(capacity)} hbm. "
        f"Exceeded hbm capacity by {_size(total - capacity)}.\n\n"
        f"Total hbm usage >= {_size(total)}:\n"
        f"    program    {_size(memory.temporaries + memory.code)}\n"
        f"    arguments  {_size(memory.arguments)}\n\n"
        f"Output size {_size(memory.outputs)}; shares {_size(memory.aliased)} with arguments.\n"
        f"Other tensors on the core: {_size(untouched)}."
    )


def _lasting(held: Holdings) -> int:
    return held.weights + held.optimizer + held.inputs


def _size(size: int) -> str:
    return f"{size / 2**30:.2f}G" if size >= 2**30 else f"{size / 2**20:.2f}M"
