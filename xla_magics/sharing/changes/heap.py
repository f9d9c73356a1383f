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

_NOT_THE_USERS = ("xla_magics", "IPython", "ipykernel", "logging")
_FIRST_ITEMS = 8


@dataclass(slots=True, eq=False)
class Node:
    key: int
    value: Any
    kind: Kind
    is_shared: bool = False  # the other side has it
    marks: Fields | None = None  # of its fields, when the sides last agreed
    children: tuple["Node", ...] = ()
    items: tuple[Any, ...] | None = None  # of a list or a dict then, where they decide its marks
    elements: Elements | None = None  # as the notebook last sent them
    members: Members | None = None  # of a data set then
    # The rest is kept only by the notebook, for new cores.
    placement: str | tuple[Any, ...] = ()  # a tensor's sharding, or the fields that hold `device`
    memory: Elements | None = None  # as `elements`, but kept when the cores' writes come home
    given: Fields | None = None  # the notebook's own values of the fields that came home
    rewinds: bool = False  # the cores start from those
    is_from_cores: bool = False
    is_small_view: bool = False  # of a large array, so the cores have it in memory of its own
    has_hooks: bool = False  # of a step cell's, which only those cores have
    is_checked: bool = True  # the cores have looked at theirs since their last run
    is_touched: bool = False  # ordinary code has had it since it was last looked at

    def send_again(self, labels: Iterable[Any]) -> None:
        """They go with the next parcel, without counting as the notebook's edits."""
        self.marks, self.items = (self.marks or {}) | dict.fromkeys(labels, Part.AGAIN), None
        self.is_touched = True


class Heap:
    """One side's: the notebook's, or a core's."""

    def __init__(self, namespace: dict[str, Any], folder: str = "") -> None:
        self.namespace = namespace
        self.folder = folder  # for lock files that all cores see
        self.nodes: dict[int, Node] = {}
        self.by_id: dict[int, Node] = {}

    def kind_of(self, value: Any) -> Kind | None:
        return kind_of(value, self.namespace)

    def mark_elements(self, node: Node) -> Hashable:
        raise NotImplementedError

    def add(self, key: int, value: Any, kind: Kind) -> Node:
        self.forget(self.find([key]))
        node = self.nodes[key] = self.by_id[id(value)] = Node(key, value, kind)
        return node

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in [node for node in nodes if self.nodes.get(node.key) is node]:
            del self.nodes[node.key]
            self.by_id.pop(id(node.value), None)
            node.value = node.marks = node.items = node.elements = node.memory = node.given = None
            node.members = None
            node.kind, node.children, node.is_shared = Kind(), (), False  # others may list it

    def find(self, keys: Iterable[int]) -> list[Node]:
        return [self.nodes[key] for key in keys if key in self.nodes]

    def nodes_of(self, values: Iterable[Any]) -> list[Node]:
        """Of those that have one."""
        return [*filter(None, map(self.by_id.get, map(id, values)))]

    def shared(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_shared]

    def keeps_its_own(self, node: Node) -> bool:
        """Whether the other side's object has values that this side's must not overwrite."""
        return False

    def aliases(self, values: Collection[Any], among: Iterable[Node]) -> dict[int, list[Node]]:
        """The nodes that a write to a value changes too, besides its own, by the value's id.

        They are the arrays that share its memory, and the data sets that it is a member of.
        """
        found: dict[int, list[Node]] = {}
        dense = []
        for node in among if values else ():
            if node.kind is ARRAY or node.kind is TENSOR:
                dense.append(node.value)
            elif node.members:
                for member_id in node.members.places(values):
                    found.setdefault(member_id, []).append(node)
        for value, other in overlaps.pairs(values, dense) if dense else ():
            found.setdefault(id(value), []).append(self.by_id[id(other)])
        return found

    def nodes_behind(self, values: Collection[Any]) -> set[Node]:
        """The nodes of these values, and the shared aliases of those that have none."""
        others = [value for value in values if id(value) not in self.by_id and _may_alias(value)]
        aliases = self.aliases(others, self.shared()).values() if others else ()
        return {*self.nodes_of(values), *(node for each in aliases for node in each)}

    def key_of(self, value: Any) -> int | None:
        return node.key if (node := self.by_id.get(id(value))) else None

    def label_id(self, label: Any) -> Hashable:
        """Equal on every side, also for a weight that is a dict's key."""
        if type(label) in ATOMS or is_flat(label):
            return label  # type: ignore[no-any-return]
        return Part.ITEMS, ReferringPickler(self.key_of, True).digest(label)

    def dump_copy(self, value: Any, is_stale: bool = False) -> bytes:
        """Detached from all that is shared, but for classes and plain functions."""

        def key_of(code: Any) -> int | None:
            if is_stale and code is value:  # the notebook's own class lacks what is asked for
                return None
            if (node := self.by_id.get(id(code))) and (node.is_shared or node.marks is not None):
                is_plain = node.kind is CLASS or (node.kind is FUNCTION and not code.__closure__)
                return node.key if is_plain else None
            return None

        return Pickler(key_of).dumps(value)

    def load_copy(self, stream: bytes) -> Any:
        return pickling.load(stream, lambda key: self.nodes[key].value)


def reach(
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = lambda node: node.children
) -> dict[Node, None]:
    """In the order of finding: a parent before its children."""
    found = dict.fromkeys(roots)
    waiting = list(found)
    for node in waiting:
        for child in children(node):
            if child not in found:
                found[child] = None
                waiting.append(child)
    return found


def held_by(values: Iterable[Any]) -> Iterator[Any]:
    """The values and all that they hold, shared or not, short of libraries and globals.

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
                elif not (kind is dict and "__builtins__" in part):
                    opened.append(part)
            elif kind is types.FunctionType:
                level += [part.__closure__, part.__defaults__, part.__kwdefaults__, vars(part)]
            elif issubclass(kind, types.ModuleType):
                level += vars(part).values() if is_users_module(part) else ()
            elif issubclass(kind, type):
                level += [*vars(part).values(), *part.__bases__] if is_users_class(part) else ()
            elif not str(kind.__module__).startswith(_NOT_THE_USERS):
                opened.append(part)
        seen.update(fresh)
        level += gc.get_referents(*opened)


def _may_alias(value: Any) -> bool:
    return not (is_code(value) or is_on_device(value))
