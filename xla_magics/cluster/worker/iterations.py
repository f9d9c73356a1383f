"""Sees a loop that is running now go round again: the one place between two of its iterations.

The end of an iteration is a jump back over the place of the sync. Python's tracing sees it: by
line, or by opcode in a loop of one line.
"""

import ast
import collections
import dis
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import CodeType, FrameType

from xla_magics.base.frames import syntax_tree_of

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class LoopWatch:
    """Calls `on_turn` each time that a loop in a watched frame goes round.

    Python's tracing is slow, so this is on only during a stop.
    """

    def __init__(self, on_turn: Callable[[], None]) -> None:
        self._on_turn = on_turn
        self._is_open = True
        self._raises = collections.Counter[tuple[CodeType, int]]()  # stops, by code and offset

    def watch(self, stack: Iterable[FrameType]) -> None:
        """Watch the loops around the places where these frames stand."""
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
        """Handle a frame's trace event, and see whether it has jumped back over its place."""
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
        """Call `on_turn`. If that raises, watch the frame again, since the cell may catch it."""
        try:
            if self._is_open:
                self._on_turn()
        except BaseException:
            # Back at the same place, one more `try` has caught it: raise in that handler too.
            here = frame.f_code, frame.f_lasti
            handlers = place.handlers - 1 if place.handlers else self._raises[here]
            self._raises[here] += 1
            # Python ends tracing after an error in a trace function, and as its last act drops the
            # frame's. So give the frame a throwaway object, and trace again when that is freed.
            frame.f_trace = functools.partial(int)
            again = replace(place, is_due=handlers > 0, handlers=handlers)
            weakref.finalize(frame.f_trace, self._trace, frame, again)
            raise


@dataclass
class _Place:
    """The place where a frame stood when it was first watched.

    It is that frame's trace function.
    """

    on_event: Callable[[FrameType, str, "_Place"], None]
    position: int  # a jump back over this offset is a turn of a loop around it
    previous: int  # the offset at the latest event
    is_due: bool = False  # the loop has gone round, and `on_turn` is yet to be called
    handlers: int = 0  # the `except` clauses that the stop has yet to pass

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        self.on_event(frame, event, self)


def _skip_call(*_: object) -> None:
    """Leave a new frame untraced. This is the thread's trace function."""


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
    """Whether an `except KeyboardInterrupt` inside the innermost loop is around this place.

    A stop at the loop's turn would be outside that `try`, and so would miss the user's handler.
    """
    for frame in stack:
        for first, last, is_loop in _blocks(frame.f_code.co_filename):
            if first <= frame.f_lineno <= last:
                return not is_loop
    return False


@functools.lru_cache(maxsize=32)
def _blocks(filename: str) -> list[tuple[int, int, bool]]:
    """Return the first and last lines of a file's loops, and of its `try` bodies that catch a stop.

    Each comes with whether it is a loop, and inner blocks come before the ones around them.
    """
    blocks = []
    for node in ast.walk(syntax_tree_of(filename)):
        if isinstance(node, ast.For | ast.While):
            blocks.append((node.lineno, node.body[-1].end_lineno or 0, True))
        elif isinstance(node, ast.Try):
            kinds = (ast.unparse(handler.type) for handler in node.handlers if handler.type)
            if any("KeyboardInterrupt" in kind for kind in kinds):
                blocks.append((node.lineno, node.body[-1].end_lineno or 0, False))
    return blocks[::-1]
