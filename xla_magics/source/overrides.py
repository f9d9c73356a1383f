"""Give a variable another value for one run of a cell, wherever it is assigned."""

import ast
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from xla_magics.source.named_variable import Variable

_HOOK = "__tpu_fit_set__"


class Overrides:
    """Sets the values before a cell runs, and again after each statement that assigns them."""

    def __init__(self, values: Mapping[Variable, Any], watched: Sequence[Variable]) -> None:
        self._values = values
        self._variables = watched
        self.originals: dict[Variable, Any] = {}

    def start(self, namespace: dict[str, Any], again: Collection[str]) -> None:
        """A later call sets only the names in `again`, which have just been assigned."""

        def apply(index: int) -> None:
            variable = self._variables[index]
            if variable.exists(namespace):
                self.originals[variable] = variable.get(namespace)
                if variable in self._values:
                    variable.set(namespace, self._values[variable])

        is_first, namespace[_HOOK] = _HOOK not in namespace, apply
        for index, variable in enumerate(self._variables):
            if is_first or variable.root in again:
                apply(index)

    def rewrite(self, node: Any) -> None:
        """Changes a cell's tree in place. Functions and classes have scopes of their own."""
        for name in ("body", "orelse", "finalbody", "handlers", "cases"):
            block = getattr(node, name, [])
            for position, statement in reversed(list(enumerate(block))):
                if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    self.rewrite(statement)
                for index, variable in enumerate(self._variables):
                    if variable.is_assigned_by(statement):
                        call = ast.parse(f"{_HOOK}({index})").body[0]
                        block.insert(position + 1, ast.increment_lineno(call, statement.lineno - 1))
