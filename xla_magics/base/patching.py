"""The one way in which we change other libraries.

Each change names its target. A target that has moved is then noticed, where a plain assignment
would do nothing, and `tests/integration/patches.txt` can list them all. No library is left
patched in the kernel: what a cell under `--cores 0` needs goes when that cell ends. The kernel
only keeps the two built-in names through which its cells report their assignments.

- `wrap`, `replace`, `add` and `wrap_everywhere` change a library at once, and raise if the target
  is missing.
- `on_import` waits for the user to import the library. A missing target must not break that import,
  so the patch is undone, and the user is told what will not work.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from xla_magics.base.debug_log import log_suppressed
from xla_magics.errors import XlaMagicsError

Original = Callable[..., Any]  # a library's function, as it was before a patch
Wrapper = Callable[..., Any]  # takes the original, and then the arguments of the call

targets: set[str] = set()  # all that this process has changed, or counts on

_WAY_ON = "Install the version in xla_magics' requirements/kaggle.lock, or upgrade xla_magics."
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
            + _WAY_ON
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
            _assign(owner, name, _around(wrapper, original))
            if _temporary_blocks:
                _temporary_blocks[-1].callback(setattr, owner, name, original)

    return install


def wrap_everywhere(wrappers: Iterable[tuple[object, str, Wrapper]]) -> None:
    """Wrap functions as `wrap` does, in every module that has imported them by name.

    This searches all modules. In a fork, the search copies the pages that it shares with its
    parent, so do it before the fork where possible.
    """
    wrapped_by_id = {}
    for owner, name, wrapper in wrappers:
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
    """Put back, at the end of the block, whatever `wrap` has changed within it."""
    with contextlib.ExitStack() as stack:
        _temporary_blocks.append(stack)
        stack.callback(_temporary_blocks.pop)
        yield


def _full_name(owner: object, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__name__}.{name}"


def _assign(owner: object, name: str, value: object) -> None:
    """Set an attribute, in such a way that a patch which fails later can take it back."""
    # Not `getattr`, which would unwrap a static method, and find an inherited one.
    previous = getattr(owner, "__dict__", {}).get(name, _ABSENT)
    setattr(owner, name, value)
    if previous is _ABSENT:
        _if_the_patch_fails(delattr, owner, name)
    else:
        _if_the_patch_fails(setattr, owner, name, previous)


def _around(wrapper: Wrapper, original: Original) -> Callable[..., Any]:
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


# Patches that wait for an import


class UnsafeMethods(NamedTuple):
    """Public methods of a library that would give a wrong result without one of our patches."""

    module: str
    owner: str  # the name of their class in that module
    names: tuple[str, ...]
    # Given the instance, whether its settings make the call go wrong.
    applies: Callable[[Any], object] = lambda instance: True


def on_import(
    module: str,
    patch: Callable[[ModuleType], None],
    without_it: str | None = None,
    unsafe: UnsafeMethods | None = None,
) -> None:
    """Call `patch` with a module once it is imported, or now if it has been.

    A patch applies whole or not at all. If it raises, its changes are undone, the import goes on,
    and the user is warned once.

    `without_it` is a sentence that tells the user what will not work then. Giving it also says that
    every version has this module, so a package that lacks it gets the same warning. If the patch
    is missing, the `unsafe` methods raise when they are called.
    """
    from wrapt import register_post_import_hook  # here, so that `explain` needs no other package

    waiting = _WaitingPatch(module, patch, without_it, unsafe)
    register_post_import_hook(waiting.apply, module)
    if without_it:
        register_post_import_hook(waiting.check_module_exists, module.partition(".")[0])
    if unsafe:
        register_post_import_hook(waiting.note_unsafe_module, unsafe.module)


class _WaitingPatch:
    """One call of `on_import`. Its modules may be imported in any order."""

    def __init__(
        self,
        module: str,
        patch: Callable[[ModuleType], None],
        without_it: str | None,
        unsafe: UnsafeMethods | None,
    ) -> None:
        self._module = module
        self._patch = patch
        self._without_it = without_it or f"Parts of `{module}` may not work as documented."
        self._unsafe = unsafe
        self._unsafe_module: ModuleType | None = None  # once it is imported
        self._failure: str | None = None  # what the user was told

    def apply(self, module: ModuleType) -> None:
        try:
            with _all_or_nothing():
                self._patch(module)
        except MissingTarget as error:
            self._fail(f"has no `{error.target}`")
        except Exception as error:
            log_suppressed(f"patching {self._module}")
            self._fail(f"is not as xla_magics expects ({type(error).__name__}: {error})")

    def check_module_exists(self, package: ModuleType) -> None:
        """Fail if the module has moved, since nothing would ever import it and run the patch."""
        if self._module in sys.modules or not hasattr(package, "__path__"):
            return
        if not _can_be_found(self._module.split(".")[1:], package.__path__):
            self._fail(f"has no `{self._module}`")

    def note_unsafe_module(self, module: ModuleType) -> None:
        self._unsafe_module = module
        self._refuse_unsafe_calls()

    def _fail(self, problem: str) -> None:
        self._failure = _describe_failure(self._module, problem, self._without_it)
        _warn_once(self._failure)
        self._refuse_unsafe_calls()

    def _refuse_unsafe_calls(self) -> None:
        unsafe, failure = self._unsafe, self._failure
        if unsafe is None or failure is None or self._unsafe_module is None:
            return

        def refuse(original: Original, instance: object, /, *args: Any, **kwargs: Any) -> Any:
            if unsafe.applies(instance):
                raise XlaMagicsError(f"This call could give a wrong result. {failure}")
            return original(instance, *args, **kwargs)

        # If these have moved too, the user cannot be calling them, and has had the warning.
        owner = getattr(self._unsafe_module, unsafe.owner, None)
        for name in unsafe.names:
            if hasattr(owner, name):
                setattr(owner, name, _around(refuse, getattr(owner, name)))


def _can_be_found(parts: Sequence[str], folders: Sequence[str]) -> bool:
    """Whether these folders hold the module with this relative name. It imports nothing."""
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return True


class _Attempt(threading.local):
    """How to undo the patch that `on_import` is applying on this thread, if there is one."""

    undoing: contextlib.ExitStack | None = None


_attempt = _Attempt()


@contextlib.contextmanager
def _all_or_nothing() -> Iterator[None]:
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


# Telling the user

_warned: list[str] = []
_unheard: list[str] = []  # the warnings that came while nobody listened
_listeners: list[Callable[[str], None]] = []
# A DataLoader's worker must not write to its core's channel, so it prints its warnings.
os.register_at_fork(after_in_child=_listeners.clear)


def warn_of_missing(target: str, without_it: str) -> None:
    """Tell the user once what will not work, for a target that only shows as missing in use."""
    _warn_once(_describe_failure(target, f"has no `{target}`", without_it))


def warnings_so_far() -> list[str]:
    """Return every warning about a patch of this process. A trace adds them to its caveats."""
    return _warned.copy()


@contextlib.contextmanager
def warning_through(tell: Callable[[str], None]) -> Iterator[None]:
    """Give `tell` each warning about a patch: first those that nobody has heard, then new ones.

    Libraries are mostly imported and patched before a cell starts, in the launcher or in a core
    whose output nobody sees. So a core runs each cell inside this block.
    """
    _listeners.append(tell)
    try:
        unheard = _unheard.copy()
        _unheard.clear()
        for warning in unheard:
            tell(warning)
        yield
    finally:
        if tell in _listeners:  # or else the cell has forked
            _listeners.remove(tell)


def _describe_failure(target: str, problem: str, without_it: str) -> str:
    library = target.partition(".")[0]
    return f"{without_it} The cause: this version of {library} {problem}. {_WAY_ON}"


def _warn_once(warning: str) -> None:
    if warning in _warned:
        return
    _warned.append(warning)
    if _listeners:
        _listeners[-1](warning)
    else:
        _unheard.append(warning)
        print(warning, file=sys.stderr)  # which reaches the user if this is the kernel
