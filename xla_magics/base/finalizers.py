"""Notices an error that Python drops, because it was raised in a finalizer."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from xla_magics.base.patching import replace, require


@contextlib.contextmanager
def noticing_dropped(kind: type[BaseException], on_drop: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `on_drop` whenever Python drops an error of this kind.

    Python cannot raise an error out of a finalizer, which is a `__del__`, a weak reference's
    callback, or an abandoned generator's clean-up. It only prints "Exception ignored", through
    `sys.unraisablehook`. A stop that lands in a finalizer would be lost that way, so the caller
    uses `on_drop` to ask for it again.
    """
    earlier = require(sys, "unraisablehook")

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if isinstance(dropped.exc_value, kind):
            on_drop()
        else:
            earlier(dropped)

    replace(sys, unraisablehook=hook)
    try:
        yield
    finally:
        if sys.unraisablehook is hook:
            replace(sys, unraisablehook=earlier)
