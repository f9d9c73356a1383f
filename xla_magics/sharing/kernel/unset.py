"""Keeps an older value from passing for one that a budget kept a step from assigning."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.changes.following import NameUse
from xla_magics.sharing.values.placeholders import UNBOUND, Placeholder, holds_placeholder
from xla_magics.source.names import NameUsage


@dataclass(frozen=True)
class _Cause:
    """Why a name is unset."""

    source: str  # of the cell that was cut short
    on_kept: str  # sentences about the models that the stop has kept


class UnsetNames:
    """The names that a budget has left unset, until something assigns them."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._causes: dict[str, _Cause] = {}

    def __bool__(self) -> bool:
        return bool(self._causes)

    def __contains__(self, name: str) -> bool:
        is_assigned = name in self._namespace and not holds_placeholder(self._namespace, name)
        return name in self._causes and not is_assigned

    def add(self, name: str, source: str, on_kept: str) -> Placeholder | None:
        """Record a name as unset. Returns the placeholder over its older value, if it has one."""
        self._causes[name] = _Cause(source, on_kept)
        if name not in self._namespace:
            return None
        if not holds_placeholder(self._namespace, name):
            self._namespace[name] = Placeholder(name, self._namespace[name])
        placeholder: Placeholder = self._namespace[name]
        placeholder.refusal = self.explain(name)
        return placeholder

    def discard(self, name: str) -> None:
        """Forget that a name was unset, since a step has assigned it."""
        if self._causes.pop(name, None) and holds_placeholder(self._namespace, name):
            self._namespace[name].refusal = None

    def discard_assigned(self) -> None:
        """Forget the names that the notebook has assigned since."""
        for name in [name for name in self._causes if name not in self]:
            del self._causes[name]

    def is_withheld(self, name: str, source: str | None) -> bool:
        """Whether a step must do without a name. A rerun gets what its first run had."""
        return name in self and self._causes[name].source != source

    def uncover(self, source: str) -> None:
        """Put back the older values that this cell's first run had, for a rerun in the kernel."""
        for name in [name for name, cause in self._causes.items() if cause.source == source]:
            value = self._namespace.get(name)
            if type(value) is Placeholder and value.hidden_value is not UNBOUND:
                self._namespace[name] = value.hidden_value

    def explain(self, name: str) -> str:
        """Returns the message that says why a name is unset, and how to go on."""
        sentences = [
            f"`{name}` is unset: the budget ended a step before it had assigned that name.",
            self._causes[name].on_kept,
            f"To go on, run that step to its end, or assign the name: {name} = ...",
        ]
        return "\n".join(filter(None, sentences))

    def check_step(
        self, name: str, use: NameUse, names: NameUsage, is_on_cores: bool
    ) -> Iterator[str]:
        """Refuses a step that reads a withheld name. Yields a note where it only may read it."""
        if use.is_guess:
            return
        is_read_by_a_function = use.user is not None or name in names.function_reads
        may_assign_first = names.stores.get(name, use.read.line) < use.read.line
        is_certain = name in self._namespace and not (is_read_by_a_function or may_assign_first)
        if is_certain or (is_on_cores and not may_assign_first):
            raise XlaMagicsError(f"This step was not run, because {self.explain(name)}")
        yield f"This step fails if it reads `{name}` before assigning it. {self.explain(name)}"
