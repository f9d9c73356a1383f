"""Patches that wait for the user to import a library, and the warnings about those that fail.

A target that has moved must not break the user's import, and must not be skipped in silence. So
the patch is undone, and the user is told once what will not work.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.patching import WAY_ON, MissingTarget, Original, all_or_nothing, around
from xla_magics.errors import XlaMagicsError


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
            with all_or_nothing():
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
                setattr(owner, name, around(refuse, getattr(owner, name)))


def _can_be_found(parts: Sequence[str], folders: Sequence[str]) -> bool:
    """Whether these folders hold the module with this relative name. It imports nothing."""
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return True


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
    return f"{without_it} The cause: this version of {library} {problem}. {WAY_ON}"


def _warn_once(warning: str) -> None:
    if warning in _warned:
        return
    _warned.append(warning)
    if _listeners:
        _listeners[-1](warning)
    else:
        _unheard.append(warning)
        print(warning, file=sys.stderr)  # which reaches the user if this is the kernel
