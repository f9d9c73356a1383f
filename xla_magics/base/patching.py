"""The one way in which we change other libraries.

Each change names its target. A target that has moved is then noticed, where a plain assignment
would do nothing, and `tests/integration/patches.txt` can list them all. No library is left
patched in the kernel: what a cell under `--cores 0` needs goes when that cell ends. The kernel
only keeps the two built-in names through which its cells report their assignments.

`wrap`, `replace`, `add` and `wrap_everywhere` change a library at once, and raise if the target is
missing. `import_patches.on_import` applies them when the user imports a library.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from xla_magics.errors import XlaMagicsError

Original = Callable[..., Any]  # a library's function, as it was before a patch
Wrapper = Callable[..., Any]  # takes the original, and then the arguments of the call
Wrapping = tuple[object, str, Wrapper]  # a function's owner and name, and its wrapper

targets: set[str] = set()  # all that this process has changed, or counts on

WAY_ON = "Install the version in xla_magics' requirements/kaggle.lock, or upgrade xla_magics."
_ABSENT = object()


class MissingTarget(XlaMagicsError):
    """The error for an attribute that we patch or count on, and that the library does not have."""

    target = ""  # its full name


def require(owner: object, name: str) -> Any:
    """Return `owner.name` and record it as a target, or raise `MissingTarget`."""
    target = _full_name(owner, name)
    if not hasattr(owner, name):
        error = MissingTarget(
            f"xla_magics needs `{target}`, which this version of the library does not have. "
            + WAY_ON
        )
        error.target = target
        raise error
    if target not in targets:
        targets.add(target)
        _if_the_patch_fails(targets.discard, target)
    return getattr(owner, name)


def replace(owner: object, **values: object) -> None:
    """Give new values to attributes that the owner already has."""
    for name, value in values.items():
        require(owner, name)
        _assign(owner, name, value)


def add(owner: object, **values: object) -> None:
    """Give a module or a class names that it may not have had."""
    for name, value in values.items():
        _assign(owner, name, value)
        require(owner, name)


def wrap(owner: object, *names: str) -> Callable[[Wrapper], None]:
    """Return a decorator that puts its function in place of each of these functions.

    The decorated function gets the original first, and then the arguments of the call.
    """

    def install(wrapper: Wrapper) -> None:
        for name in names:
            original = require(owner, name)
            _assign(owner, name, around(wrapper, original))
            if _temporary_blocks:
                _temporary_blocks[-1].callback(setattr, owner, name, original)

    return install


def wrap_everywhere(wrappings: Iterable[Wrapping]) -> None:
    """Wrap functions as `wrap` does, in every module that has imported them by name.

    Each call searches all modules, which takes over 10 ms. In a fork, the search also copies the
    pages that it shares with its parent. So make one call, before the fork, where possible.
    """
    wrapped_by_id = {}
    for owner, name, wrapper in wrappings:
        original = require(owner, name)
        wrapped_by_id[id(original)] = _WrappedFunction(wrapper, original)
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        names = vars(module)
        if wrapped_by_id.keys().isdisjoint(map(id, names.values())):
            continue
        originals = {name: value for name, value in names.items() if id(value) in wrapped_by_id}
        names.update({name: wrapped_by_id[id(value)] for name, value in originals.items()})
        _if_the_patch_fails(names.update, originals)


_temporary_blocks: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def for_a_while() -> Iterator[None]:
    """Put back, at the end of the block, whatever `wrap` has changed within it.

    Unlike `all_or_nothing`, it leaves other changes alone, because a user's cell runs in the block.
    """
    with contextlib.ExitStack() as stack:
        _temporary_blocks.append(stack)
        stack.callback(_temporary_blocks.pop)
        yield


def _full_name(owner: object, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    named = owner if isinstance(owner, type | FunctionType) else type(owner)
    return f"{named.__module__}.{named.__name__}.{name}"


def _assign(owner: object, name: str, value: object) -> None:
    """Set an attribute, in such a way that a patch which fails later can take it back."""
    # Not `getattr`, which would unwrap a static method, and find an inherited one.
    previous = getattr(owner, "__dict__", {}).get(name, _ABSENT)
    setattr(owner, name, value)
    if previous is _ABSENT:
        _if_the_patch_fails(delattr, owner, name)
    else:
        _if_the_patch_fails(setattr, owner, name, previous)


def around(wrapper: Wrapper, original: Original) -> Callable[..., Any]:
    """Return a function that looks like the original, and calls the wrapper with it."""
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


class _WrappedFunction:
    """A wrapped function that, like a built-in one, does not turn into a method in a class."""

    def __init__(self, wrapper: Wrapper, original: Original) -> None:
        functools.update_wrapper(self, original, updated=())
        self._call = functools.partial(wrapper, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        """Pickle it by name, as the original would be."""
        return str(vars(self)["__qualname__"])


class _Attempt(threading.local):
    """How to undo the patch that `on_import` is applying on this thread, if there is one."""

    undoing: contextlib.ExitStack | None = None


_attempt = _Attempt()


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """Undo the block's changes if it raises. A patch that its imports set off stands alone."""
    outer = _attempt.undoing
    with contextlib.ExitStack() as undoing:
        _attempt.undoing = undoing
        try:
            yield
        finally:
            _attempt.undoing = outer
        undoing.pop_all()


def _if_the_patch_fails(undo: Callable[..., object], *args: object) -> None:
    if _attempt.undoing is not None:
        _attempt.undoing.callback(undo, *args)
