"""One look at the notebook's values: what each holds, needs, and shares with others."""

import builtins
import enum
import logging
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.transfer import buffers
from xla_magics.transfer.names import Names, Read
from xla_magics.transfer.pickling import NotebookPickler, Side

GIVEN = frozenset({"device", "rank", "world_size"})
_IPYTHON_OWN = frozenset({"In", "Out", "get_ipython", "exit", "quit", "_ih", "_oh", "_dh"})
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_NOT_STATE = (*_CODE, str, bytes, tuple, frozenset, range, slice, enum.Enum, logging.Logger)
_CONSTANT_TYPES = ("dtype", "device", "layout", "ufunc", "Pattern", "PosixPath")


@dataclass
class Contents:
    digest: bytes
    parts: dict[int, Any]  # its mutable objects, by id
    globals: set[str]
    attributes: set[str]
    filenames: set[str]
    modules: set[str]
    classes: list[type]
    trainables: list[Any]
    has_buffers: bool


class UnsendableError(XlaMagicsError):
    pass


class Survey:
    """Valid while the notebook stands still: each value is pickled and hashed once."""

    def __init__(self, notebook: Side) -> None:
        self._notebook = notebook
        self._values: dict[str, Contents] = {}
        self.classes: dict[type, Contents] = {}

    def of(self, name: str) -> Contents:
        """A class is looked at apart: editing it is not an edit of each instance."""
        if name not in self._values:
            contents = self._look(self._notebook.namespace[name], None)
            for cls in contents.classes:  # grows as classes name others
                if cls not in self.classes:
                    self.classes[cls] = self._look(cls, cls)
                own = self.classes[cls]
                contents.classes += [
                    other for other in own.classes if other not in contents.classes
                ]
                contents.globals |= own.globals
                contents.attributes |= own.attributes
                contents.filenames |= own.filenames
                contents.modules |= own.modules
            self._values[name] = contents
        return self._values[name]

    def try_of(self, name: str) -> Contents | None:
        try:
            return self.of(name)
        except Exception:
            return None

    def follow(
        self, names: Names, given: Iterable[str], on_cores: Mapping[str, Iterable[str]]
    ) -> dict[str, Read]:
        """Every name that the cell may read, also through the functions that it uses.

        `on_cores` has the names that the cores own, each with the globals that its code reads.
        """
        namespace = self._notebook.namespace
        found: dict[str, Read] = {}
        skipped = {*given, *_IPYTHON_OWN}
        waiting: list[tuple[str, Read, str | None]]
        waiting = [(name, read, None) for name, read in names.reads.items()]
        for name, read, user in waiting:
            if name in found or name in skipped or name.startswith("__"):
                continue
            needs = set(on_cores.get(name, ()))
            if name in ("eval", "globals"):  # `globals()[CFG.model]` may name any definition
                needs = {n for n, v in namespace.items() if _is_definition(v) and self.try_of(n)}
            if name in namespace and name not in on_cores:
                if _is_builtin_stand_in(name, namespace[name]):
                    continue
                try:
                    needs |= self.of(name).globals
                except Exception as error:
                    if name in names.stores:  # the cell makes its own, on some path
                        continue
                    raise _unsendable(name, read, user, error) from None
            found[name] = read
            waiting += [(need, read, name) for need in sorted(needs - read.assigned_before)]
        return found

    def _look(self, value: Any, own_class: type | None) -> Contents:
        pickler = NotebookPickler(self._notebook, lambda cls: cls is own_class)
        pickler.dump(value)
        digests = map(buffers.digest, [memoryview(pickler.file.getvalue()), *pickler.buffers])
        return Contents(
            digest=buffers.digest(b"".join(digests)),
            parts={key: part for key, (_, part) in pickler.memo.copy().items() if _is_state(part)},
            globals=pickler.globals,
            attributes=pickler.attributes,
            filenames={code.co_filename for code in pickler.code},
            modules=pickler.modules,
            classes=pickler.classes,
            trainables=pickler.trainables,
            has_buffers=bool(pickler.buffers),
        )


def _is_state(part: Any) -> bool:
    kind = type(part)
    return not (
        issubclass(kind, _NOT_STATE)
        or kind.__name__ in _CONSTANT_TYPES
        or kind.__module__ in ("numpy.dtypes", "typing")
    )


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), _CODE)


def _is_builtin_stand_in(name: str, value: Any) -> bool:
    """IPython puts an `open` of its own among the user's names."""
    return getattr(builtins, name, None) is getattr(value, "__wrapped__", value) is not None


def _unsendable(name: str, read: Read, user: str | None, error: Exception) -> UnsendableError:
    place = f"used by `{user}`, cell line {read.line}" if user else f"cell line {read.line}"
    reason = str(error).splitlines()[0] if str(error) else type(error).__name__
    if reason.startswith("cannot pickle "):
        reason = f"it holds a {reason.removeprefix('cannot pickle ')}"
    return UnsendableError(
        f"`{name}` ({place}) cannot be sent to the cores: {reason}. Create it inside this cell."
    )
