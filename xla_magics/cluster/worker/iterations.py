"""Sees a loop that is running now go round again: the one place between two of its iterations."""

import ast
import collections
import dis
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

from xla_magics.base.frames import syntax_tree_of

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class LoopWatch:
    """Watches running frames by Python's tracing, which is slow, and so is on only in a stop."""

    def __init__(self, on_turn: Callable[[], None]) -> None:
        self._on_turn = on_turn
        self._is_open = True
        self._raises = collections.Counter[tuple[CodeType, int]]()  # by place

    def watch(self, stack: Iterable[FrameType]) -> None:
        for frame in stack:
            self._trace(frame, _Place(self._on_event, frame.f_lasti, previous=frame.f_lasti))

    def close(self) -> None:
        self._is_open = False
        if sys.gettrace() is _skip_call:
            sys.settrace(None)

    def _trace(self, frame: FrameType, place: "_Place") -> None:
        if self._is_open:
            frame.f_trace, frame.f_trace_lines = place, True
            # Within one line, Python 3.12 raises past the handlers, and 3.13 gives no line event.
            frame.f_trace_opcodes = _is_in_a_loop_of_one_line(frame.f_code, place.position)
            sys.settrace(_skip_call)  # last, since 3.12 looks only now whether opcodes are wanted

    def _on_event(self, frame: FrameType, event: str, place: "_Place") -> None:
        by_opcode = frame.f_trace_opcodes and not place.handlers  # a handler begins at its line
        if event != ("opcode" if by_opcode else "line"):
            return
        previous, place.previous = place.previous, frame.f_lasti
        place.is_due |= frame.f_lasti <= place.position <= previous
        # No handler covers the instruction of a `try:` line.
        if place.is_due and frame.f_code.co_code[frame.f_lasti] != dis.opmap["NOP"]:
            place.is_due = False
            self._turn(frame, place)

    def _turn(self, frame: FrameType, place: "_Place") -> None:
        try:
            if self._is_open:
                self._on_turn()
        except BaseException:
            # Back at the same place, one more `try` has caught it: raise in that handler too.
            here = frame.f_code, frame.f_lasti
            handlers = place.handlers - 1 if place.handlers else self._raises[here]
            self._raises[here] += 1
            # Python ends tracing after an error in it, and lastly drops that frame's function.
            frame.f_trace = functools.partial(int)
            again = replace(place, is_due=handlers > 0, handlers=handlers)
            weakref.finalize(frame.f_trace, self._trace, frame, again)
            raise


@dataclass
class _Place:
    """Where a frame stood. It is that frame's trace function."""

    on_event: Callable[[FrameType, str, "_Place"], None]
    position: int  # a jump back over this offset is a turn of a loop around it
    previous: int  # the offset at the latest event
    is_due: bool = False  # at its next event
    handlers: int = 0  # that the stop has yet to pass

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        self.on_event(frame, event, self)


def _skip_call(*_: Any) -> None:
    """The thread's trace function. It leaves new frames untraced."""


@functools.lru_cache(maxsize=256)
def _is_in_a_loop_of_one_line(code: CodeType, position: int) -> bool:
    """Whether a loop around this offset goes round by a jump that stays on one line."""
    lines: dict[int, int | None] = {}
    line = None  # an instruction without one belongs to the line before it
    for start, end, own in code.co_lines():
        line = own or line
        lines.update(dict.fromkeys(range(start, end), line))
    jumps = (step for step in dis.get_instructions(code) if step.opcode in _JUMPS)
    return any(
        jump.argval <= position <= jump.offset and lines[jump.argval] == lines[jump.offset]
        for jump in jumps
    )


def is_handled_within_iteration(stack: Iterable[FrameType]) -> bool:
    """By an `except KeyboardInterrupt` inside the innermost loop, which its turn is outside of."""
    for frame in stack:
        for first, last, is_loop in _blocks(frame.f_code.co_filename):
            if first <= frame.f_lineno <= last:
                return not is_loop
    return False


@functools.lru_cache(maxsize=32)
def _blocks(filename: str) -> list[tuple[int, int, bool]]:
    """The lines of the loops and of those `try` bodies, inner ones before the ones around them."""
    blocks = []
    for node in ast.walk(syntax_tree_of(filename)):
        if isinstance(node, ast.For | ast.While):
            blocks.append((node.lineno, node.body[-1].end_lineno or 0, True))
        elif isinstance(node, ast.Try):
            kinds = (ast.unparse(handler.type) for handler in node.handlers if handler.type)
            if any("KeyboardInterrupt" in kind for kind in kinds):
                blocks.append((node.lineno, node.body[-1].end_lineno or 0, False))
    return blocks[::-1]
