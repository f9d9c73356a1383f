"""The parts of a value by their attributes and keys, found without running any of its code."""

import collections
import contextlib
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from xla_magics.sharing.values.arrays import MODULE_TABLES, is_torch_module
from xla_magics.sharing.values.identity import is_users_class, is_users_module
from xla_magics.sharing.values.placeholders import UNBOUND
from xla_magics.source.accesses import Access, PathStep

SEQUENCES = (list, tuple, set, frozenset, collections.deque)


class Field(NamedTuple):
    """A place that holds a part, and how the user would write that part."""

    holder: Any
    label: Hashable
    text: str


class Path(NamedTuple):
    """How far an access such as `a.b["c"]` can be followed, and what it finds there."""

    passed: tuple[tuple[str, Field], ...]  # the places that it reads, with their holders' texts
    value: Any  # which it uses as a whole; UNBOUND where it assigns a part, or finds none
    text: str  # how the user would write that value
    assigned: tuple[Field, ...] = ()  # the places that an assignment may write to


def follow_path(name: str, value: Any, access: Access) -> Path:
    """Follow an access's attributes and keys from the value of its name, as far as is safe."""
    passed: list[tuple[str, Field]] = []
    text = name
    for index, step in enumerate(access.steps):
        tables = _tables(value, step)
        inner = _spell(text, step)
        fields = [Field(holder, step.label, inner) for holder, _ in tables]
        if tables and access.is_store and index == len(access.steps) - 1:
            return Path((*passed, (text, Field(value, None, text))), UNBOUND, inner, tuple(fields))
        part = UNBOUND
        for field, (_, table) in zip(fields, tables, strict=True):
            passed.append((text, field))
            if (part := _look_up(table, step.label)) is not UNBOUND:
                break
        if part is UNBOUND or hasattr(type(part), "__get__"):  # a method may use all of it
            break
        value, text = part, inner
    return Path(tuple(passed), value, text)


def parts_of(value: Any, text: str) -> Iterator[tuple[Field, Any]]:
    """Yields each part that a value holds directly, after its place.

    `text` is how the user writes the value. A part that has no name has the label None.
    """
    kind = type(value)
    if issubclass(kind, dict):
        for key, part in dict.items(value):
            yield Field(value, key, spell_part(text, value, key)), part
    elif issubclass(kind, SEQUENCES):
        for index, part in enumerate(value):
            yield Field(value, None, f"{text}[{index}]"), part
    elif kind is types.FunctionType:
        cells = (_contents(cell) for cell in value.__closure__ or ())
        for part in (*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
            yield Field(value, None, text), part
    elif kind is functools.partial:
        for part in (value.func, *value.args, *value.keywords.values()):
            yield Field(value, None, text), part
    elif kind is types.MethodType:
        yield Field(value, None, text), value.__self__
    if not issubclass(kind, types.ModuleType) or is_users_module(value):
        for name, part in _attributes(value).items():
            if not str(name).startswith("__"):
                yield Field(value, name, f"{text}.{name}"), part
        if kind.__module__ == "__main__":
            yield Field(value, "__class__", text), kind


def spell_part(text: str, holder: Any, label: Hashable) -> str:
    """Returns how the user would write a part of the value that they write as `text`."""
    if type(label) not in (str, int):
        return text
    owner, _, last = text.rpartition(".")
    if last in MODULE_TABLES:
        return f"{owner}[{label}]" if str(label).isdigit() else f"{owner}.{label}"
    return _spell(text, PathStep(not issubclass(type(holder), dict), label))


def _look_up(table: Any, label: Hashable) -> Any:
    if issubclass(type(table), dict):  # a subclass may make or load what is asked for
        return dict.get(table, label, UNBOUND)
    return table[label] if label in table else UNBOUND  # noqa: SIM401 (TorchScript's has no `get`)


def _spell(text: str, step: PathStep) -> str:
    return f"{text}.{step.label}" if step.is_attribute else f"{text}[{step.label!r}]"


def _tables(value: Any, step: PathStep) -> list[tuple[Any, Any]]:
    """Returns the objects that the step looks in, each with its table, in Python's order."""
    kind = type(value)
    if not step.is_attribute:
        if kind in (list, tuple) and type(index := step.label) is int:
            return [(value, {index: value[index]})] if -len(value) <= index < len(value) else []
        return [(value, value)] if issubclass(kind, dict) else []
    if issubclass(kind, type):
        return [(base, vars(base)) for base in value.__mro__]
    classes = [(base, vars(base)) for base in kind.__mro__]
    if any(hasattr(type(table.get(step.label)), "__set__") for _, table in classes):
        return []  # a property may read or write any part
    own = _attributes(value)
    tables = [own.get(name, {}) for name in MODULE_TABLES] if is_torch_module(value) else []
    if issubclass(kind, dict) and hasattr(kind, "__getattr__"):  # its keys serve as attributes
        tables.append(value)
    return [(value, own), *classes, *((table, table) for table in tables)]


def _attributes(value: Any) -> Any:
    """Returns a value's own attributes. A library's class counts as having none."""
    if issubclass(type(value), type):
        return vars(value) if is_users_class(value) else {}
    with contextlib.suppress(Exception):  # it has none, or is a proxy for something missing
        if isinstance(attributes := object.__getattribute__(value, "__dict__"), dict):
            return attributes
    return {}


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents
    return None
