"""Pickles the objects of libraries that pickle would refuse, or rebuild with something missing."""

import contextlib
import copyreg
import functools
import importlib
import sys
import types
from typing import Any

from xla_magics.base.type_checks import is_a
from xla_magics.integrations.registry import library_of_model
from xla_magics.sharing.values.arrays import is_optimizer

Reduction = tuple[Any, ...]

NEW = vars(copyreg)["__newobj__"]  # pickle's maker for an ordinary object: it calls `__new__`
_PARAMETRIZE = "torch.nn.utils.parametrize"
_OPTIMIZERS = "torch.optim.optimizer"
_FUNCTION_SLOTS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


def whole_state(value: Any) -> Any:
    """Returns the state to pickle for a value, or None where its own `__getstate__` will do."""
    kind = type(value)
    if _is_parametrized(kind):  # as in wav2vec2; torch refuses to pickle it
        return super(kind, value).__getstate__()
    if is_optimizer(value) and kind.__getstate__.__module__ == _OPTIMIZERS:
        state = vars(value).copy()  # torch leaves out the hooks, and what SAM or Lookahead keep
        if hasattr(state.get("step"), "_wrapped_by_lr_sched"):  # it only serves a warning
            del state["step"]
        return state
    if is_a(value, "torch.utils.data", "DataLoader") and vars(value).get("_iterator") is not None:
        return vars(value) | {"_iterator": None}  # each side has its own persistent workers
    return None


def new_instance(kind: Any) -> Any:
    """Returns an empty instance, whose library knows its class as if the constructor had run."""
    made = kind.__new__(kind)
    if library := library_of_model(made):
        library.register_model_class(kind)
    return made


def reduce_for_copy(value: Any) -> Reduction | None:
    """Returns a reduction for a parametrized module, its class or a library's model; else None."""
    kind = type(value)
    if _is_parametrized(kind):
        return new_instance, (kind,), whole_state(value)
    if library_of_model(value) and (own := value.__reduce_ex__(5))[0] is NEW:
        return new_instance, *own[1:]
    if issubclass(kind, type) and _is_parametrized(value):
        names = tuple(name for name, part in vars(value).items() if isinstance(part, property))
        return _parametrized_class, (value.__bases__[0], names)
    return None


def reduce_closure(function: types.FunctionType) -> Reduction | None:
    """Returns a reduction for a nested function of a module, or None for any other function.

    It must share that module's globals, which cloudpickle would copy.
    """
    name = function.__globals__.get("__name__", "__main__")
    module = None if name == "__main__" else sys.modules.get(name)
    if getattr(module, "__dict__", None) is not function.__globals__:
        return None
    contents = {}
    for place, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            contents[place] = cell.cell_contents
    slots = [getattr(function, slot) for slot in _FUNCTION_SLOTS]
    return _closure, (module, function.__code__), (contents, slots), None, None, _fill_closure


def _closure(module: types.ModuleType, code: types.CodeType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(module), closure=cells)


def _fill_closure(function: Any, state: tuple[dict[int, Any], list[Any]]) -> None:
    contents, slots = state
    for place, value in contents.items():
        function.__closure__[place].cell_contents = value
    for slot, value in zip(_FUNCTION_SLOTS, slots, strict=True):
        setattr(function, slot, value)


def _is_parametrized(kind: type) -> bool:
    """Whether a class is one that torch has made for a module with parametrized weights.

    Each such module has a class of its own, with a property for each of those weights.
    """
    return getattr(vars(kind).get("__getstate__"), "__module__", None) == _PARAMETRIZE


def _parametrized_class(base: Any, names: tuple[str, ...]) -> type:
    """Returns a subclass of `base` in which these weights are parametrized."""
    parametrize = importlib.import_module(_PARAMETRIZE)
    instance = base.__new__(base)  # torch only makes the class by changing an instance's
    parametrize._inject_new_class(instance)
    for name in names:
        parametrize._inject_property(instance, name)
    return type(instance)
