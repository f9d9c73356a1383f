"""Reads stack frames, and tells the user's code from that of libraries."""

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
# The packages whose frames stand between the code that asks for an operation and our hooks.
MACHINERY = {"torch", "torch_xla", "xla_magics", *sys.stdlib_module_names}

_INSTRUCTION_BYTES = 2

# What a traceback calls each of the notebook's files, such as "Cell In[3]", by the file's name.
labels: dict[str, str] = {}


@functools.cache
def is_users_file(name: str) -> bool:
    """Whether a file is the user's: not installed, generated, Python's own or ours."""
    installed = "site-packages" in name or "dist-packages" in name
    others = ("<frozen", "<string", "<eval_with_key", OUR_FOLDER, sysconfig.get_path("stdlib"))
    return not (installed or name.startswith(others))


def is_users_code(code: CodeType) -> bool:
    return is_users_file(code.co_filename)


def syntax_tree_of(filename: str) -> ast.Module:
    """Return the parsed source of a file or a cell. It is empty if that is not plain Python."""
    return _parse("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # a cell with a magic
        return ast.Module([], [])


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the stack's frames, innermost first, from `frame` or else from whoever iterates."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    """Return the top-level package of a frame's code, which is `__main__` for a cell."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def notebook_frames() -> Iterator[FrameType]:
    """Yield the frames on this thread's stack that run the notebook's code, innermost first."""
    return (frame for frame in frames() if package_of(frame) == "__main__")


def function_locals(frame: FrameType) -> list[tuple[str, Any]]:
    """Return the names and values of a running function's variables, without disturbing it.

    The frame of a module, a cell or a class body gives an empty list.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return []
    variables = []
    for name in dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars)):
        with contextlib.suppress(NameError, KeyError):  # it has no value yet
            variables.append((name, read_local(frame, name)))
    return variables


def read_local(frame: FrameType, name: str) -> Any:
    """Return a variable of a running function. Raise NameError or KeyError if it has no value."""
    if sys.version_info[:2] != (3, 12):
        return frame.f_locals[name]
    # In Python 3.12, reading `f_locals` rewrites the dict that `locals()` gave, and that dict keeps
    # a step's tensors alive.
    return _variable_reader()(frame, name)


def write_local(frame: FrameType, name: str, value: Any) -> None:
    """Assigns one variable of a running function."""
    variables = frame.f_locals
    variables[name] = value
    if sys.version_info < (3, 13):
        # `f_locals` is a copy. Write it back, and empty it so that it keeps no value alive.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()


@functools.cache
def _variable_reader() -> Callable[[FrameType, str], Any]:
    """Return Python's C function that reads one variable of a frame."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)
    return signature(("PyFrame_GetVar", ctypes.pythonapi))


def is_in_a_for_line(frame: FrameType) -> bool:
    """Whether the frame's `for` loop is asking for the next item."""
    instructions, position = frame.f_code.co_code, frame.f_lasti
    # While a generator runs, the position is in the cache entries that follow the instruction.
    while instructions[position] == dis.opmap.get("CACHE"):
        position -= _INSTRUCTION_BYTES
    return instructions[position] == dis.opmap["FOR_ITER"]


@functools.lru_cache(maxsize=256)
def loop_ranges(code: CodeType) -> list[tuple[int, int]]:
    """Return the offsets of the first and the last instruction of each loop."""
    jumps = (*dis.hasjrel, *dis.hasjabs)
    ends = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            ends[instruction.offset] = instruction.argval
        elif instruction.opcode in jumps and instruction.argval <= instruction.offset:
            ends.setdefault(instruction.argval, instruction.offset)  # a jump back, as in `while`
    return list(ends.items())


class CallingLine(int):
    """The number of a cell's line that called the user's code elsewhere, and the place reached.

    It is an int, so that it can stand wherever a plain line number does.
    """

    file = ""  # of the code that was called
    number = 0  # of the line in that file
    inside = ""  # that place in words: Cell In[3], line 7, in `train`

    def __eq__(self, other: object) -> bool:
        """Compare the numbers, and also the places reached if both have one."""
        if int.__eq__(self, other) is not True:
            return False
        return self.inside == getattr(other, "inside", self.inside)

    __hash__ = int.__hash__


def cell_line(filename: str, frame: FrameType | None = None) -> int | None:
    """Return the line that the cell with this file name is running, or None if it is not running.

    The result is a `CallingLine` if the innermost of the user's frames is in another cell or file.
    """
    users_frames = [each for each in frames(frame) if is_users_file(each.f_code.co_filename)]
    in_cell = next((each for each in users_frames if each.f_code.co_filename == filename), None)
    if in_cell is None:
        return None
    innermost = users_frames[0]
    if in_cell is innermost:
        return in_cell.f_lineno
    line = CallingLine(in_cell.f_lineno or 0)
    line.file = innermost.f_code.co_filename
    line.number = innermost.f_lineno
    label = os.path.basename(labels.get(line.file, line.file))
    line.inside = f"{label}, line {line.number}, in `{innermost.f_code.co_name}`"
    return line


def name_line(line: int) -> str:
    """Return a result of `cell_line` in words, for a message."""
    if isinstance(line, CallingLine):
        return f"{line.inside}, called from cell line {line}"
    return f"cell line {line}"
