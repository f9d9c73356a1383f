"""Which variables a running loop needs from its earlier passes, read from its bytecode."""

import bisect
import dis
import functools
import inspect
from collections.abc import Callable, Collection
from types import CodeType
from typing import NamedTuple

from xla_magics.base.frames import loop_ranges
from xla_magics.source.accesses import INSTRUCTION_BYTES, lines_by_offset
from xla_magics.source.attributes import ATTRIBUTE_OPERATIONS, attributes_in
from xla_magics.source.names import globals_read

_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
# The name of an operation on a variable has one of these in it.
_VARIABLE_KINDS = ("FAST", "DEREF", "CLOSURE", "NAME", "GLOBAL")


class _Instruction(NamedTuple):
    """One bytecode instruction, with the names that it uses and the ones that may run next."""

    opname: str
    offset: int
    line: int
    reads: frozenset[str]
    stores: frozenset[str]
    attributes: frozenset[str]
    following: tuple[int, ...]  # indices; a `for` has its body first, and then its exit


class LoopFlow:
    """How variables flow through the innermost loop around one place in a function or a cell.

    Where no loop is around that place, all of the code counts as the loop.
    """

    def __init__(self, code: CodeType, offset: int) -> None:
        self.code = code
        self._instructions = _instructions_of(code)
        self._here = self._index_at(offset)
        self.offset = self._instructions[self._here].offset
        around = [
            (first, last) for first, last in loop_ranges(code) if first <= self.offset <= last
        ]
        self.is_in_a_loop = bool(around)
        self._first, self._last = max(around, default=(0, len(code.co_code)))
        inside = self._between(self._first, self._last)
        self.reads = frozenset(name for each in inside for name in each.reads)
        self.stores = frozenset(name for each in inside for name in each.stores)
        self.attributes = frozenset(name for each in inside for name in each.attributes)

    @property
    def opname(self) -> str:
        """The name of the instruction at this place."""
        return self._instructions[self._here].opname

    @property
    def all_names(self) -> frozenset[str]:
        """The variables of the whole code, inside the loop or not."""
        return frozenset(name for each in self._instructions for name in each.reads | each.stores)

    def needs(self, name: str, readers: Collection[str] = ()) -> bool:
        """Whether the code from here may read this variable before it assigns it.

        `readers` are the variables whose functions read it.
        """
        names = {name, *readers}
        return self._reaches(self._here + 1, name, lambda each: not names.isdisjoint(each.reads))

    def needs_afterwards(self, name: str) -> bool:
        """Whether the code after this `for` loop may read the variable before it assigns it."""
        if self.opname != "FOR_ITER":
            return False
        after_the_loop = self._instructions[self._here].following[1]
        return self._reaches(after_the_loop, name, lambda each: name in each.reads)

    def assigns_in_every_pass(self, name: str) -> bool:
        """Whether no pass of this loop can end without assigning the variable."""
        return self._assigns_in_every_pass(self._here, name)

    def inner_loop_assigns_in_every_pass(self, name: str) -> bool:
        """Whether a loop inside this one assigns the variable in each of its passes.

        That is true of a batch, and of what is computed from it.
        """
        inside = self._between(self._first + 1, self._last)
        heads = (self._index_at(each.offset) for each in inside if each.opname == "FOR_ITER")
        return any(self._assigns_in_every_pass(head, name) for head in heads)

    def _assigns_in_every_pass(self, index: int, name: str) -> bool:
        head = self._instructions[index]
        last = dict(loop_ranges(self.code)).get(head.offset, self._last)
        if not any(name in each.stores for each in self._between(head.offset, last)):
            return False
        return not self._reaches(index + 1, name, lambda each: each is head)

    def _reaches(self, start: int, name: str, is_goal: Callable[[_Instruction], bool]) -> bool:
        """Whether some path gets to a goal without assigning the variable."""
        waiting, seen = [start], {start}
        while waiting:
            instruction = self._instructions[waiting.pop()]
            if is_goal(instruction):
                return True
            if name not in instruction.stores:
                waiting += set(instruction.following) - seen
                seen.update(instruction.following)
        return False

    def _between(self, first: int, last: int) -> list[_Instruction]:
        """A loop's instructions, with its handlers, which Python moves to the end of the code."""
        lines = {each.line for each in self._instructions if first <= each.offset <= last} - {0}
        body = range(min(lines, default=0) + 1, max(lines, default=0) + 1)
        return [
            each for each in self._instructions if first <= each.offset <= last or each.line in body
        ]

    def _index_at(self, offset: int) -> int:
        return bisect.bisect_right(self._instructions, offset, key=lambda each: each.offset) - 1


@functools.lru_cache(maxsize=64)
def flow_at(code: CodeType, offset: int) -> LoopFlow:
    """The `LoopFlow` of this place in the code, from a cache."""
    return LoopFlow(code, offset)


@functools.lru_cache(maxsize=64)
def _instructions_of(code: CodeType) -> list[_Instruction]:
    """The code's instructions, each with those that it may lead to.

    A `for` loop that is entered is taken to run at least once.
    """
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    index_of = {each.offset: index for index, each in enumerate(listed)}
    handlers = _handlers_by_offset(bytecode, listed, index_of)
    lines = lines_by_offset(code)
    is_a_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    instructions = []
    for index, each in enumerate(listed):
        following = [] if each.opname in (*_ALWAYS_JUMPS, *_ENDS) else [index + 1]
        if each.opcode in (*dis.hasjrel, *dis.hasjabs):
            following.append(index_of[each.argval])
        if each.opname == "GET_ITER":
            following = [_past_the_first_test(listed, index + 1)]
        if each.offset in handlers:
            following.append(handlers[each.offset])
        reads, stores = _variables_used(each, is_a_function)
        instructions.append(
            _Instruction(
                opname=each.opname,
                offset=each.offset,
                line=lines.get(each.offset) or 0,
                reads=reads,
                stores=stores,
                attributes=_attributes_of(each),
                following=tuple(target for target in following if target < len(listed)),
            )
        )
    return instructions


def _handlers_by_offset(
    bytecode: dis.Bytecode, listed: list[dis.Instruction], index_of: dict[int, int]
) -> dict[int, int]:
    """For each offset in a `try`, the index of the instruction that an error there leads to."""
    handlers = {}
    for entry in getattr(bytecode, "exception_entries", ()):  # since Python 3.11
        target = index_of[entry.target]
        if listed[target + 1].opname != "WITH_EXCEPT_START":  # a `with` raises the error again
            for offset in range(entry.start, entry.end, INSTRUCTION_BYTES):
                handlers[offset] = target
    return handlers


def _attributes_of(instruction: dis.Instruction) -> frozenset[str]:
    if isinstance(instruction.argval, CodeType):
        return attributes_in(instruction.argval)
    return frozenset([instruction.argval] if instruction.opname in ATTRIBUTE_OPERATIONS else ())


def _past_the_first_test(listed: list[dis.Instruction], start: int) -> int:
    """The index at which a `for` loop's body begins, or `start` if no loop is there."""
    index = start
    while listed[index].opname == "EXTENDED_ARG":
        index += 1
    return index + 1 if listed[index].opname == "FOR_ITER" else start


def _variables_used(
    instruction: dis.Instruction, is_in_a_function: bool
) -> tuple[frozenset[str], frozenset[str]]:
    """The variables that an instruction reads, and those that it assigns or deletes."""
    opname, argument = instruction.opname, instruction.argval
    nothing = frozenset[str]()
    if isinstance(argument, CodeType):
        return globals_read(argument), nothing
    is_in_a_comprehension = "FAST" in opname and not is_in_a_function
    if is_in_a_comprehension or not any(kind in opname for kind in _VARIABLE_KINDS):
        return nothing, nothing
    names = argument if isinstance(argument, tuple) else (argument,)  # 3.13 joins two instructions
    if opname == "STORE_FAST_LOAD_FAST":
        return frozenset(names[1:]) - {names[0]}, frozenset(names[:1])
    if opname.startswith("LOAD"):
        return frozenset(names), nothing
    return nothing, frozenset(names)
