"""Notices an error that Python drops, because it was raised in a finalizer."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def noticing_dropped(kind: type[BaseException], on_drop: Callable[[], None]) -> Iterator[None]:
    """Calls `on_drop` in place of printing "Exception ignored" for an error of this kind.

    A finalizer is a `__del__`, a weak reference's callback, or an abandoned generator's clean-up.
    """
    earlier = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if isinstance(dropped.exc_value, kind):
            on_drop()
        else:
            earlier(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = earlier
