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
        self.code = frame.f_code
        self.namespace = frame.f_globals
        self.flow = flow_at(frame.f_code, frame.f_lasti)
        self.line = frame.f_lineno
        self._address = id(frame)
        # A generator's frame is held, since it is off the stack while it is suspended.
        self._generator = frame if is_generator(frame) else None

    def find(self) -> FrameType | None:
        """The frame itself, or None if it has returned."""
        same = (each for each in frames() if id(each) == self._address and each.f_code is self.code)
        return self._generator or next(same, None)

    def opname(self) -> str | None:
        """The name of the instruction that the frame is running now."""
        frame = self.find()
        return flow_at(frame.f_code, frame.f_lasti).opname if frame else None

    def is_in_its_for_line(self) -> bool:
        return self.opname() in ("FOR_ITER", "END_FOR")

    def variable(self, name: str) -> "ScopedVariable":
        """The variable that this name means in the frame: a local or a global."""
        code = self.code
        is_a_function = code.co_flags & inspect.CO_OPTIMIZED
        if is_a_function and name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return _LocalVariable(name, self._address, self)
        return _GlobalVariable(name, self.namespace)


class ScopedVariable:
    """A name in one scope, which can be read and assigned from outside that scope."""

    def __init__(self, name: str, scope: int, owner: str) -> None:
        self.name = name
        self.owner = owner  # the name of its function or module
        self.place: Hashable = scope, name  # equal for two objects that mean the same variable

    def read(self) -> Any:
        """Its value, or UNBOUND."""
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError


class _GlobalVariable(ScopedVariable):
    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        super().__init__(name, id(namespace), str(namespace.get("__name__")))
        self._namespace = namespace

    def read(self) -> Any:
        return self._namespace.get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        self._namespace[self.name] = value


class _LocalVariable(ScopedVariable):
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


class _EnclosedVariable(ScopedVariable):
    """A variable that a function has from the function which made it."""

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
    nearest = callers[0]
    for frame in callers:
        is_in_a_loop = flow_at(frame.f_code, frame.f_lasti).is_in_a_loop
        if is_in_a_loop and (frame is nearest or is_users_code(frame.f_code)):
            return frames_inside(frame)
    return frames_inside(nearest)


def frames_inside(outermost: FrameType) -> list[RunningFrame]:
    """That frame, and the user's functions that it is running, outermost first."""
    stack = [*frames(sys._getframe(1))]  # with this frame in it, the list would hold itself
    inner = stack[: stack.index(outermost)] if outermost in stack else []
    own = (each for each in reversed(inner) if is_users_code(each.f_code))
    return [RunningFrame(frame) for frame in (outermost, *own)]


class LoopVariables:
    """The variables of one loop, each under a key that is its name unless that is taken."""

    def __init__(self, loop: RunningFrame) -> None:
        self.loop = loop
        self.by_key: dict[str, ScopedVariable] = {}
        self.results: set[str] = set()  # the loop only writes them, for later lines and cells
        self.renewed_results: set[str] = set()  # of those, the ones that every pass writes anew
        self._keys: dict[Hashable, str] = {}  # by place
        # By a variable's place: the variables that the functions in its value use.
        self._behind: dict[Hashable, list[ScopedVariable]] = {}

    @classmethod
    def at_the_start(cls, is_over_batches: bool) -> "LoopVariables":
        """The variables of the loop that is taking its first item now."""
        loop, *generators = loop_frames()
        variables = cls(loop)
        variables._add_needed(loop, loop.flow.reads | loop.flow.stores)
        variables._add_results(loop.flow, is_over_batches)
        for frame in generators:
            variables._add_needed(frame, frame.flow.all_names)
        return variables

    def at_a_pass(self) -> "LoopVariables":
        """These variables, and those that the epoch's first lines have made for this pass."""
        variables = LoopVariables(self.loop)
        variables.by_key = dict(self.by_key)
        variables.results = set(self.results)
        variables.renewed_results = set(self.renewed_results)
        variables._keys = dict(self._keys)
        variables._behind = {
            place: behind for place, behind in self._behind.items() if place in self._keys
        }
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
        """The values that the loop only writes, except those that a later pass will replace."""
        return self._read(
            sorted(self.results if has_ended else self.results - self.renewed_results)
        )

    def _read(self, keys: Iterable[str]) -> dict[str, Any]:
        values = {key: self.by_key[key].read() for key in keys}
        return {key: value for key, value in values.items() if value is not UNBOUND}

    def keys_behind(self, frame: RunningFrame, name: str) -> set[str]:
        """The keys of the variables that the functions in this name's value use."""
        behind = self._behind.get(frame.variable(name).place, ())
        return {self._keys[each.place] for each in behind if each.place in self._keys}

    def key_of(self, frame: RunningFrame, name: str) -> str | None:
        """The key of a frame's variable, or None if the loop does not carry it."""
        return self._keys.get(frame.variable(name).place)

    def _add_needed(
        self, frame: RunningFrame, names: Iterable[str], known: dict[int, Hashable] | None = None
    ) -> None:
        """Add those of these names that the frame may yet read, and the variables behind them.

        `known` has the places of values that need not be searched again, by their ids.
        """
        known = known or {}
        candidates = {each.place: each for each in map(frame.variable, sorted(names))}
        readers = collections.defaultdict[Hashable, set[str]](set)
        for variable in [*candidates.values()]:
            value = variable.read()
            behind = self._behind.get(known.get(id(value)))
            self._behind[variable.place] = behind or _variables_behind(value, frame)
            for other in self._behind[variable.place]:
                candidates.setdefault(other.place, other)
                readers[other.place].add(variable.name)
        for place, variable in candidates.items():
            belongs_to_the_frame = place == frame.variable(variable.name).place
            if not belongs_to_the_frame or frame.flow.needs(variable.name, readers[place]):
                key = self._add(variable)
                self.results.discard(key)
                self.renewed_results.discard(key)

    def _add_results(self, flow: LoopFlow, is_over_batches: bool) -> None:
        """Add the variables that the loop only writes, and that later lines or cells may read."""
        for name in sorted(flow.stores):
            variable = self.loop.variable(name)
            if variable.place in self._keys:
                continue
            is_renewed = flow.assigns_in_every_pass(name)
            is_of_a_batch = is_renewed and is_over_batches
            is_of_a_batch = is_of_a_batch or flow.inner_loop_assigns_in_every_pass(name)
            is_for_later_cells = isinstance(variable, _GlobalVariable) and not is_of_a_batch
            if is_for_later_cells or flow.needs_afterwards(name):
                key = self._add(variable)
                self.results.add(key)
                if is_renewed:
                    self.renewed_results.add(key)

    def _add(self, variable: ScopedVariable) -> str:
        """The variable's key, which it is given first if it has none."""
        if variable.place not in self._keys:
            key = variable.name
            while key in self.by_key:
                key = f"{key} in {variable.owner}"
            self._keys[variable.place] = key
            self.by_key[key] = variable
        return self._keys[variable.place]


def _variables_behind(value: object, frame: RunningFrame) -> list[ScopedVariable]:
    """The outer variables that the user's functions in a value use, and those behind them."""
    found: dict[Hashable, ScopedVariable] = {}
    values = [value]
    while values:
        functions = [each for each in descendants(values) if type(each) is FunctionType]
        used = {
            variable.place: variable
            for function in functions
            for variable in _variables_of(function, frame)
        }
        values = [variable.read() for place, variable in used.items() if place not in found]
        found |= used
    return [*found.values()]


def _variables_of(function: FunctionType, frame: RunningFrame) -> Iterator[ScopedVariable]:
    """The globals and the enclosed variables that a function of the user's uses."""
    code = function.__code__
    if not is_users_code(code):
        return
    for name in sorted({each.name for each in usage_of(code).accesses if not each.is_local}):
        yield _GlobalVariable(name, function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        belongs_to_the_frame = name in frame.code.co_cellvars and code in nested_code(frame.code)
        yield (
            frame.variable(name)
            if belongs_to_the_frame
            else _EnclosedVariable(name, cell, function)
        )
