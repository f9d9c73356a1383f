"""Tell the user's code from that of libraries, in a file name or on a thread's stack."""

import dis
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
MACHINERY = {"torch", "torch_xla", "xla_magics", *sys.stdlib_module_names}

labels: dict[str, str] = {}  # what a traceback calls each of the notebook's files: Cell In[3]


@functools.cache
def is_users_file(name: str) -> bool:
    installed = "site-packages" in name or "dist-packages" in name
    others = ("<frozen", "<string", "<eval_with_key", OUR_FOLDER, sysconfig.get_path("stdlib"))
    return not (installed or name.startswith(others))


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first, from `frame` or else from whoever iterates."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def notebook_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if package_of(frame) == "__main__")


def function_locals(frame: FrameType) -> list[tuple[str, Any]]:
    if frame.f_code.co_name == "<module>":
        return []
    snapshot = frame.f_locals
    items = list(snapshot.items())
    if type(snapshot) is dict:  # before Python 3.13 this copy would keep the step's tensors alive
        snapshot.clear()
    return items


def is_in_a_for_line(frame: FrameType) -> bool:
    """Its `for` loop is asking for the next item."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]


class Line(int):
    """A line of the cell that has called the user's code elsewhere, and the line reached there."""

    file, number = "", 0
    inside = ""  # Cell In[3], line 7, in `train`

    def __eq__(self, other: object) -> bool:
        return int.__eq__(self, other) is True and self.inside == getattr(
            other, "inside", self.inside
        )

    __hash__ = int.__hash__


def cell_line(filename: str, frame: FrameType | None = None) -> int | None:
    own = [each for each in frames(frame) if is_users_file(each.f_code.co_filename)]
    in_cell = next((each for each in own if each.f_code.co_filename == filename), None)
    if in_cell is None or in_cell is own[0]:
        return in_cell.f_lineno if in_cell else None
    line, code = Line(in_cell.f_lineno or 0), own[0].f_code
    line.file, line.number = code.co_filename, own[0].f_lineno
    label = labels.get(line.file, line.file)
    line.inside = f"{os.path.basename(label)}, line {line.number}, in `{code.co_name}`"
    return line


def name_line(line: int) -> str:
    if isinstance(line, Line):
        return f"{line.inside}, called from cell line {line}"
    return f"cell line {line}"
