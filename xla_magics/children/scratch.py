"""The scratch process: it imports torch_xla once, then forks a child for each run of the cell."""

import ast
import dataclasses
import numbers
import os
import pickle
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from xla_magics import runtime
from xla_magics.base.places import is_users_file
from xla_magics.base.processes import die_with_parent
from xla_magics.children.file_guard import FileGuard
from xla_magics.children.overrides import Overrides
from xla_magics.children.preload import preload
from xla_magics.errors import XlaMagicsError
from xla_magics.protocol.graphs import Capture
from xla_magics.protocol.jobs import Setting, Subject
from xla_magics.transfer.cell import Cell, SourceFile


def main(parent: int, descriptor: str) -> None:
    die_with_parent(parent)
    runtime.load(tracing=True)
    connection, server = Connection(int(descriptor)), os.getpid()
    while True:
        # The two pickles are loaded only in the children: that runs the user's code.
        folder, subject, setting = connection.recv()
        if (folder / "modules").exists():  # what one run has needed, the later ones inherit
            preload((folder / "modules").read_text().split())
        child = os.fork()
        if child == 0:
            try:
                die_with_parent(server)
                _answer(connection, subject, setting, folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _answer(connection: Connection, subject: bytes, setting: bytes, folder: Path) -> None:
    with open(folder / "answer", "wb") as answer, open(folder / "modules", "w") as modules:
        connection.close()
        try:
            pickle.dump(_run(pickle.loads(subject), pickle.loads(setting), folder), answer)
        except XlaMagicsError as error:
            pickle.dump(str(error), answer)
        print(*sys.modules, file=modules)


def _run(subject: Subject, setting: Setting, folder: Path) -> Capture:
    recorder = runtime.trace(subject, setting)
    tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    FileGuard(Path(tempfile.tempdir), lambda: recorder.has_placeholders).install()
    namespace = subject.snapshot.restore()
    namespace.update(recorder.given)
    os.environ["WANDB_MODE"] = "disabled"  # stand-in losses belong in nobody's dashboard
    recorder.install()
    overrides = Overrides(dict(setting.values), subject.variables)
    overrides.start(namespace)
    resized = False
    if subject.batch and subject.batch in overrides.originals:
        old = overrides.originals[subject.batch]
        resized = recorder.loaders.resize(old, dict(setting.values).get(subject.batch, old))
    for cell in (*subject.earlier_cells, subject.cell):
        recorder.restart()
        failure = _execute(cell, namespace, overrides)
        if failure is not None and not recorder.stopped:
            where = "The cell" if cell is subject.cell else "An earlier `%%tpu_step` cell"
            raise XlaMagicsError(_describe(failure, where, recorder.has_placeholders))
        recorder.end_cell()
        del failure
    for variable in subject.variables:
        if variable not in overrides.originals:
            raise XlaMagicsError(
                f"`{variable.spelling}` did not exist when the step ran. Assign it in the "
                "notebook, or in the cell: before the loop, and outside any function."
            )
    values = {variable.spelling: _plain(value) for variable, value in overrides.originals.items()}
    return dataclasses.replace(recorder.finish(), values=values, resized_loader=resized)


def _execute(cell: Cell, namespace: dict[str, Any], overrides: Overrides) -> BaseException | None:
    SourceFile(cell.filename, "", cell.text).install()
    tree = ast.parse(cell.text, cell.filename)
    overrides.rewrite(tree)
    try:
        exec(compile(tree, cell.filename, "exec", dont_inherit=True), namespace)
    except XlaMagicsError:
        raise
    except BaseException as error:
        return error
    return None


def _plain(value: Any) -> Any:
    """A value that the kernel can unpickle without importing anything."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    try:
        return ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return f"<{type(value).__name__}>"


def _describe(error: BaseException, where: str, has_placeholders: bool) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if is_users_file(frame.filename)]
    lines = [f"{where} failed before its step could be judged:"]
    lines += [f"  line {frame.lineno}, in {frame.name}: {frame.line}" for frame in shown[-4:]]
    lines.append(f"{type(error).__name__}: {str(error)[:1500]}")
    if has_placeholders:
        lines.append(
            "No step is executed here, so losses and predictions are stand-in values. "
            "If that line needs real ones, skip it while you ask."
        )
    return "\n".join(lines)
