"""The objects that the notebook and the cores share: one key for each, the same on every side."""

import gc
import itertools
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from xla_magics.sharing.values import overlaps, pickling
from xla_magics.sharing.values.arrays import Elements, is_on_device
from xla_magics.sharing.values.identity import (
    ARRAY,
    ATOMS,
    CLASS,
    FUNCTION,
    MOST_ITEMS,
    TENSOR,
    is_code,
    is_flat,
    is_users_class,
    is_users_module,
    kind_of,
)
from xla_magics.sharing.values.kinds import Fields, Kind, Part
from xla_magics.sharing.values.members import Members
from xla_magics.sharing.values.pickling import Pickler, ReferringPickler

_NOT_THE_USERS = ("xla_magics", "IPython", "ipykernel", "logging")  # `held_by` stops at these
_FIRST_ITEMS = 8  # what `held_by` takes of a long container


@dataclass(slots=True, eq=False)
class Node:
    """One object in a heap, with what this side knows about it."""

    key: int
    value: Any
    kind: Kind
    is_shared: bool = False  # the other side has it

    # As of when the sides last agreed:
    marks: Fields | None = None  # of its fields; None if they never have
    children: tuple["Node", ...] = ()  # the objects that it holds directly
    items: tuple[Any, ...] | None = None  # a list's or a dict's, if these alone decide its marks
    elements: Elements | None = None  # a tensor's or an array's, as the notebook last sent them
    members: Members | None = None  # a data set's

    # The rest is kept only by the notebook.
    # Its place on the cores: a tensor's sharding, or the labels of the fields that held `device`.
    placement: str | tuple[Any, ...] = ()
    memory: Elements | None = None  # as `elements`, but kept when the cores' writes come home
    given: Fields | None = None  # the notebook's own earlier values of the fields that came home
    rewinds: bool = False  # the cores start from those values, after `--fresh`
    is_from_cores: bool = False  # a step made it
    is_small_view: bool = False  # it is a small part of a large array, and the cores have a copy
    has_hooks: bool = False  # a step has put hooks on it, which only those cores have
    is_checked: bool = True  # the cores have scanned their copy since their last run
    is_touched: bool = False  # ordinary code has had it since it was last scanned

    def send_again(self, labels: Iterable[Hashable]) -> None:
        """Have these fields go with the next parcel, without counting as the notebook's edits."""
        self.marks = (self.marks or {}) | dict.fromkeys(labels, Part.AGAIN)
        self.items = None
        self.is_touched = True


class Heap:
    """The shared objects of one side, the notebook or a core, by their keys and by their ids."""

    def __init__(self, namespace: dict[str, Any], folder: str = "") -> None:
        self.namespace = namespace
        self.folder = folder  # for lock files that all cores see
        self.nodes: dict[int, Node] = {}
        self.by_id: dict[int, Node] = {}

    def kind_of(self, value: Any) -> Kind | None:
        return kind_of(value, self.namespace)

    def mark_elements(self, node: Node) -> Hashable:
        """Returns the mark of a tensor's or an array's elements, which each side finds its way."""
        raise NotImplementedError

    def add(self, key: int, value: Any, kind: Kind) -> Node:
        """Add an object under a key, in place of any that had that key."""
        self.forget(self.find([key]))
        node = self.nodes[key] = self.by_id[id(value)] = Node(key, value, kind)
        return node

    def forget(self, nodes: Iterable[Node]) -> None:
        """Take these objects off the heap, and let go of all that their nodes hold."""
        for node in [node for node in nodes if self.nodes.get(node.key) is node]:
            del self.nodes[node.key]
            self.by_id.pop(id(node.value), None)
            node.value = node.marks = node.items = node.elements = node.memory = node.given = None
            node.members = None
            # Other nodes may still list it as a child, so it must be safe to pass over.
            node.kind = Kind()
            node.children = ()
            node.is_shared = False

    def find(self, keys: Iterable[int]) -> list[Node]:
        """Returns the nodes for those of the keys that are in the heap."""
        return [self.nodes[key] for key in keys if key in self.nodes]

    def nodes_of(self, values: Iterable[object]) -> list[Node]:
        """Returns the nodes for those of the values that are in the heap."""
        nodes = map(self.by_id.get, map(id, values))  # no Python call for each of many values
        return list(filter(None, nodes))

    def shared(self) -> list[Node]:
        """Returns the nodes of the objects that the other side has too."""
        return [node for node in self.nodes.values() if node.is_shared]

    def keeps_its_own(self, node: Node) -> bool:
        """Whether the other side's object has values that this side's must not overwrite."""
        return False

    def aliases(self, values: Collection[Any], among: Iterable[Node]) -> dict[int, list[Node]]:
        """Returns the other nodes that a write to each value changes too, by the value's id.

        They are the arrays that share its memory, and the data sets that it is a member of.
        """
        found: dict[int, list[Node]] = {}
        if not values:
            return found
        dense = []
        for node in among:
            if node.kind is ARRAY or node.kind is TENSOR:
                dense.append(node.value)
            elif node.members:
                for member_id in node.members.places(values):
                    found.setdefault(member_id, []).append(node)
        if dense:
            for value, other in overlaps.pairs(values, dense):
                found.setdefault(id(value), []).append(self.by_id[id(other)])
        return found

    def nodes_behind(self, values: Collection[Any]) -> set[Node]:
        """Returns the nodes of these values, and the shared aliases of those that have none."""
        others = [value for value in values if id(value) not in self.by_id and _may_alias(value)]
        aliases = self.aliases(others, self.shared()).values() if others else ()
        return {*self.nodes_of(values), *(node for each in aliases for node in each)}

    def key_of(self, value: object) -> int | None:
        return node.key if (node := self.by_id.get(id(value))) else None

    def label_id(self, label: Hashable) -> Hashable:
        """Returns a form of a label that is equal on every side, even if the label is a weight."""
        if type(label) in ATOMS or is_flat(label):
            return label
        return Part.ITEMS, ReferringPickler(self.key_of, share_buffers=True).digest(label)

    def dump_copy(self, value: Any, is_stale: bool = False) -> bytes:
        """Pickle a value as a detached copy, which shares only classes and plain functions.

        If the value is itself such code and `is_stale` on the other side, it is copied too.
        """

        def key_of(code: Any) -> int | None:
            if is_stale and code is value:  # the notebook's own class lacks what is asked for
                return None
            if (node := self.by_id.get(id(code))) and (node.is_shared or node.marks is not None):
                is_plain = node.kind is CLASS or (node.kind is FUNCTION and not code.__closure__)
                return node.key if is_plain else None
            return None

        return Pickler(key_of).dumps(value)

    def load_copy(self, stream: bytes) -> Any:
        """Returns the value that the other side has pickled with `dump_copy`."""
        return pickling.load(stream, lambda key: self.nodes[key].value)


def reach(
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = lambda node: node.children
) -> dict[Node, None]:
    """Returns these nodes and all that they hold, as an ordered set with parents first."""
    found = dict.fromkeys(roots)
    waiting = list(found)
    for node in waiting:
        for child in children(node):
            if child not in found:
                found[child] = None
                waiting.append(child)
    return found


def held_by(values: Iterable[Any]) -> Iterator[Any]:
    """Yields the values and all that they hold, shared or not, short of libraries and globals.

    Of a long container it takes only the first items, which show what sort of data that has.
    """
    seen: set[int] = set()
    level = list(values)
    while level:
        fresh = {id(part): part for part in level if type(part) not in ATOMS}
        level, opened = [], []
        for part in (part for key, part in fresh.items() if key not in seen):
            yield part
            kind = type(part)
            if kind in (list, tuple, dict, set):
                if len(part) > MOST_ITEMS:
                    level += itertools.islice(part.values() if kind is dict else part, _FIRST_ITEMS)
                elif not (kind is dict and "__builtins__" in part):  # a module's globals
                    opened.append(part)
            elif kind is types.FunctionType:
                level += [part.__closure__, part.__defaults__, part.__kwdefaults__, vars(part)]
            elif issubclass(kind, types.ModuleType):
                if is_users_module(part):
                    level += vars(part).values()
            elif issubclass(kind, type):
                if is_users_class(part):
                    level += [*vars(part).values(), *part.__bases__]
            elif not str(kind.__module__).startswith(_NOT_THE_USERS):
                opened.append(part)
        seen.update(fresh)
        level += gc.get_referents(*opened)


def _may_alias(value: object) -> bool:
    return not (is_code(value) or is_on_device(value))
