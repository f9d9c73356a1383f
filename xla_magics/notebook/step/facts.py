"""What a run can tell the diagnosis."""

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from xla_magics.base.hardware import Layout
from xla_magics.base.host_memory import oom_kills, read_memory
from xla_magics.cluster.kernel.failures import Failure
from xla_magics.cluster.kernel.outcome import Outcome
from xla_magics.diagnose.facts import RunFacts
from xla_magics.integrations.interface import Framework
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.collecting import Restart
from xla_magics.sharing.values.placeholders import without_placeholders
from xla_magics.source import setting_finder
from xla_magics.source.cell import Cell
from xla_magics.training.events import Activity, Shapes

_DEVICE_CHOICE = re.compile(r"""(?i)([^#=]*dev(?:ice)?\b)[^#=]*=[^#]*(?:cuda|["']cpu["'])""")


def collect_facts(
    session: Session,
    outcome: Outcome,
    failure: Failure,
    cell: Cell,
    restart: Restart | None,
    oom_kills_before: int | None,
    options: Options,
) -> RunFacts:
    activity = outcome.activity(failure.ranks[0] if failure.ranks else 0)
    memory, kills = read_memory(), oom_kills()
    # An optimizer's step is traced before its graph is compiled.
    step = (activity.step_number or activity.steps) + (not activity.unsynced.steps)
    step = activity.step_number if activity.model.is_evaluating else step
    return dataclasses.replace(
        step_facts(session, activity, outcome.layout, cell, options, failure.framework),
        failed_ranks=failure.ranks,
        step=step if activity.steps or activity.model.input_shapes else None,
        cell_line=failure.line,
        memory_by_step=tuple(
            (point.step, point.device_bytes)
            for point in activity.growth
            if point.device_bytes is not None
        ),
        resumed_steps=activity.resumed_steps,
        memory_source="measured" if outcome.layout.tpu else "rehearsal",
        host_used_bytes=session.monitor.recent_host_peak(),
        host_limit_bytes=memory.limit,
        killed_for_memory=None if None in (kills, oom_kills_before) else kills != oom_kills_before,
        restarted=restart is not None,
        lost_names=tuple(restart.lost if restart else ()),
    )


def step_facts(
    session: Session,
    activity: Activity,
    layout: Layout,
    cell: Cell,
    options: Options,
    framework: Framework | None = None,
) -> RunFacts:
    """Of the step that a core was tracing."""
    shapes, trains = activity.model.input_shapes, not activity.model.is_evaluating
    leading = shapes[0][0] if shapes and shapes[0] else None
    facts = RunFacts(
        batch=(activity.loading.batch if trains else None) or leading,
        world_size=layout.cores,
        input_shapes=shapes,
        parameter_bytes=activity.model.parameter_bytes,
        optimizer_bytes=activity.updates.state_bytes,
        optimizer_name=activity.updates.optimizer,
        precision=activity.model.precision,
        accumulation=options.flags.accumulate
        if options.flags.accumulate > 1
        else activity.updates.accumulation,
        has_batch_norm=activity.model.has_batch_norm,
        framework=activity.model.framework or framework,
        spmd=layout.spmd,
        iterations_in_graph=activity.unsynced.iterations or None,
        loader_workers=activity.loading.workers,
        batch_step=layout.cores if layout.spmd else 1,
        trains=trains,
        step_line=options.line,
        flags=options.flags,
    )
    return in_users_names(facts, session.shell, cell)


def in_users_names(facts: RunFacts, shell: Any, cell: Cell) -> RunFacts:
    namespace = without_placeholders(shell.user_ns)
    namespace["world_size"] = 1 if facts.spmd else facts.world_size
    finder = setting_finder.SettingFinder([(cell.text, "cell"), *_notebook_cells(shell)], namespace)
    batch = finder.find(setting_finder.BATCH, facts.batch, facts.trains) if facts.batch else None
    size = _size_of(facts.input_shapes)
    in_cell = (node for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.Name))
    return dataclasses.replace(
        facts,
        batch_name=batch.name if batch else facts.batch_name,
        batch_spelling=batch,
        size_spelling=finder.find(setting_finder.SIZE, size) if size else None,
        accumulation_spelling=finder.find_accumulation(facts.framework, facts.accumulation),
        names=frozenset({*namespace, *(node.id for node in in_cell)}),
    )


def device_choice(cell: Cell, shell: Any) -> str | None:
    """The line that names the host or a GPU as the device. The cores have their own `device`."""
    for text, label in [(cell.text, "cell"), *_notebook_cells(shell)]:
        for number, line in enumerate(text.split("\n"), start=1):
            found = _DEVICE_CHOICE.match(line)
            if found and (label == "cell" or line[: found.end(1)] != "device"):
                return f"`{line.strip()}` ({label} line {number})"
    return None


def _notebook_cells(shell: Any) -> Iterator[tuple[str, str]]:
    """The latest first. Those with magics are there as calls, in which nothing is found."""
    for number, text in reversed(list(enumerate(shell.user_ns.get("_ih", ())))):
        yield text, f"In [{number}],"


def _size_of(shapes: Shapes) -> int | None:
    """The side of the images, or the length of the sequences."""
    first = shapes[0] if shapes else ()
    return first[2] if len(first) == 4 else first[1] if len(first) in (2, 3) else None
