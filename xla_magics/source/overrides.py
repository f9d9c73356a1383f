"""Gives a variable another value for one run of a cell, wherever it is assigned."""

import ast
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from xla_magics.source.named_variable import Variable

_HOOK = "__tpu_fit_set__"  # the name of the function that a rewritten cell calls


class Overrides:
    """Sets the values before a cell runs, and again after each statement that assigns them."""

    def __init__(self, values: Mapping[Variable, Any], watched: Sequence[Variable]) -> None:
        self._values = values
        self._watched = watched
        self.originals: dict[Variable, Any] = {}  # what the user's code gave each watched variable

    def start(self, namespace: dict[str, Any], again: Collection[str]) -> None:
        """Set the values in a namespace, and put the hook there that a rewritten cell calls.

        A later call sets only the names in `again`, which have just been assigned.
        """

        def apply(index: int) -> None:
            variable = self._watched[index]
            if variable.exists(namespace):
                self.originals[variable] = variable.get(namespace)
                if variable in self._values:
                    variable.set(namespace, self._values[variable])

        is_first = _HOOK not in namespace
        namespace[_HOOK] = apply
        for index, variable in enumerate(self._watched):
            if is_first or variable.root in again:
                apply(index)

    def rewrite(self, node: ast.AST) -> None:
        """Put a call of the hook after each statement that assigns a watched variable.

        The tree is changed in place. Functions and classes are left alone, since they have scopes
        of their own.
        """
        for name in ("body", "orelse", "finalbody", "handlers", "cases"):
            block = getattr(node, name, [])
            for position, statement in reversed(list(enumerate(block))):
                if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    self.rewrite(statement)
                for index, variable in enumerate(self._watched):
                    if variable.is_assigned_by(statement):
                        call = ast.parse(f"{_HOOK}({index})").body[0]
                        block.insert(position + 1, ast.increment_lineno(call, statement.lineno - 1))
