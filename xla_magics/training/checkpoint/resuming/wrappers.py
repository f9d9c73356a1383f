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

_WRAPPER_TYPES = frozenset({enumerate, zip, itertools.islice, map})


def find_wrappers(loop: FrameType | None) -> list[Any]:
    """The wrappers through which the frame `loop` is asking our generator for an item.

    Python does not show a frame's iterator, so they are searched for among all objects.
    """
    running = _frames_under(loop)
    inside = {
        each: [*_iterators_in(each)] for each in gc.get_objects() if type(each) in _WRAPPER_TYPES
    }
    found = [
        each for each, iterators in inside.items() if _has_a_running_generator(iterators, running)
    ]
    for wrapper in found:  # which grows, from the innermost wrapper outwards
        for outer, iterators in inside.items():
            if any(iterator is wrapper for iterator in iterators):
                found.append(outer)
    return found


def count_skipped(
    wrappers: Iterable[Any], skipped: int, may_have_a_start: bool
) -> Iterator[Refusal]:
    """Make each `enumerate` count the skipped items. Yields a refusal for what cannot.

    With `may_have_a_start`, the line has read the position, and may have given it to `enumerate`.
    """
    for wrapper in wrappers:
        if type(wrapper) is enumerate:
            # Python has no call that sets the count. It is the object's first field.
            count = ctypes.c_ssize_t.from_address(id(wrapper) + object.__basicsize__)
            reported_count = wrapper.__reduce__()[1][1]
            if count.value != reported_count:  # this Python lays the object out otherwise
                yield _for_a_new_start("enumerate")
            elif not (may_have_a_start and count.value >= skipped):
                count.value += skipped
        elif type(wrapper) is not map:
            yield _for_a_new_start(type(wrapper).__name__)


def sets_a_limit(wrappers: Iterable[Any]) -> bool:
    """Whether a wrapper may end the loop early, and none has other items that could fail."""
    limits = [each for each in wrappers if type(each) in (zip, itertools.islice)]
    counters = type(iter(range(0))), itertools.count
    for each in limits:
        if type(each) is zip:
            sources = [part for part in _iterators_in(each) if type(part) not in counters]
            if len(sources) > 1:
                return False
    has_a_map = any(type(each) is map for each in wrappers)
    return bool(limits) and not has_a_map


def holds_the_iterator(value: Any, loop: FrameType | None) -> bool:
    """Whether a value keeps the calling generator alive, so that a `break` will not close it."""
    return _has_a_running_generator(held_by([value]), _frames_under(loop))


def _frames_under(loop: FrameType | None) -> set[int]:
    """The ids of the frames that `loop` is calling.

    A list of the frames would hold itself, and the loop's iterator with it.
    """
    called = itertools.takewhile(lambda frame: frame is not loop, frames())
    return set(map(id, called))


def _has_a_running_generator(values: Iterable[Any], running: set[int]) -> bool:
    """Whether a value is a generator that is running in one of these frames."""
    generators = (each for each in values if type(each) is GeneratorType)
    return any(each.gi_running and id(each.gi_frame) in running for each in generators)


def _iterators_in(wrapper: Any) -> Iterator[Any]:
    """The iterators that a wrapper takes from. `zip` and `map` keep theirs in a tuple."""
    for part in gc.get_referents(wrapper):
        members = part if type(part) is tuple else [part]
        yield from (each for each in members if hasattr(type(each), "__next__"))


def _for_a_new_start(name: str) -> Refusal:
    cause = (
        f"The `{name}` in the loop's `for` line would start anew, while the loop goes on where it "
        "stopped. To limit the steps, write `if run.batch == ...: break` inside the loop"
    )
    return Refusal(name, cause, "let it start anew")
