"""Sees a loop that is running now go round again: the one place between two of its iterations."""

import ast
import collections
import dis
import functools
import linecache
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

from xla_magics.base.places import frames


class LoopWatch:
    """By Python's tracing, which is slow: it is on only while a cell is being stopped."""

    def __init__(self, on_turn: Callable[[], None]) -> None:
        self._on_turn = on_turn
        self._is_open = True
        self._raises = collections.Counter[tuple[CodeType, int]]()  # by place

    def watch(self, stack: Iterable[FrameType]) -> None:
        callees = {frame.f_back: frame.f_code for frame in frames()}
        for frame in stack:
            self._trace(frame, _Place(self._on_line, frame.f_lasti, frame.f_lineno, callees[frame]))

    def close(self) -> None:
        self._is_open = False
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _trace(self, frame: FrameType, place: "_Place") -> None:
        if self._is_open:
            sys.settrace(self._on_call)
            frame.f_trace, frame.f_trace_lines = place, True

    def _on_line(self, frame: FrameType, place: "_Place") -> None:
        before, place.line = place.line, frame.f_lineno
        # Within one line, Python 3.12 raises past the handlers, and 3.13 gives no event.
        place.is_due |= frame.f_lasti <= place.position and place.line != before
        # No handler covers the instruction of a `try:` line.
        if place.is_due and frame.f_code.co_code[frame.f_lasti] != dis.opmap["NOP"]:
            place.is_due = False
            self._turn(frame, place, frame)

    def _on_call(self, callee: FrameType, *_: Any) -> None:
        """For a loop on one line: it makes the same call again."""
        caller = callee.f_back
        if not (caller and isinstance(place := caller.f_trace, _Place)):
            return
        if callee.f_code is place.callee and caller.f_lasti <= place.position:
            self._turn(caller, place, callee)

    def _turn(self, frame: FrameType, place: "_Place", traced: FrameType) -> None:
        try:
            if self._is_open:
                self._on_turn()
        except BaseException:
            # Back at the same place, one more `try` has caught it: raise in that handler too.
            here = frame.f_code, frame.f_lasti
            handlers = place.handlers - 1 if place.handlers else self._raises[here]
            self._raises[here] += 1
            # Python ends tracing after an error in it, and lastly drops that frame's function.
            traced.f_trace = functools.partial(int)
            again = replace(place, is_due=handlers > 0, handlers=handlers)
            weakref.finalize(traced.f_trace, self._trace, frame, again)
            raise


@dataclass
class _Place:
    """Where a frame stood. It is that frame's trace function."""

    on_line: Callable[[FrameType, "_Place"], None]
    position: int
    line: int
    callee: CodeType
    is_due: bool = False  # at its next line
    handlers: int = 0  # that the stop has yet to pass

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "line":
            self.on_line(frame, self)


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
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    except SyntaxError:  # a cell with a magic
        return []
    blocks = []
    for node in nodes:
        if isinstance(node, ast.For | ast.While):
            blocks.append((node.lineno, node.body[-1].end_lineno or 0, True))
        elif isinstance(node, ast.Try):
            kinds = (ast.unparse(handler.type) for handler in node.handlers if handler.type)
            if any("KeyboardInterrupt" in kind for kind in kinds):
                blocks.append((node.lineno, node.body[-1].end_lineno or 0, False))
    return blocks[::-1]
