"""The cores' output in the notebook: in batches, and never more than a browser can take."""

import collections
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from IPython.display import clear_output, publish_display_data

from xla_magics.base.figures import KIB, plural
from xla_magics.protocol.messages import Display, Text

_FLUSH_SECONDS = 0.1
_TAIL_SECONDS = 5.0
_TAIL_LINES = 10
_LINE_COST = 40  # a browser pays for each line as well as for each character
_LONGEST_LINE = 64 * KIB
_KEPT_LINES = 100  # of a rank that is not shown: this many first ones and last ones
_OVERWRITTEN = re.compile(r"(?m)^[^\n]*(\r(?=[^\r\n]))")
_NATIVE_FRAME = re.compile(
    r"(?ms)^\*\*\* Begin stack trace \*\*\*$.*?^\*\*\* End stack trace \*\*\*\n?"
)


class _Allowance:
    """A burst, and then a steady rate."""

    def __init__(self, burst: float, per_second: float, clock: Callable[[], float]) -> None:
        self._burst, self._per_second, self._clock = burst, per_second, clock
        self._left, self._time = burst, self._clock()

    def take(self, amount: float) -> bool:
        now = self._clock()
        self._left = min(self._burst, self._left + (now - self._time) * self._per_second)
        self._time = now
        if amount > self._left:
            return False
        self._left -= amount
        return True


class _Excerpt:
    """The first and last lines of a text of any length."""

    def __init__(self, first: int, last: int) -> None:
        self._room = first
        self._head: list[str] = []
        self._tail: collections.deque[str] = collections.deque(maxlen=last)
        self._skipped = 0
        self._partial = ""

    def __bool__(self) -> bool:
        return bool(self._head or self._tail or self._partial)

    def add(self, text: str) -> None:
        *lines, partial = (self._partial + text).split("\n")
        self._partial = _as_seen(partial)[-2 * KIB :] + "\r" * partial.endswith("\r")
        room = self._room - len(self._head)
        self._head += [_as_seen(line)[: 2 * KIB] for line in lines[:room]]
        rest, most = lines[room:], self._tail.maxlen or 0
        self._skipped += max(0, len(self._tail) + len(rest) - most)
        self._tail.extend(_as_seen(line)[: 2 * KIB] for line in rest[-most:])

    def text(self) -> str:
        gap = [f"[{plural(self._skipped, 'line')} not shown]"] if self._skipped else []
        return "\n".join([*self._head, *gap, *self._tail, self._partial.rstrip("\r")])


def _as_seen(line: str) -> str:
    """A progress bar's last state."""
    return line.rstrip("\r").rpartition("\r")[2]


class Relay:
    def __init__(self, show_all: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._show_all, self._clock = show_all, clock
        self._hidden: dict[int, _Excerpt] = {}
        self._unfinished: dict[tuple[int, str], str] = {}
        self._waiting: list[tuple[str, list[str]]] = []
        self._text_allowance = _Allowance(256 * KIB, 4 * KIB, clock)
        self._display_allowance = _Allowance(200, 2, clock)
        self._flood: _Excerpt | None = None
        self._skipped_displays = 0
        self._flushed = self._flood_shown = self._clock()
        self._stream, self._is_mid_line = "stdout", False

    def add(self, event: Text | Display) -> None:
        if event.rank != 0 and not self._show_all:
            text = event.text if isinstance(event, Text) else _as_text(event)
            self._hidden.setdefault(event.rank, _Excerpt(_KEPT_LINES, _KEPT_LINES)).add(text)
        elif isinstance(event, Display):
            self._display(event)
        else:
            self._queue(event.stream, self._prefixed(event) if self._show_all else event.text)

    def note(self, text: str) -> None:
        self.flush()
        self._end_line()
        self._write("stderr", text + "\n")

    def tick(self) -> None:
        if self._clock() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._flushed = self._clock()
        waiting, self._waiting = self._waiting, []
        for stream, parts in waiting:
            self._show(stream, _OVERWRITTEN.sub(r"\1", _NATIVE_FRAME.sub("", "".join(parts))))
        if self._flood is not None and self._flushed - self._flood_shown > _TAIL_SECONDS:
            self._end_flood()

    def close(self) -> dict[int, str]:
        """Returns what the ranks that were not shown have printed."""
        for (rank, stream), text in list(self._unfinished.items()):
            if text:
                self.add(Text(rank, stream, "\n"))
        self.flush()
        self._end_flood()
        self._end_line()
        if self._skipped_displays:
            self.note(f"[{plural(self._skipped_displays, 'display')} not shown]")
        texts = {rank: excerpt.text().strip("\n") for rank, excerpt in self._hidden.items()}
        return {rank: texts[rank] for rank in sorted(texts) if texts[rank].strip()}

    def _prefixed(self, event: Text) -> str:
        """Whole lines only, or the ranks would cut into each other's."""
        key = event.rank, event.stream
        *lines, rest = (self._unfinished.get(key, "") + event.text).split("\n")
        self._unfinished[key] = _as_seen(rest)[-_LONGEST_LINE:] + "\r" * rest.endswith("\r")
        return "".join(f"[rank {event.rank}] {_as_seen(line)}\n" for line in lines)

    def _queue(self, stream: str, text: str) -> None:
        if not self._waiting or self._waiting[-1][0] != stream:
            self._waiting.append((stream, []))
        self._waiting[-1][1].append(text)

    def _show(self, stream: str, text: str) -> None:
        if self._flood is None:
            lines = text.splitlines(keepends=True)
            shown = 0
            while shown < len(lines) and self._text_allowance.take(len(lines[shown]) + _LINE_COST):
                shown += 1
            self._write(stream, "".join(lines[:shown]))
            if shown == len(lines):
                return
            text = "".join(lines[shown:])
            self._flood, self._flood_shown = _Excerpt(0, _TAIL_LINES), self._clock()
        self._flood.add(text)

    def _end_flood(self) -> None:
        if self._flood:
            self._end_line()
            self._write("stdout", self._flood.text())
        self._flood = None

    def _display(self, event: Display) -> None:
        if not self._display_allowance.take(1):
            self._skipped_displays += 1
        elif event.data is None:
            self.flush()
            clear_output(wait=True)
        elif self._show_all and event.data.keys() == {"text/plain"}:
            self.add(Text(event.rank, "stdout", _as_text(event)))
        else:
            self.flush()
            if self._show_all and not event.update:
                self._write("stdout", f"[rank {event.rank}]\n")
            options: dict[str, Any] = {"update": True} if event.update else {}
            if event.display_id:
                options["transient"] = {"display_id": f"{event.display_id}-{event.rank}"}
            publish_display_data(event.data, event.metadata, **options)
            self._is_mid_line = False

    def _end_line(self) -> None:
        if self._is_mid_line:
            self._write(self._stream, "\n")

    def _write(self, stream: str, text: str) -> None:
        if text:
            target = getattr(sys, stream)
            target.write(text)
            target.flush()
            self._stream, self._is_mid_line = stream, not text.endswith("\n")


def _as_text(event: Display) -> str:
    return f"{event.data.get('text/plain', '')}\n" if event.data else ""
