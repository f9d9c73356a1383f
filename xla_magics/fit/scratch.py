"""The scratch process: it imports torch_xla once, then forks a child for each run of the cell."""

import ast
import contextlib
import dataclasses
import importlib
import numbers
import os
import pickle
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.fit.files import FileGuard
from xla_magics.fit.graphs import Capture
from xla_magics.fit.jobs import Setting, Subject
from xla_magics.fit.places import is_users_file
from xla_magics.fit.variables import Overrides
from xla_magics.processes import die_with_parent
from xla_magics.runtime import capture, capture_replicas
from xla_magics.runtime.capture_loaders import resize_loaders
from xla_magics.transfer.cell import Cell, Source

# Slow to import and safe to fork after: once a run has needed them, later runs inherit them.
_WORTH_KEEPING = {
    "accelerate",
    "lightning",
    "pandas",
    "sklearn",
    "timm",
    "torchvision",
    "transformers",
}


def serve(connection: Connection, folder: Path) -> None:
    subject = connection.recv_bytes()  # unpickled only in the children: it runs the user's code
    server = os.getpid()
    while True:
        setting = connection.recv_bytes()
        _import_what_was_needed(folder / "modules")
        child = os.fork()
        if child == 0:
            try:
                die_with_parent(server)
                connection.close()
                _answer(subject, setting, folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _import_what_was_needed(listing: Path) -> None:
    for name in listing.read_text().split() if listing.exists() else ():
        with contextlib.suppress(Exception):  # the cell will import it again, and report that
            importlib.import_module(name)


def _answer(subject: bytes, setting: bytes, folder: Path) -> None:
    with (
        open(folder / "answer", "wb") as answer,
        open(folder / "modules", "w") as modules,
    ):
        outcome: Capture | str
        try:
            outcome = _run(pickle.loads(subject), pickle.loads(setting), folder)
        except XlaMagicsError as error:
            outcome = str(error)
        pickle.dump(outcome, answer)
        print(*(name for name in sys.modules if name.split(".")[0] in _WORTH_KEEPING), file=modules)


def _run(subject: Subject, setting: Setting, folder: Path) -> Capture:
    given = capture_replicas.become_rank_zero(subject.cores, subject.spmd)
    recorder = capture.Recorder(subject.cell.filename, setting.autocast, subject.spmd)
    tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    FileGuard(Path(tempfile.tempdir), lambda: recorder.has_placeholders).install()
    namespace = subject.snapshot.restore()
    namespace.update(given)
    os.environ["WANDB_MODE"] = "disabled"  # stand-in losses belong in nobody's dashboard
    recorder.install()
    overrides = Overrides(dict(setting.values), subject.variables)
    overrides.start(namespace)
    resized = _resize_notebook_loaders(subject, setting, overrides)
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


def _resize_notebook_loaders(subject: Subject, setting: Setting, overrides: Overrides) -> bool:
    if subject.batch not in overrides.originals:
        return False
    assert subject.batch is not None
    old = overrides.originals[subject.batch]
    return resize_loaders(old, dict(setting.values).get(subject.batch, old))


def _execute(cell: Cell, namespace: dict[str, Any], overrides: Overrides) -> BaseException | None:
    Source(cell.filename, "", cell.text).install()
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


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    serve(Connection(int(sys.argv[2])), Path(sys.argv[3]))
