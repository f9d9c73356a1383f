"""The variables that compiled code uses, each with the attributes and keys that it names."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_GLOBAL_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_IDLE = ("EXTENDED_ARG", "NOP", "PUSH_NULL")  # they may stand between a variable and its attribute
INSTRUCTION_BYTES = 2


class PathStep(NamedTuple):
    """One attribute or constant key on the way from a variable to a part of it."""

    is_attribute: bool
    label: Any  # its name, or a key


class Access(NamedTuple):
    """One use of a variable, as `history["loss"]` or `CFG.best = 0` is."""

    name: str
    steps: tuple[PathStep, ...]
    line: int
    is_store: bool  # the last step is assigned; with no step, the variable itself
    is_local: bool


class Usage(NamedTuple):
    """What one function or cell uses, with the lambdas, comprehensions and class bodies in it."""

    accesses: tuple[Access, ...]
    words: frozenset[str]  # the attributes that it reads, and its text constants
    definitions: tuple[CodeType, ...]  # of the functions that a cell or a class in it defines


def lines_by_offset(code: CodeType) -> dict[int, int | None]:
    """The line of the instruction at each offset, or None for one that has no line."""
    return {
        offset: line
        for start, end, line in code.co_lines()
        for offset in range(start, end, INSTRUCTION_BYTES)
    }


@functools.lru_cache(maxsize=1024)
def usage_of(code: CodeType) -> Usage:
    """The variables, words and definitions in a function's or a cell's bytecode."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _IDLE]
    lines = lines_by_offset(code)
    accesses: list[Access] = []
    words: set[str] = set()
    definitions: list[CodeType] = []
    for index, instruction in enumerate(instructions):
        accesses += _accesses_at(instructions, index, lines.get(instruction.offset) or 0)
        constant: Any = instruction.argval if instruction.opcode in dis.hasconst else None
        if instruction.opname in ATTRIBUTE_LOADS:
            words.add(instruction.argval)
        elif _is_definition(constant, code):
            definitions.append(constant)
        elif isinstance(constant, CodeType):
            inner = usage_of(constant)
            accesses += (access for access in inner.accesses if _is_seen_outside(access, constant))
            words |= inner.words
            definitions += inner.definitions
        elif (
            _opname(instructions, index + 1) != "STORE_SUBSCR"
        ):  # a key that is assigned is not read
            texts = constant if type(constant) in (tuple, frozenset) else [constant]
            words.update(text for text in texts or () if type(text) is str)
    return Usage(tuple(accesses), frozenset(words), tuple(definitions))


def _accesses_at(instructions: list[dis.Instruction], index: int, line: int) -> Iterator[Access]:
    """The uses of variables that begin at this instruction."""
    opname, argument = instructions[index].opname, instructions[index].argval
    if opname in ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST"):
        yield Access(argument, (), line, is_store=True, is_local=opname == "STORE_FAST")
        return
    is_local = opname.startswith(_LOCAL_LOADS) and opname != "LOAD_FAST_AND_CLEAR"
    if not (is_local or opname in _GLOBAL_LOADS):
        return
    *earlier, name = argument if type(argument) is tuple else [argument]  # 3.13 joins two loads
    if opname.startswith("LOAD"):
        for each in earlier:
            yield Access(each, (), line, is_store=False, is_local=True)
    steps, is_store = _steps_from(instructions, index + 1)
    yield Access(name, steps, line, is_store, is_local)


def _steps_from(
    instructions: list[dis.Instruction], index: int
) -> tuple[tuple[PathStep, ...], bool]:
    """The attributes and constant keys that follow a variable, and whether the last is assigned."""
    steps = []
    while True:
        opname, following = _opname(instructions, index), _opname(instructions, index + 1)
        if opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            steps.append(PathStep(is_attribute=True, label=instructions[index].argval))
            is_store = opname == "STORE_ATTR"
            index += 1
        elif opname == "LOAD_CONST" and following in ("BINARY_SUBSCR", "STORE_SUBSCR"):
            steps.append(PathStep(is_attribute=False, label=instructions[index].argval))
            is_store = following == "STORE_SUBSCR"
            index += 2
        else:
            return tuple(steps), False
        if is_store:
            return tuple(steps), True


def _opname(instructions: list[dis.Instruction], index: int) -> str:
    return instructions[index].opname if index < len(instructions) else ""


def _is_definition(constant: object, outer: CodeType) -> bool:
    """Whether a constant is a named function outside any other, which runs only if called."""
    if not isinstance(constant, CodeType) or outer.co_flags & inspect.CO_OPTIMIZED:
        return False
    return bool(constant.co_flags & inspect.CO_OPTIMIZED) and not constant.co_name.startswith("<")


def _is_seen_outside(access: Access, inner: CodeType) -> bool:
    """Whether an access in nested code is to a variable of the code around it.

    It is not for an inner function's own variables, or for the attributes of a class body.
    """
    if access.is_local:
        return access.name in inner.co_freevars
    is_class_body = not inner.co_flags & inspect.CO_OPTIMIZED
    return not (is_class_body and access.name in _stored_names(inner))


@functools.lru_cache(maxsize=256)
def _stored_names(code: CodeType) -> frozenset[str]:
    """The attributes that a class body assigns without first reading a global of that name."""
    loaded, stored = set[str](), set[str]()
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_NAME" and each.argval not in stored:
            loaded.add(each.argval)
        elif each.opname == "STORE_NAME":
            stored.add(each.argval)
    return frozenset(stored - loaded)
