"""The variables that a running loop carries: its own, and those of the functions that it uses."""

import collections
import contextlib
import inspect
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CellType, FrameType, FunctionType
from typing import Any

from xla_magics.base.frames import (
    frames,
    is_generator,
    is_users_code,
    package_of,
    read_local,
    write_local,
)
from xla_magics.sharing.values.placeholders import UNBOUND
from xla_magics.source.accesses import usage_of
from xla_magics.source.loop_flow import LoopFlow, flow_at
from xla_magics.source.names import nested_code
from xla_magics.training.checkpoint.carried.fields import descendants


class RunningFrame:
    """A frame, found on the stack when it is needed.

    To hold it would keep a loop's iterator alive after its function has returned.
    """

    def __init__(self, frame: FrameType) -> None:
        self.code, self.namespace, self._address = frame.f_code, frame.f_globals, id(frame)
        self.flow, self.line = flow_at(frame.f_code, frame.f_lasti), frame.f_lineno
        self._generator = frame if is_generator(frame) else None  # it is off the stack at times

    def find(self) -> FrameType | None:
        same = (each for each in frames() if id(each) == self._address and each.f_code is self.code)
        return self._generator or next(same, None)

    def opname(self) -> str | None:
        """The instruction that it is running now."""
        frame = self.find()
        return flow_at(frame.f_code, frame.f_lasti).opname if frame else None

    def is_in_its_for_line(self) -> bool:
        return self.opname() in ("FOR_ITER", "END_FOR")

    def variable(self, name: str) -> "ScopedVariable":
        code = self.code
        is_a_function = code.co_flags & inspect.CO_OPTIMIZED
        if is_a_function and name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return _Local(name, self._address, self)
        return _Global(name, self.namespace)


class ScopedVariable:
    """A name in one scope."""

    def __init__(self, name: str, scope: int, owner: str) -> None:
        self.name, self.owner = name, owner
        self.place: Hashable = scope, name

    def read(self) -> Any:
        """Its value, or UNBOUND."""
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError


class _Global(ScopedVariable):
    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        super().__init__(name, id(namespace), str(namespace.get("__name__")))
        self._namespace = namespace

    def read(self) -> Any:
        return self._namespace.get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        self._namespace[self.name] = value


class _Local(ScopedVariable):
    def __init__(self, name: str, scope: int, frame: RunningFrame) -> None:
        super().__init__(name, scope, frame.code.co_name)
        self._frame = frame

    def read(self) -> Any:
        with contextlib.suppress(NameError, KeyError):
            if frame := self._frame.find():
                return read_local(frame, self.name)
        return UNBOUND

    def write(self, value: Any) -> None:
        if frame := self._frame.find():
            write_local(frame, self.name, value)


class _Enclosed(ScopedVariable):
    def __init__(self, name: str, cell: CellType, function: FunctionType) -> None:
        super().__init__(name, id(cell), function.__name__)
        self._cell = cell

    def read(self) -> Any:
        with contextlib.suppress(ValueError):
            return self._cell.cell_contents
        return UNBOUND

    def write(self, value: Any) -> None:
        self._cell.cell_contents = value


def loop_frames() -> list[RunningFrame]:
    """The frame whose loop is taking an item now, and then the user's generators in between."""
    outside = [each for each in frames() if package_of(each) not in ("xla_magics", "contextlib")]
    callers = [each for each in outside if not is_generator(each)]
    in_loops = (each for each in callers if flow_at(each.f_code, each.f_lasti).is_in_a_loop)
    own = (each for each in in_loops if each is callers[0] or is_users_code(each.f_code))
    return frames_inside(next(own, callers[0]))


def frames_inside(outermost: FrameType) -> list[RunningFrame]:
    """That frame, and the user's functions that it is running, outermost first."""
    stack = [*frames(sys._getframe(1))]  # with this frame in it, the list would hold itself
    inner = stack[: stack.index(outermost)] if outermost in stack else []
    own = (each for each in reversed(inner) if is_users_code(each.f_code))
    return [*map(RunningFrame, (outermost, *own))]


class LoopVariables:
    """The variables of one loop, each under a key that is its name unless that is taken."""

    def __init__(self, loop: RunningFrame) -> None:
        self.loop = loop
        self.by_key: dict[str, ScopedVariable] = {}
        self.results: set[str] = set()  # the loop only writes them, for later lines and cells
        self.last_results: set[str] = set()  # of those, the ones that every pass writes anew
        self._keys: dict[Hashable, str] = {}  # by place
        self._behind: dict[Hashable, list[ScopedVariable]] = {}  # by place

    @classmethod
    def at_the_start(cls, is_over_batches: bool) -> "LoopVariables":
        """Those of the loop that is taking its first item now."""
        loop, *generators = loop_frames()
        variables = cls(loop)
        variables._add_needed(loop, loop.flow.reads | loop.flow.stores)
        variables._add_results(loop.flow, is_over_batches)
        for frame in generators:
            variables._add_needed(frame, frame.flow.all_names)
        return variables

    def at_a_pass(self) -> "LoopVariables":
        """These, and what the epoch's first lines have made for the pass that begins now."""
        variables = LoopVariables(self.loop)
        variables.by_key, variables._keys = dict(self.by_key), dict(self._keys)
        variables.results, variables.last_results = set(self.results), set(self.last_results)
        variables._behind = {p: behind for p, behind in self._behind.items() if p in self._keys}
        known = {id(each.read()): each.place for each in self.by_key.values()}
        loop, *inner = frames_inside(self.loop.find() or sys._getframe(1))
        variables._add_needed(loop, self.loop.flow.reads | self.loop.flow.stores, known)
        for frame in inner:
            variables._add_needed(frame, frame.flow.all_names, known)
        return variables

    def read(self) -> dict[str, Any]:
        """The values that the loop needs from pass to pass."""
        return self._read(key for key in self.by_key if key not in self.results)

    def read_results(self, has_ended: bool) -> dict[str, Any]:
        """The values that it only writes, but for those that a later pass is sure to replace."""
        return self._read(sorted(self.results if has_ended else self.results - self.last_results))

    def _read(self, keys: Iterable[str]) -> dict[str, Any]:
        values = {key: self.by_key[key].read() for key in keys}
        return {key: value for key, value in values.items() if value is not UNBOUND}

    def keys_behind(self, frame: RunningFrame, name: str) -> set[str]:
        """The keys of the variables that the functions in this name's value use."""
        behind = self._behind.get(frame.variable(name).place, ())
        return {self._keys[each.place] for each in behind if each.place in self._keys}

    def key_of(self, frame: RunningFrame, name: str) -> str | None:
        return self._keys.get(frame.variable(name).place)

    def _add_needed(
        self, frame: RunningFrame, names: Iterable[str], known: dict[int, Hashable] | None = None
    ) -> None:
        """`known` has the places of values that need not be searched again, by their ids."""
        candidates = {each.place: each for each in map(frame.variable, sorted(names))}
        readers = collections.defaultdict[Hashable, set[str]](set)
        for variable in [*candidates.values()]:
            value = variable.read()
            behind = self._behind.get((known or {}).get(id(value)))
            self._behind[variable.place] = behind or _variables_behind(value, frame)
            for other in self._behind[variable.place]:
                candidates.setdefault(other.place, other)
                readers[other.place].add(variable.name)
        for place, variable in candidates.items():
            is_the_frames = place == frame.variable(variable.name).place
            if not is_the_frames or frame.flow.needs(variable.name, readers[place]):
                key = self._add(variable)
                self.results.discard(key)
                self.last_results.discard(key)

    def _add_results(self, flow: LoopFlow, is_over_batches: bool) -> None:
        for name in sorted(flow.stores):
            variable, is_renewed = self.loop.variable(name), flow.assigns_in_every_pass(name)
            is_of_a_batch = is_renewed and is_over_batches
            is_of_a_batch = is_of_a_batch or flow.inner_loop_assigns_in_every_pass(name)
            is_for_later_cells = isinstance(variable, _Global) and not is_of_a_batch
            if variable.place not in self._keys and (
                is_for_later_cells or flow.needs_afterwards(name)
            ):
                self.results.add(key := self._add(variable))
                if is_renewed:
                    self.last_results.add(key)

    def _add(self, variable: ScopedVariable) -> str:
        if variable.place not in self._keys:
            key = variable.name
            while key in self.by_key:
                key = f"{key} in {variable.owner}"
            self._keys[variable.place], self.by_key[key] = key, variable
        return self._keys[variable.place]


def _variables_behind(value: Any, frame: RunningFrame) -> list[ScopedVariable]:
    """The outer variables that the user's functions in a value use, and those behind them."""
    found: dict[Hashable, ScopedVariable] = {}
    values = [value]
    while values:
        functions = [each for each in descendants(values) if type(each) is FunctionType]
        used = {v.place: v for function in functions for v in _variables_of(function, frame)}
        values = [variable.read() for place, variable in used.items() if place not in found]
        found |= used
    return [*found.values()]


def _variables_of(function: FunctionType, frame: RunningFrame) -> Iterator[ScopedVariable]:
    code = function.__code__
    if not is_users_code(code):
        return
    for name in sorted({each.name for each in usage_of(code).accesses if not each.is_local}):
        yield _Global(name, function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        is_the_frames = name in frame.code.co_cellvars and code in nested_code(frame.code)
        yield frame.variable(name) if is_the_frames else _Enclosed(name, cell, function)
