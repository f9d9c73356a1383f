"""The variables where a cell failed, described without reading anything from the device."""

import linecache
import re
import reprlib
import traceback
import types
from typing import Any

from xla_magics.base.debug_log import Suppressed
from xla_magics.base.frames import function_locals, is_users_file

_MOST_VARIABLES = 40
_MOST_ITEMS = 6
_NOT_DATA = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def variables_at(error: BaseException) -> tuple[tuple[str, str], ...]:
    """Return names with descriptions, for the user's innermost frame in an error's traceback.

    They are a function's own variables, and those of the notebook that the failing line names.
    """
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
    """Return a value's type with its shape or its items, or the value itself if it is plain."""
    kind = type(value).__name__
    # The user's own properties can raise, and so does a tensor that a failed step has destroyed.
    with Suppressed(Exception, doing="describing a variable where the cell failed"):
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
