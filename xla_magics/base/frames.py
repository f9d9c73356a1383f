"""Tell the user's code from that of libraries, in a file name or on a thread's stack."""

import ast
import contextlib
import ctypes
import dis
import functools
import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
MACHINERY = {"torch", "torch_xla", "xla_magics", *sys.stdlib_module_names}

labels: dict[str, str] = {}  # what a traceback calls each of the notebook's files: Cell In[3]


@functools.cache
def is_users_file(name: str) -> bool:
    installed = "site-packages" in name or "dist-packages" in name
    others = ("<frozen", "<string", "<eval_with_key", OUR_FOLDER, sysconfig.get_path("stdlib"))
    return not (installed or name.startswith(others))


def is_users_code(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


def syntax_tree_of(filename: str) -> ast.Module:
    """The parsed source of a file or a cell. It is empty where that is not plain Python."""
    return _parse("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # a cell with a magic
        return ast.Module([], [])


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first, from `frame` or else from whoever iterates."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def notebook_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if package_of(frame) == "__main__")


def function_locals(frame: FrameType) -> list[tuple[str, Any]]:
    """The variables of a running function, read without changing anything that it can see."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return []
    variables = []
    for name in dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars)):
        with contextlib.suppress(NameError, KeyError):  # it has no value yet
            variables.append((name, read_local(frame, name)))
    return variables


def read_local(frame: FrameType, name: str) -> Any:
    """One variable of a running function. Raises NameError or KeyError if it has no value."""
    if sys.version_info[:2] != (3, 12):
        return frame.f_locals[name]
    # There, `f_locals` rewrites the dict that `locals()` gave, and keeps a step's tensors alive.
    return _variable_reader()(frame, name)


def write_local(frame: FrameType, name: str, value: Any) -> None:
    """Assigns one variable of a running function."""
    variables = frame.f_locals
    variables[name] = value
    if sys.version_info < (3, 13):  # there it is a copy, which must not keep the values alive
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()


@functools.cache
def _variable_reader() -> Callable[[FrameType, str], Any]:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    return signature(("PyFrame_GetVar", ctypes.pythonapi))


def is_in_a_for_line(frame: FrameType) -> bool:
    """Whether the frame's `for` loop is asking for the next item."""
    instructions, position = frame.f_code.co_code, frame.f_lasti
    while instructions[position] == dis.opmap.get("CACHE"):  # where it waits for a generator
        position -= 2
    return instructions[position] == dis.opmap["FOR_ITER"]


@functools.lru_cache(maxsize=256)
def loop_ranges(code: CodeType) -> list[tuple[int, int]]:
    """The offsets of the first and the last instruction of each loop."""
    ends = {}
    for step in dis.get_instructions(code):
        if step.opname == "FOR_ITER":
            ends[step.offset] = step.argval
        elif step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval <= step.offset:
            ends.setdefault(step.argval, step.offset)
    return list(ends.items())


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
