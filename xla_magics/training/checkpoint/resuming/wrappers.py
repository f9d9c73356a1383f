"""The iterators that a `for` line puts around ours, which know nothing of the skipped items."""

import ctypes
import gc
import itertools
from collections.abc import Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any

from xla_magics.base.frames import frames
from xla_magics.sharing.changes.heap import held_by
from xla_magics.training.checkpoint.resuming.refusals import Refusal

_KINDS = frozenset({enumerate, zip, itertools.islice, map})


def find_wrappers(loop: FrameType | None) -> list[Any]:
    """Those through which this frame is asking the calling generator for an item."""
    running = _frames_under(loop)
    inside = {each: [*_iterators_in(each)] for each in gc.get_objects() if type(each) in _KINDS}
    found = [each for each, parts in inside.items() if _has_any(parts, running)]
    for wrapper in found:
        found += [each for each, parts in inside.items() if any(p is wrapper for p in parts)]
    return found


def count_on(wrappers: Iterable[Any], skipped: int, may_have_a_start: bool) -> Iterator[Refusal]:
    """Makes each `enumerate` count the skipped items. Yields a refusal for what cannot.

    `may_have_a_start`: the line has asked for the position, and may have given it to `enumerate`.
    """
    for wrapper in wrappers:
        if type(wrapper) is enumerate:
            # Python has no call that sets the count. It is the object's first field.
            count = ctypes.c_ssize_t.from_address(id(wrapper) + object.__basicsize__)
            if count.value != wrapper.__reduce__()[1][1]:
                yield _for_a_new_start("enumerate")
            elif not (may_have_a_start and count.value >= skipped):
                count.value += skipped
        elif type(wrapper) is not map:
            yield _for_a_new_start(type(wrapper).__name__)


def sets_a_limit(wrappers: Iterable[Any]) -> bool:
    """Whether one of them may end the loop early, and none has other items that could fail."""
    limits = [each for each in wrappers if type(each) in (zip, itertools.islice)]
    counters = type(iter(range(0))), itertools.count
    zipped = ([*_iterators_in(each)] for each in limits if type(each) is zip)
    has_others = any(sum(type(part) not in counters for part in parts) > 1 for parts in zipped)
    return bool(limits) and not has_others and map not in map(type, wrappers)


def holds_the_iterator(value: Any, loop: FrameType | None) -> bool:
    """Whether a value keeps the calling generator alive, so that a `break` will not close it."""
    return _has_any(held_by([value]), _frames_under(loop))


def _frames_under(loop: FrameType | None) -> set[int]:
    """Their ids: a list of the frames would hold itself, and the loop's iterator with it."""
    return {*map(id, itertools.takewhile(lambda frame: frame is not loop, frames()))}


def _has_any(values: Iterable[Any], running: set[int]) -> bool:
    generators = (each for each in values if type(each) is GeneratorType)
    return any(each.gi_running and id(each.gi_frame) in running for each in generators)


def _iterators_in(wrapper: Any) -> Iterator[Any]:
    """`zip` and `map` keep theirs in a tuple."""
    for part in gc.get_referents(wrapper):
        members = part if type(part) is tuple else [part]
        yield from (each for each in members if hasattr(type(each), "__next__"))


def _for_a_new_start(name: str) -> Refusal:
    cause = (
        f"The `{name}` in the loop's `for` line would start anew, while the loop goes on where it "
        "stopped. To limit the steps, write `if run.batch == ...: break` inside the loop"
    )
    return Refusal(name, cause, "let it start anew")
