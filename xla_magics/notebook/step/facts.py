"""What a failed run can tell the diagnosis."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from xla_magics.base.host_memory import oom_kills, read_memory
from xla_magics.cores.failures import Failure
from xla_magics.cores.outcome import Outcome
from xla_magics.diagnose import RunFacts
from xla_magics.notebook.session import Session
from xla_magics.transfer.cell import Cell

_BATCH_KEYWORDS = ("batch_size", "per_device_train_batch_size")
_BATCH_NAME = re.compile(r"(?i)batch|(^|[_.'\"])bs\b")


def collect_facts(
    session: Session,
    outcome: Outcome,
    failure: Failure,
    cell: Cell,
    lost: list[str] | None,
    oom_kills_before: int | None,
) -> RunFacts:
    """`lost` is None if the cores were not restarted."""
    activity = outcome.activity(failure.ranks[0] if failure.ranks else 0)
    shapes, layout = activity.model.input_shapes, outcome.layout
    batch = activity.loading.batch or (shapes[0][0] if shapes and shapes[0] else None)
    memory, kills = read_memory(), oom_kills()
    # An optimizer's step is traced before its graph is compiled.
    step = activity.steps + (not activity.unsynced.steps)
    return RunFacts(
        batch=batch,
        batch_name=batch_name(cell, session.shell.user_ns, batch) if batch else None,
        world_size=layout.cores,
        failed_ranks=failure.ranks,
        step=step if activity.steps or shapes else None,
        cell_line=failure.line,
        input_shapes=shapes,
        parameter_bytes=activity.model.parameter_bytes,
        optimizer_bytes=activity.updates.state_bytes,
        optimizer_name=activity.updates.optimizer,
        precision=activity.model.precision,
        accumulation=activity.updates.accumulation,
        has_batch_norm=activity.model.has_batch_norm,
        framework=failure.framework,
        spmd=layout.spmd,
        iterations_in_graph=activity.unsynced.iterations or None,
        loader_workers=activity.loading.workers,
        memory_by_step=tuple(
            (point.step, point.device_bytes)
            for point in activity.growth
            if point.device_bytes is not None
        ),
        memory_source="measured" if layout.tpu else "rehearsal",
        host_used_bytes=session.monitor.recent_host_peak(),
        host_limit_bytes=memory.limit,
        killed_for_memory=None if None in (kills, oom_kills_before) else kills != oom_kills_before,
        restarted=lost is not None,
        lost_names=tuple(lost or ()),
    )


def batch_name(cell: Cell, namespace: Mapping[str, Any], batch: int) -> str | None:
    """The user's own spelling: what is passed as `batch_size`, or a fitting name of that value."""
    nodes = list(ast.walk(ast.parse(cell.source)))
    references = (ast.Name, ast.Attribute, ast.Subscript)
    passed = [n.value for n in nodes if isinstance(n, ast.keyword) and n.arg in _BATCH_KEYWORDS]
    for value in passed:
        if isinstance(value, references) and _value(value, namespace) == batch:
            return ast.unparse(value)
    for node in nodes:
        if isinstance(node, ast.Assign) and getattr(node.value, "value", None) == batch:
            node = node.targets[0]
        elif not isinstance(node, references) or _value(node, namespace) != batch:
            continue
        if _BATCH_NAME.search(spelling := ast.unparse(node)):
            return spelling
    named = (name for name, value in namespace.items() if type(value) is int and value == batch)
    return next(filter(_BATCH_NAME.search, named), None)


def _value(node: ast.AST, namespace: Mapping[str, Any]) -> int | None:
    value = _look_up(node, namespace)
    return value if type(value) is int else None


def _look_up(node: ast.AST, namespace: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return namespace.get(node.id)
    if isinstance(node, ast.Attribute) and _BATCH_NAME.search(node.attr):
        return getattr(_look_up(node.value, namespace), node.attr, None)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        container = _look_up(node.value, namespace)
        return container.get(node.slice.value) if isinstance(container, dict) else None
    return None
