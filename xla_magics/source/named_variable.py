"""A variable as the user spells it in `--batch` or `--try`."""

import ast
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from xla_magics.errors import XlaMagicsError


@dataclass(frozen=True)
class Variable:
    """A variable or a part of one: ``BATCH``, ``CFG.batch_size`` or ``FLAGS['batch_size']``."""

    spelling: str
    root: str  # the name at which it begins
    steps: tuple[tuple[bool, Any], ...]  # (is an attribute, its name or key)

    @classmethod
    def parse(cls, spelling: str) -> "Variable":
        """The variable that this text spells. Raises XlaMagicsError if it spells none."""
        try:
            variable = cls._from_node(
                ast.parse(spelling.strip(), mode="eval").body, spelling.strip()
            )
        except SyntaxError:
            variable = None
        if variable is None:
            raise XlaMagicsError(
                f"`{spelling}` is not a variable. Name the one that holds the value, "
                "as in `BATCH`, `CFG.batch_size` or `FLAGS['batch_size']`."
            )
        return variable

    @classmethod
    def _from_node(cls, node: ast.AST, spelling: str = "") -> "Variable | None":
        """The variable that an expression names, or None if it is anything else."""
        steps: list[tuple[bool, Any]] = []
        while True:
            if isinstance(node, ast.Name):
                return cls(spelling, node.id, tuple(reversed(steps)))
            if isinstance(node, ast.Attribute):
                steps.append((True, node.attr))
            elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                steps.append((False, node.slice.value))
            else:
                return None
            node = node.value

    def get(self, namespace: Mapping[str, Any]) -> Any:
        """The variable's value. Raises LookupError or AttributeError if it does not exist."""
        return _follow(namespace[self.root], self.steps)

    def exists(self, namespace: Mapping[str, Any]) -> bool:
        try:
            self.get(namespace)
        except (LookupError, AttributeError, TypeError):
            return False
        return True

    def set(self, namespace: MutableMapping[str, Any], value: Any) -> None:
        if not self.steps:
            namespace[self.root] = value
            return
        owner = _follow(namespace[self.root], self.steps[:-1])
        is_attribute, key = self.steps[-1]
        if not is_attribute:
            owner[key] = value
            return
        try:
            setattr(owner, key, value)
        except AttributeError:  # a frozen dataclass
            object.__setattr__(owner, key, value)

    def is_assigned_in(self, tree: ast.AST) -> bool:
        return any(self.is_assigned_by(node) for node in ast.walk(tree))

    def is_assigned_by(self, node: ast.AST) -> bool:
        """Whether a statement binds this variable, or an object that it is part of."""
        if isinstance(node, ast.ClassDef):
            return node.name == self.root
        if isinstance(node, ast.Import | ast.ImportFrom):
            return any((alias.asname or alias.name) == self.root for alias in node.names)
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            return False
        for part in ast.walk(node):
            if isinstance(getattr(part, "ctx", None), ast.Store):
                target = self._from_node(part)
                if target is not None and self._is_part_of(target):
                    return True
        return False

    def _is_part_of(self, other: "Variable") -> bool:
        """Whether this is the other variable, or lies inside it, as `CFG.size` does in `CFG`."""
        return other.root == self.root and other.steps == self.steps[: len(other.steps)]


def _follow(value: Any, steps: tuple[tuple[bool, Any], ...]) -> Any:
    for is_attribute, key in steps:
        value = getattr(value, key) if is_attribute else value[key]
    return value
