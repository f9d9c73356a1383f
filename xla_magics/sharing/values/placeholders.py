"""What a name holds in the notebook while only the cores have its value, or a budget has unset it.

An ordinary cell's reads are found before it runs. A placeholder is for those that cannot be, as in
`globals()[name]`: using it fails, where the earlier value would pass for the step's.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from xla_magics.errors import XlaMagicsError

UNBOUND: Any = object()  # stands for the value of a name that has none


class NotHomeError(XlaMagicsError, AttributeError):
    """Raised when code uses a placeholder.

    It is an AttributeError, so that `hasattr` works for whatever lists the variables.
    """


class Placeholder:
    """Stands in the notebook for a value that is not there, and raises at almost any use."""

    __slots__ = ("_name", "hidden_value", "refusal")

    def __init__(self, name: str, hidden_value: Any) -> None:
        """`hidden_value` is what the name held before, or UNBOUND."""
        self._name = name
        self.hidden_value = hidden_value
        self.refusal: str | None = None  # the message, if the cores have no value for it either

    def __repr__(self) -> str:
        if self.refusal:
            return f"<{self.refusal}>"
        return f"<`{self._name}` was assigned on the cores, and has not come home>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        if self.refusal:
            raise NotHomeError(self.refusal)
        raise NotHomeError(
            f"A step assigned `{self._name}`, and this code uses it before it has come home from "
            f"the cores. Run a cell that has only `{self._name}` in it: that brings it home, or "
            "says why it cannot come."
        )

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = _refuse
    __array__ = __float__ = __index__ = __eq__ = __ne__ = __lt__ = __gt__ = __reduce_ex__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __format__ = _refuse
    __hash__ = object.__hash__


def holds_placeholder(namespace: Mapping[str, Any], name: str) -> bool:
    return type(namespace.get(name)) is Placeholder


def without_placeholders(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of the namespace, with the values that its placeholders hide."""
    values = dict(namespace)
    for name in [name for name, value in values.items() if type(value) is Placeholder]:
        values[name] = values[name].hidden_value
        if values[name] is UNBOUND:
            del values[name]
    return values
