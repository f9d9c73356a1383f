"""The variables where a cell failed, described without reading anything from the device."""

import contextlib
import linecache
import re
import reprlib
import traceback
import types
from typing import Any

from xla_magics.base.frames import function_locals, is_users_file

_MOST_VARIABLES = 40
_MOST_ITEMS = 6
_NOT_DATA = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def variables_at(error: BaseException) -> tuple[tuple[str, str], ...]:
    """A function's own, and those of the notebook that the failing line names."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in frames if is_users_file(frame.f_code.co_filename)]
    if not own:
        return ()
    frame, line = own[-1]
    words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line))
    named = {word: frame.f_globals[word] for word in words if word in frame.f_globals}
    values = named | dict(function_locals(frame))
    shown = [
        (name, value) for name, value in values.items() if not issubclass(type(value), _NOT_DATA)
    ]
    return tuple((name, _describe(value)) for name, value in shown[:_MOST_VARIABLES])


def _describe(value: Any, depth: int = 0) -> str:
    kind = type(value).__name__
    with contextlib.suppress(Exception):  # of the user's own properties, or a destroyed tensor
        if type(value) in (bool, int, float, str, type(None)) or kind in ("device", "dtype"):
            return reprlib.repr(value)
        if hasattr(value, "shape"):
            parts = [
                list(value.shape),
                getattr(value, "dtype", None),
                getattr(value, "device", None),
            ]
            return " ".join([kind, *(str(part) for part in parts if part is not None)])
        if hasattr(value, "named_parameters"):
            weights = sorted({f"{each.dtype} {each.device}" for each in value.parameters()})
            return f"{kind}, with weights in {', '.join(weights)}" if weights else kind
        if isinstance(value, list | tuple) or hasattr(value, "items"):
            if depth or len(value) > _MOST_ITEMS:
                return f"{kind} of {len(value):,}"
            pairs = value.items() if hasattr(value, "items") else enumerate(value)
            items = (f"{reprlib.repr(key)}: {_describe(item, 1)}" for key, item in pairs)
            return f"{kind} {{{', '.join(items)}}}"
    return kind
