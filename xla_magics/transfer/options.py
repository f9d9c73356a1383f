"""Options that the notebook gave to libraries by a call, as in `np.seterr(all="raise")`."""

import contextlib
import functools
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from wrapt import register_post_import_hook

from xla_magics.transfer.kinds import find

_PLAIN = (type(None), bool, int, float, str, bytes)
# A core has its own backend, and may lack a colour map: seaborn's exist once it is imported.
_STYLE_THAT_STAYS = ("backend", "backend_fallback", "interactive", "image.cmap", "path.effects")


class _Group(NamedTuple):
    module: str
    setters: tuple[str, ...]
    read: Callable[[Any], Mapping[str, Any]]
    write: Callable[[Any, dict[str, Any]], object]
    acts_unimported: bool = False


def _by_keywords(module: str, getter: str, setter: str) -> _Group:
    def read(library: Any) -> Any:
        return getattr(library, getter)()

    def write(library: Any, changed: dict[str, Any]) -> None:
        getattr(library, setter)(**read(library) | changed)  # some reset what is left out

    return _Group(module, (setter,), read, write)


def _by_value(module: str, getter: str, setter: str, *other_setters: str) -> _Group:
    return _Group(
        module,
        (setter, *other_setters),
        lambda library: {setter: getattr(library, getter)()},
        lambda library, changed: getattr(library, setter)(changed[setter]),
    )


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _set_decimal_context(decimal: Any, changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        setattr(decimal.getcontext(), name, value)


def _plot_style(matplotlib: Any) -> dict[str, Any]:
    """Lists and colour cycles are pickled, so that they can be compared."""
    return {
        name: value if type(value) in _PLAIN else pickle.dumps(value)
        for name, value in dict.items(matplotlib.rcParams)  # its own lookup would load a backend
        if name not in _STYLE_THAT_STAYS
    }


def _set_plot_style(matplotlib: Any, changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        matplotlib.rcParams[name] = pickle.loads(value) if type(value) is bytes else value


_GROUPS = {
    "the default dtype": _Group(
        "torch",
        ("set_default_dtype",),
        lambda torch: {"dtype": str(torch.get_default_dtype()).removeprefix("torch.")},
        lambda torch, changed: torch.set_default_dtype(getattr(torch, changed["dtype"])),
    ),
    "gradients": _by_value("torch", "is_grad_enabled", "set_grad_enabled"),
    "determinism": _by_value(
        "torch",
        "get_deterministic_debug_mode",
        "set_deterministic_debug_mode",
        "use_deterministic_algorithms",
    ),
    "products": _by_value(
        "torch_xla.backends", "get_mat_mul_precision", "set_mat_mul_precision"
    )._replace(acts_unimported=True),
    "NumPy's errors": _by_keywords("numpy", "geterr", "seterr"),
    "NumPy's printing": _by_keywords("numpy", "get_printoptions", "set_printoptions"),
    "torch's printing": _by_keywords("torch._tensor_str", "get_printoptions", "set_printoptions"),
    "scikit-learn": _by_keywords("sklearn", "get_config", "set_config"),
    "OpenCV's threads": _by_value("cv2", "getNumThreads", "setNumThreads"),
    "recursion": _by_value("sys", "getrecursionlimit", "setrecursionlimit"),
    "CSV fields": _by_value("csv", "field_size_limit", "field_size_limit"),
    "decimals": _Group(
        "decimal",
        ("setcontext",),
        lambda decimal: {key: getattr(decimal.getcontext(), key) for key in ("prec", "rounding")},
        _set_decimal_context,
    ),
    "plots": _Group("matplotlib", ("rc",), _plot_style, _set_plot_style),
    "pandas": _Group(
        "pandas",
        ("set_option",),
        lambda pandas: dict(_flattened(pandas.options.d)),
        lambda pandas, changed: [pandas.set_option(*option) for option in changed.items()],
    ),
    "tqdm.pandas()": _Group(
        "pandas",
        ("pandas",),
        lambda pandas: {"called": hasattr(pandas.DataFrame, "progress_apply")},
        lambda pandas, changed: changed["called"] and find("tqdm.auto", "tqdm").pandas(),
    ),
}
SETTERS = frozenset(setter for group in _GROUPS.values() for setter in group.setters)
_defaults: dict[str, Mapping[str, Any]] = {}  # on a core: each group's, when it was imported


class Values(NamedTuple):
    values: dict[str, Any]
    times_set: int  # a lone option that the notebook sets again replaces a cell's


Options = dict[str, Values]  # by the names in `_GROUPS`


def capture(calls: Mapping[str, int]) -> Options:
    found = {}
    for name, group in _GROUPS.items():
        with contextlib.suppress(KeyError, AttributeError):  # not imported, or not to the end
            values = group.read(sys.modules[group.module])
            plain = {key: value for key, value in values.items() if type(value) in _PLAIN}
            times = sum(calls.get(setter, 0) for setter in group.setters) if len(values) == 1 else 0
            found[name] = Values(plain, times)
    return found


def apply(options: Options, previous: Options | None) -> None:
    """What changed since `previous`, once the core has a reason to import the library."""
    for name, group in _GROUPS.items():
        if previous is None:
            register_post_import_hook(functools.partial(_note_defaults, name), group.module)
        before = (previous or {}).get(name)
        if (now := options.get(name)) and now != before:
            register_post_import_hook(functools.partial(_write, name, now, before), group.module)
            if group.acts_unimported:
                importlib.import_module(group.module)


def _note_defaults(name: str, library: Any) -> None:
    with contextlib.suppress(AttributeError):
        _defaults.setdefault(name, dict(_GROUPS[name].read(library)))


def _write(name: str, now: Values, before: Values | None, library: Any) -> None:
    """A mere import in the notebook, after a cell has set an option, changes nothing."""
    group, (old, times_set) = _GROUPS[name], before or (_defaults.get(name, {}), 0)
    current, is_set_again = group.read(library), now.times_set > times_set
    edited = {k: new for k, new in now.values.items() if is_set_again or old.get(k, ...) != new}
    # An option that only the notebook has is from a package that the core has not imported.
    if changed := {key: new for key, new in edited.items() if current.get(key, new) != new}:
        group.write(library, changed)
