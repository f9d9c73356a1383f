"""Wrapping a library's function in a core's process. The kernel is never patched."""

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]


def wrap(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Replace ``owner.name`` with the decorated function, which gets the original first."""

    def install(wrapper: Wrapper) -> Wrapper:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, replacement)
        return wrapper

    return install
