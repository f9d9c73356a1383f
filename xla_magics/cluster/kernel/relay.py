"""Shows the cores' output in the notebook: in batches, and never more than a browser can take."""

import base64
import collections
import dataclasses
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from IPython.display import clear_output, publish_display_data

from xla_magics.base.figures import KIB, plural
from xla_magics.cluster.kernel.bar_panel import BarPanel
from xla_magics.cluster.messages import Bar, Display, Text

_FLUSH_SECONDS = 0.1
_TAIL_SECONDS = 5.0
_TAIL_LINES = 10
_LINE_COST = 40  # a browser pays for each line as well as for each character
_LONGEST_LINE = 64 * KIB
_KEPT_LINE_LENGTH = 2 * KIB  # of a line that is held back
_KEPT_LINES = 100  # of a rank that is not shown: this many first ones and last ones
_KEPT_IMAGES = 4  # of such a rank
_HELD_DISPLAYS = 50  # the latest of a flood
_OVERWRITTEN = re.compile(r"(?m)^[^\n]*(\r(?=[^\r\n]))")
_NATIVE_FRAME = re.compile(
    r"(?ms)^\*\*\* Begin stack trace \*\*\*$.*?^\*\*\* End stack trace \*\*\*\n?"
)


class _Allowance:
    """A rate limit, which allows a burst and then a steady rate."""

    def __init__(self, burst: float, per_second: float, clock: Callable[[], float]) -> None:
        self._burst = burst
        self._per_second = per_second
        self._clock = clock
        self._left = burst
        self._time = self._clock()

    def take(self, amount: float) -> bool:
        """Spends this amount if that much is left, and returns whether it was."""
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
        self._most_head_lines = first
        self._head: list[str] = []
        self._tail: collections.deque[str] = collections.deque(maxlen=last)
        self._skipped = 0
        self._partial = ""

    def __bool__(self) -> bool:
        return bool(self._head or self._tail or self._partial)

    def add(self, text: str) -> None:
        *lines, partial = (self._partial + text).split("\n")
        self._partial = _as_seen(partial)[-_KEPT_LINE_LENGTH:]
        if partial.endswith("\r"):
            self._partial += "\r"
        room = self._most_head_lines - len(self._head)
        self._head += [_as_seen(line)[:_KEPT_LINE_LENGTH] for line in lines[:room]]
        rest, most = lines[room:], self._tail.maxlen or 0
        self._skipped += max(0, len(self._tail) + len(rest) - most)
        self._tail.extend(_as_seen(line)[:_KEPT_LINE_LENGTH] for line in rest[-most:])

    def text(self) -> str:
        gap = [f"[{plural(self._skipped, 'line')} not shown]"] if self._skipped else []
        return "\n".join([*self._head, *gap, *self._tail, self._partial.rstrip("\r")])


def _as_seen(line: str) -> str:
    """Returns what follows a line's last carriage return, which is a progress bar's last state."""
    return line.rstrip("\r").rpartition("\r")[2]


class Relay:
    """Shows one step's text, displays and progress bars. Only rank 0's, unless `show_all`."""

    def __init__(
        self,
        show_all: bool,
        clock: Callable[[], float] = time.monotonic,
        updates_in_place: bool = True,
        after_clear: Callable[[], object] = lambda: None,
    ) -> None:
        """`updates_in_place` is False in a terminal. `after_clear` follows a `clear_output()`."""
        self._show_all = show_all
        self._clock = clock
        self._updates_in_place = updates_in_place
        self._after_clear = after_clear
        self._bars = BarPanel()
        self.hidden_images: dict[int, collections.deque[str]] = {}  # as data URLs
        self._held: collections.deque[Display] = collections.deque()  # over their allowance
        self._updates: dict[tuple[int, str | None], Display] = {}  # only the latest of each
        self._is_clear_due = False
        self._hidden: dict[int, _Excerpt] = {}  # the text of each rank that is not shown
        self._unfinished: dict[tuple[int, str], str] = {}  # open lines, by rank and stream
        self._waiting: list[tuple[str, list[str]]] = []  # streams and texts to flush
        self._text_allowance = _Allowance(burst=256 * KIB, per_second=4 * KIB, clock=clock)
        self._display_allowance = _Allowance(burst=200, per_second=2, clock=clock)
        self._flood: _Excerpt | None = None  # the text that is over its allowance
        self._skipped_displays = 0
        self._flushed = self._flood_shown = self._clock()
        self._update_allowance = _Allowance(burst=200, per_second=10, clock=clock)
        self._stream = "stdout"  # the one that was last written to
        self._open_line = ""  # what it has had since its last newline

    def add(self, event: Text | Display | Bar) -> None:
        """Takes one piece of a core's output, to be shown by a later flush or kept as hidden."""
        if event.rank != 0 and not self._show_all:
            self._hide(event)
        elif isinstance(event, Bar):
            self._set_bar(event.rank, event.key, event.text)
        elif isinstance(event, Display):
            self._display(event)
        else:
            self._queue(event.stream, self._prefixed(event) if self._show_all else event.text)

    def note(self, text: str) -> None:
        """Shows a message of our own at once, on a line of its own on stderr."""
        self.flush()
        stream, bar = self._stream, self._open_line
        if "\r" in bar:  # the note takes the bar's line, and the bar goes on below
            self._write(stream, f"\r{text.ljust(len(_as_seen(bar)))}\n\r{_as_seen(bar)}")
            return
        self._end_line()
        self._write("stderr", text + "\n")

    def tick(self) -> None:
        """Flushes, if the last flush was long enough ago."""
        if self._clock() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Shows what is waiting, as far as the allowances go."""
        self._flushed = self._clock()
        if self._is_clear_due:
            self._is_clear_due = False
            self._open_line = ""
            clear_output(wait=True)
            self._bars.forget_display()
            self._after_clear()
        waiting, self._waiting = self._waiting, []
        for stream, parts in waiting:
            text = _NATIVE_FRAME.sub("", "".join(parts))
            self._show(stream, _OVERWRITTEN.sub(r"\1", text))
        if self._flood is not None and self._flushed - self._flood_shown > _TAIL_SECONDS:
            self._end_flood()
        while self._held and self._display_allowance.take(1):
            self._publish(self._held.popleft())
        while self._updates and self._update_allowance.take(1):
            oldest = next(iter(self._updates))
            self._publish(self._updates.pop(oldest))
        if self._updates_in_place:
            self._bars.show()
        elif (lines := self._bars.lines) and _as_seen(self._open_line) != lines[-1]:
            self._write("stderr", f"\r{lines[-1]}")

    def close(self) -> dict[int, str]:
        """Shows all that is left. Returns, by rank, the text of those that were not shown."""
        for (rank, stream), text in list(self._unfinished.items()):
            if text.strip():
                self.add(Text(rank, stream, "\n"))
        for line in self._bars.take_all():  # where the cell was stopped, or failed
            self._queue("stderr", f"{line}\n")
        self.flush()
        self._end_flood()
        self._end_line()
        if self._skipped_displays:
            self._write("stderr", f"[{plural(self._skipped_displays, 'display')} not shown]\n")
        for event in (*self._held, *self._updates.values()):
            self._publish(event)
        texts = {rank: excerpt.text().strip("\n") for rank, excerpt in self._hidden.items()}
        return {rank: texts[rank] for rank in sorted(texts) if texts[rank].strip()}

    def _hide(self, event: Text | Display | Bar) -> None:
        if isinstance(event, Bar):
            return
        text = event.text if isinstance(event, Text) else _as_text(event)
        self._hidden.setdefault(event.rank, _Excerpt(_KEPT_LINES, _KEPT_LINES)).add(text)
        if isinstance(event, Display) and (image := _as_image(event)):
            kept = self.hidden_images.setdefault(event.rank, collections.deque(maxlen=_KEPT_IMAGES))
            kept.append(image)

    def _set_bar(self, rank: int, key: object, text: str | None) -> None:
        self._bars.set(rank, key, f"[rank {rank}] {text}" if text and self._show_all else text)

    def _prefixed(self, event: Text) -> str:
        """Returns the finished lines, each with its rank. Parts of lines would mix the ranks up."""
        key = event.rank, event.stream
        *lines, rest = (self._unfinished.get(key, "") + event.text).split("\n")
        seen = _as_seen(rest)[-_LONGEST_LINE:]
        is_bar = "\r" in rest  # a progress bar that the cell prints by itself
        opening = "\r" if is_bar else ""
        ending = "\r" if rest.endswith("\r") else ""
        self._unfinished[key] = opening + seen + ending
        self._set_bar(event.rank, event.stream, seen if is_bar and seen else None)
        return "".join(f"[rank {event.rank}] {_as_seen(line)}\n" for line in lines)

    def _queue(self, stream: str, text: str) -> None:
        if not self._waiting or self._waiting[-1][0] != stream:
            self._waiting.append((stream, []))
        self._waiting[-1][1].append(text)

    def _show(self, stream: str, text: str) -> None:
        """Writes as many lines as the allowance has room for, and adds the rest to the flood."""
        if self._flood is None:
            lines = text.splitlines(keepends=True)
            shown = 0
            while shown < len(lines) and self._text_allowance.take(len(lines[shown]) + _LINE_COST):
                shown += 1
            self._write(stream, "".join(lines[:shown]))
            if shown == len(lines):
                return
            text = "".join(lines[shown:])
            self._flood = _Excerpt(0, _TAIL_LINES)
            self._flood_shown = self._clock()
        self._flood.add(text)

    def _end_flood(self) -> None:
        """Shows the last lines of the text that was over the allowance."""
        if self._flood:
            self._end_line()
            self._write("stdout", self._flood.text())
        self._flood = None

    def _display(self, event: Display) -> None:
        if event.data is None:  # `clear_output()`, which would clear all that waits anyway
            self._waiting = []
            self._flood = None
            self._skipped_displays = 0
            self._held.clear()
            self._updates.clear()
            self._is_clear_due = True
        elif event.update:
            self._update(event)
        elif self._show_all and event.data.keys() == {"text/plain"} and not event.display_id:
            self.add(Text(event.rank, "stdout", _as_text(event)))
        elif not self._held and self._display_allowance.take(1):
            self.flush()
            self._publish(event)
        else:
            self._held.append(event)
            if len(self._held) > _HELD_DISPLAYS:
                self._held.popleft()
                self._skipped_displays += 1

    def _update(self, event: Display) -> None:
        """Queues a display's update, and applies it to that display if it is still held back."""
        key = event.rank, event.display_id
        for place, held in enumerate(self._held):
            if (held.rank, held.display_id) == key:
                self._held[place] = dataclasses.replace(event, update=False)
        self._updates[key] = event

    def _publish(self, event: Display) -> None:
        if self._show_all and not event.update:
            self._write("stdout", f"[rank {event.rank}]\n")
        options: dict[str, Any] = {"update": True} if event.update else {}
        if event.display_id:
            options["transient"] = {"display_id": f"{event.display_id}-{event.rank}"}
        publish_display_data(event.data, event.metadata, **options)
        if not event.update:
            self._open_line = ""

    def _end_line(self) -> None:
        if self._open_line:
            self._write(self._stream, "\n")

    def _write(self, stream: str, text: str) -> None:
        if text:
            target = getattr(sys, stream)
            target.write(text)
            target.flush()
            earlier = self._open_line if stream == self._stream else ""
            line = (earlier + text).rpartition("\n")[2]
            self._stream = stream
            self._open_line = line[-_KEPT_LINE_LENGTH:]


def _as_image(event: Display) -> str | None:
    """Returns a display's image as a data URL, if it has one."""
    for kind in ("image/png", "image/jpeg"):
        if content := (event.data or {}).get(kind):
            text = base64.b64encode(content).decode() if isinstance(content, bytes) else content
            return f"data:{kind};base64,{text}"
    return None


def _as_text(event: Display) -> str:
    return f"{event.data.get('text/plain', '')}\n" if event.data else ""
