"""The gathering of what a run can tell its diagnosis."""

import ast
import dataclasses
import re

from IPython.core.interactiveshell import InteractiveShell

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

# An assignment of "cuda" or "cpu" to a name that ends in `dev` or `device`, which it captures.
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
    """Return all that is known of a failed run: its step, the host's memory and any restart."""
    activity = outcome.activity(failure.ranks[0] if failure.ranks else 0)
    memory = read_memory()
    kills = oom_kills()
    return dataclasses.replace(
        step_facts(session, activity, outcome.layout, cell, options, failure.framework),
        failed_ranks=failure.ranks,
        step=_failed_step(activity),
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


def _failed_step(activity: Activity) -> int | None:
    """Return the number of the step that failed, or for an evaluation of the step before it.

    It is None if the failure came before any step or call of a model.
    """
    if not activity.steps and not activity.model.input_shapes:
        return None
    if activity.model.is_evaluating:
        return activity.step_number
    counted = activity.step_number or activity.steps
    # An optimizer's step is counted when it is traced, which is before its graph is compiled.
    return counted if activity.unsynced.steps else counted + 1


def step_facts(
    session: Session,
    activity: Activity,
    layout: Layout,
    cell: Cell,
    options: Options,
    framework: Framework | None = None,
) -> RunFacts:
    """Return the facts of the step that a core was tracing, whether or not it failed."""
    shapes = activity.model.input_shapes
    trains = not activity.model.is_evaluating
    loaders_batch = activity.loading.batch if trains else None
    first_inputs_rows = shapes[0][0] if shapes and shapes[0] else None
    flags = options.flags
    facts = RunFacts(
        batch=loaders_batch or first_inputs_rows,
        world_size=layout.cores,
        input_shapes=shapes,
        parameter_bytes=activity.model.parameter_bytes,
        optimizer_bytes=activity.updates.state_bytes,
        optimizer_name=activity.updates.optimizer,
        precision=activity.model.precision,
        accumulation=flags.accumulate if flags.accumulate > 1 else activity.updates.accumulation,
        has_batch_norm=activity.model.has_batch_norm,
        framework=activity.model.framework or framework,
        spmd=layout.spmd,
        iterations_in_graph=activity.unsynced.iterations or None,
        loader_workers=activity.loading.workers,
        batch_step=layout.cores if layout.spmd else 1,
        trains=trains,
        step_line=options.line,
        flags=flags,
    )
    return in_users_names(facts, session.shell, cell)


def in_users_names(facts: RunFacts, shell: InteractiveShell, cell: Cell) -> RunFacts:
    """Return the facts with the places where the user's code sets the numbers to change.

    Those are the batch, the inputs' size and the accumulation. The notebook's names are added too.
    """
    namespace = without_placeholders(shell.user_ns)
    namespace["world_size"] = 1 if facts.spmd else facts.world_size
    finder = setting_finder.SettingFinder(_sources(cell, shell), namespace)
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


def device_choice(cell: Cell, shell: InteractiveShell) -> str | None:
    """Return the user's line that chooses the host or a GPU as the device, quoted with its place.

    An earlier cell's plain `device` does not count, since the cores have their own.
    """
    for text, label in _sources(cell, shell):
        for number, line in enumerate(text.split("\n"), start=1):
            found = _DEVICE_CHOICE.match(line)
            if found and (label == "cell" or line[: found.end(1)] != "device"):
                return f"`{line.strip()}` ({label} line {number})"
    return None


def _sources(cell: Cell, shell: InteractiveShell) -> list[tuple[str, str]]:
    """Return the text and the label of this cell, then of the notebook's cells, latest first.

    IPython's history has a cell with a magic as one call, in which nothing is found.
    """
    history = enumerate(shell.user_ns.get("_ih", ()))
    notebook = [(text, f"In [{number}],") for number, text in history]
    return [(cell.text, "cell"), *reversed(notebook)]


def _size_of(shapes: Shapes) -> int | None:
    """Return the side of the images or the length of the sequences, by the first input."""
    first = shapes[0] if shapes else ()
    if len(first) == 4:  # batch, channels, height, width
        return first[2]
    if len(first) in (2, 3):  # batch, length, and perhaps features
        return first[1]
    return None
