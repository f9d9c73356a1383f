"""Every change to a library goes through here. The kernel keeps none of them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from xla_magics.errors import XlaMagicsError

Wrapper = Callable[..., Any]

targets: set[str] = set()  # all that this process has changed, or counts on
_undoing: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def for_a_while() -> Iterator[None]:
    """What `wrap` changes meanwhile is put back."""
    with contextlib.ExitStack() as stack:
        _undoing.append(stack)
        stack.callback(_undoing.pop)
        yield


def require(owner: Any, name: str) -> Any:
    """``owner.name``. A patch of something that was renamed would otherwise do nothing."""
    kind = owner if isinstance(owner, type | ModuleType) else type(owner)
    prefix = f"{kind.__module__}." if isinstance(kind, type) else ""
    target = f"{prefix}{kind.__name__}.{name}"
    if not hasattr(owner, name):
        raise XlaMagicsError(
            f"xla_magics needs `{target}`, which this version of the library does not have. "
            "Install the version in xla_magics' requirements/kaggle.lock, or upgrade xla_magics."
        )
    targets.add(target)
    return getattr(owner, name)


def replace(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        require(owner, name)
        setattr(owner, name, value)


def add(owner: Any, **values: Any) -> None:
    """Give a module or a class names that it may not have had."""
    for name, value in values.items():
        setattr(owner, name, value)
        require(owner, name)


def wrap(owner: Any, *names: str) -> Callable[[Wrapper], None]:
    """Put the decorated function in place of each name. It gets the original first."""

    def around(wrapper: Wrapper, original: Any) -> Any:
        return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def install(wrapper: Wrapper) -> None:
        for name in names:
            original = require(owner, name)
            setattr(owner, name, around(wrapper, original))
            if _undoing:
                _undoing[-1].callback(setattr, owner, name, original)

    return install


def on_import(module: str, patch: Callable[[ModuleType], None]) -> None:
    """Call `patch` with a module once it is imported, or now if it has been."""
    register_post_import_hook(patch, module)


def wrap_everywhere(wrappers: Iterable[tuple[Any, str, Wrapper]]) -> None:
    """Like `wrap`, and also wherever a module has imported the function by name."""
    new = {}
    for owner, name, wrapper in wrappers:
        original = require(owner, name)
        new[id(original)] = _Wrapped(wrapper, original)
    for module in list(sys.modules.values()):
        names = vars(module) if issubclass(type(module), ModuleType) else {}
        if not new.keys().isdisjoint(map(id, names.values())):
            names.update({name: new[id(old)] for name, old in names.items() if id(old) in new})


class _Wrapped:
    """Like a built-in function, it does not turn into a method when a class holds it."""

    def __init__(self, wrapper: Wrapper, original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self._call = functools.partial(wrapper, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])
