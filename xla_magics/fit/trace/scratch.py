"""The scratch process: it imports torch_xla once, then forks a child for each run of the cell.

Only the child unpickles the notebook's objects, because that runs the user's code. The scratch
process dies with the kernel, and each child with the scratch process.
"""

import ast
import dataclasses
import functools
import importlib
import numbers
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xla_magics.base import import_patches
from xla_magics.base.frames import is_users_file
from xla_magics.base.processes import die_with_parent, importing_for_forks, run_in_fork
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.trace.sandbox.guard import Guard
from xla_magics.fit.trace_jobs import ShardingQuestion, TraceServices, TraceSetting, TraceSubject
from xla_magics.fit.trace_records import Capture
from xla_magics.integrations.preload import preload
from xla_magics.source.cell import Cell, SourceFile
from xla_magics.source.overrides import Overrides
from xla_magics.training.context import TraceContext
from xla_magics.training.events import Activity

if TYPE_CHECKING:
    from xla_magics.fit.trace.recorder import Recorder

_EARLIER = "An earlier `%%tpu_step` cell"
_GAP_MESSAGE_LENGTH = 300
_ERROR_MESSAGE_LENGTH = 1500
_SHOWN_FRAMES = 4


def main(parent: int, descriptor: str) -> None:
    """Serve the kernel's requests for traces, and answer each with its child's exit code."""
    die_with_parent(parent)
    with importing_for_forks():
        importlib.import_module("xla_magics.fit.trace.recorder")
    connection = Connection(int(descriptor))
    while True:
        folder, modules, subject, setting = connection.recv()
        if (folder / "modules").exists():  # what one run has needed, the later ones inherit
            modules = (folder / "modules").read_text().split()
        with importing_for_forks():
            preload(modules)
        trace = functools.partial(_answer, connection, subject, setting, folder)
        connection.send(run_in_fork(trace))


def _answer(
    connection: Connection, pickled_subject: bytes, pickled_setting: bytes, folder: Path
) -> None:
    """Trace the cell inside the sandbox, and write the capture or the error to `folder`."""
    subject: TraceSubject = pickle.loads(pickled_subject)
    setting: TraceSetting = pickle.loads(pickled_setting)

    def ask(question: ShardingQuestion) -> tuple[str, ...]:
        connection.send(question)
        return tuple(connection.recv())

    with open(folder / "answer", "wb") as answer, open(folder / "modules", "w") as modules:
        subject.snapshot.hold()
        tempfile.tempdir = str(folder / "files")
        guard = Guard(tempfile.tempdir)
        guard.install()
        try:
            pickle.dump(_run(subject, setting, TraceServices(ask, guard.close_off)), answer)
        except XlaMagicsError as error:
            # A patch that did not apply may be the very cause.
            pickle.dump("\n".join([str(error), *import_patches.warnings_so_far()]), answer)
        print(*sys.modules, file=modules)


def _run(subject: TraceSubject, setting: TraceSetting, services: TraceServices) -> Capture:
    """Replay the earlier cells, trace the one that is judged, and return what was recorded."""
    from xla_magics.fit.trace.recorder import Recorder

    recorder = Recorder(subject, services)
    recorder.install()
    namespace = subject.snapshot.restore(recorder.device)
    namespace.update(recorder.given)
    recorder.loops.rewriter.rewrite_functions(
        each.filename for each in subject.snapshot.sources[1:]
    )
    # Stand-in losses belong in nobody's dashboard.
    os.environ.update(WANDB_MODE="disabled", TMPDIR=tempfile.gettempdir())
    overrides = Overrides(dict(setting.values), subject.variables)
    resized = False
    cells = (*subject.earlier_cells, subject.cell)
    for cell in cells:
        is_first = cell is cells[0]
        is_judged = cell is subject.cell
        if is_first or is_judged:
            for name, pickled in subject.from_cores.items():
                namespace[name] = pickle.loads(pickled)
            overrides.start(namespace, again=subject.from_cores)
        if subject.batch in overrides.originals and is_first:
            old = overrides.originals[subject.batch]
            resized = recorder.loaders.resize(old, dict(setting.values).get(subject.batch, old))
        recorder.begin_cell(explores=setting.explores and is_judged)
        if is_judged:
            recorder.apply_flags(subject, setting)
        _execute(cell, "The cell" if is_judged else _EARLIER, namespace, overrides, recorder)
    for variable in subject.variables:
        if variable not in overrides.originals:
            raise XlaMagicsError(
                f"`{variable.spelling}` did not exist when the step ran. Assign it in the "
                "notebook, or in the cell: before the loop, and outside any function."
            )
    values = {variable.spelling: _plain(value) for variable, value in overrides.originals.items()}
    return dataclasses.replace(recorder.finish(), values=values, resized_loader=resized)


def _execute(
    cell: Cell, title: str, namespace: dict[str, Any], overrides: Overrides, recorder: "Recorder"
) -> None:
    """Trace one cell. An error ends the fit, unless enough was recorded before it."""
    SourceFile(cell.filename, "", cell.text).install()
    tree = ast.parse(cell.text, cell.filename)
    overrides.rewrite(tree)
    is_refused = False  # its pending graph is then an endless one
    try:
        with TraceContext(Activity()).running():
            exec(recorder.loops.rewriter.compile(tree, cell.filename), namespace)
    except BaseException as error:
        is_refused = isinstance(error, XlaMagicsError)
        ending = recorder.ending
        ending.stop_timing()
        if isinstance(error, SystemExit) and not error.code:
            pass
        elif recorder.has_an_answer(counts_pending=not is_refused) or (
            ending.remark and title is _EARLIER
        ):
            ending.remark = ending.remark or _as_gap(error, recorder)
        elif ending.remark:
            raise XlaMagicsError(
                f"{title} was not traced as far as its step. {ending.remark}"
            ) from None
        elif is_refused:
            raise
        else:
            raise XlaMagicsError(_describe(error, title, recorder.is_pretending)) from None
    recorder.end_cell(records=not is_refused)


def _as_gap(error: BaseException, recorder: "Recorder") -> str:
    """Return the remark that says from where on an error kept the cell from being traced."""
    shown = _users_frames(error)
    place = recorder.places.name(shown[0].filename, shown[0].lineno or 0) if shown else "there"
    if isinstance(error, XlaMagicsError):
        return f"All from {place} on. {error}"
    message = str(error).strip().partition("\n")[0][:_GAP_MESSAGE_LENGTH].rstrip(".")
    return (
        f"All from {place} on: it raised {type(error).__name__}: {message}. The cause may be "
        "stand-in values, shortened loops or discarded files, or a fault of the cell's own."
    )


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_users_file(frame.filename)]


def _plain(value: object) -> object:
    """Return a value in a form that the kernel can unpickle without importing anything."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    try:
        return ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return f"<{type(value).__name__}>"


def _describe(error: BaseException, title: str, is_pretending: bool) -> str:
    """Return the message for a cell that failed before its step, with a hint at the cause."""
    shown = _users_frames(error)
    lines = [f"{title} failed before its step could be judged:"]
    lines += [
        f"  line {frame.lineno}, in {frame.name}: {frame.line}" for frame in shown[-_SHOWN_FRAMES:]
    ]
    lines.append(f"{type(error).__name__}: {str(error)[:_ERROR_MESSAGE_LENGTH]}")
    if isinstance(error, OSError | subprocess.CalledProcessError):
        lines.append(
            "No file is changed here, and what the cell writes is seen only by its own Python "
            "code. Download, unpack and convert data in an ordinary cell."
        )
    elif is_pretending:
        lines.append(
            "No step is executed here, so losses and predictions are stand-in values. "
            "If that line needs real ones, skip it while you ask."
        )
    return "\n".join(lines)
