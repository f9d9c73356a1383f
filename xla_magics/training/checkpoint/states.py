"""The states of a checkpoint's parts as bytes and tensors, which load without running any code."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from xla_magics.errors import XlaMagicsError
from xla_magics.sharing.values.arrays import digest, size_of
from xla_magics.training.checkpoint import optimizers

_LOADABLE_NAMES = {  # by module: all that a save may name
    "builtins": ("bool", "complex", "dict", "float", "int", "list", "range", "set", "str"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "torch": ("Size", "device", "bfloat16", "float16", "float32", "float64"),
}
_CHECKED_WEIGHTS = 4  # how many of a model's weights are searched for NaN

Reference = tuple[str, str | None]  # a tensor's key, and its placement if it was on the device
Keep = Callable[[torch.Tensor], Reference]  # sets a tensor aside, to be stored beside the bytes


def state_of(part: Any) -> Any:
    return part.state_dict() if hasattr(part, "state_dict") else dict(part)


def load_into(
    part: Any, stream: bytes, tensors: Mapping[str, Any], place: Callable[[Any, str], Any]
) -> None:
    """Give a part the state that `stream` and `tensors` hold.

    The device may have no room for a second copy. So an optimizer's old state is dropped first, and
    a model's tensors stay on the host until it copies them into its own.
    """
    if isinstance(part, torch.optim.Optimizer) and optimizers.saves_its_state(part):
        part.state.clear()

    def find(key: str, placement: str | None) -> Any:
        tensor = tensors[key].clone()  # equal tensors are stored once
        stays_on_host = placement is None or isinstance(part, torch.nn.Module)
        return tensor if stays_on_host else place(tensor, placement or "")

    load_state(part, loads(stream, find))


def load_state(part: Any, state: Any) -> None:
    """Give a part a state: through its `load_state_dict`, or else as a dict."""
    if hasattr(part, "load_state_dict"):
        optimizers.load_state_dict(part, state)
    else:
        part.update({key: _in_place(part.get(key), value) for key, value in state.items()})


def _in_place(old: Any, new: Any) -> Any:
    """`old` with the contents of `new` where it can take them, and else `new`.

    The loop may know a dict's value by another name, as in `values={"oof": oof}`.
    """
    if type(old) is not type(new):
        return new
    if isinstance(old, list | dict | set):
        old.clear()
        if isinstance(old, list):
            old.extend(new)
        else:
            old.update(new)
        return old
    if not isinstance(old, numpy.ndarray | torch.Tensor):
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    with torch.no_grad():
        old[...] = new
    return old


def dumps(name: str, part: Any, keep: Keep) -> bytes:
    """A part's state as bytes, without its tensors. Raises if it could not be loaded again."""
    stream = io.BytesIO()
    state = state_of(part)
    try:
        _Pickler(stream, keep).dump(state)
        _Unpickler(io.BytesIO(stream.getvalue()), lambda *_: None).load()
    except (pickle.PickleError, AttributeError, TypeError, ValueError) as error:
        raise XlaMagicsError(
            f"Checkpoint cannot keep `{name}`: {error}. It keeps tensors, arrays, numbers and "
            f"text, in lists and dicts. Take `{name}` out of the Checkpoint's line: what the loop "
            "changes in it is then saved field by field."
        ) from None
    return stream.getvalue()


def loads(stream: bytes, find: Callable[[str, str | None], Any]) -> Any:
    """The state in these bytes. `find` gives a tensor for its key and its placement."""
    try:
        return _Unpickler(io.BytesIO(stream), find).load()
    except pickle.UnpicklingError as error:
        raise XlaMagicsError(f"This checkpoint is refused: {error}.") from None


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values on the CPU. A view is copied, or torch would save its whole base."""
    values = tensor.detach().cpu()
    is_a_view = values.untyped_storage().nbytes() > size_of(values)
    return values.clone() if is_a_view else values


def key_of(values: torch.Tensor) -> str:
    """The key under which a tensor is stored: a digest, so that equal ones share it."""
    return digest(values).hex()


def layout_of(part: Any) -> dict[str, str]:
    """A part's shapes or groups in words. A saved state must agree in them to be loaded."""
    if isinstance(part, torch.nn.Module):
        tensors = {n: t for n, t in part.state_dict().items() if torch.is_tensor(t)}
        return {f"`{name}`": f"{t.dtype} {list(t.shape)}" for name, t in tensors.items()}
    layout = {"its kind": type(part).__name__ if hasattr(part, "state_dict") else "dict"}
    for number, group in enumerate(getattr(part, "param_groups", ())):
        layout[f"its group {number}"] = f"{len(group['params'])} tensors"
    return layout


def has_nan_weights(part: object) -> bool:
    """Whether a part is a model with NaN in its weights.

    Only the smallest are read, since a step with a NaN loss spoils those like all the others.
    """
    if not isinstance(part, torch.nn.Module):
        return False
    trained = (weight for weight in part.parameters() if weight.requires_grad)
    smallest = sorted(trained, key=torch.numel)[:_CHECKED_WEIGHTS]
    return any(weight.detach().cpu().isnan().any() for weight in smallest)


class _Pickler(pickle.Pickler):
    """Pickles a state, with references for its tensors and `.npy` bytes for its arrays."""

    def __init__(self, file: io.BytesIO, keep: Keep) -> None:
        super().__init__(file, protocol=4)
        self._keep = keep

    def persistent_id(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return "tensor", *self._keep(value)
        if isinstance(value, numpy.ndarray | numpy.generic):
            file = io.BytesIO()
            numpy.save(file, value, allow_pickle=False)
            return "numpy", file.getvalue(), isinstance(value, numpy.generic)
        return None


class _Unpickler(pickle.Unpickler):
    """Loads what `_Pickler` wrote, and refuses any class that is not plain data."""

    def __init__(self, file: io.BytesIO, find: Callable[[str, str | None], Any]) -> None:
        super().__init__(file)
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        if name not in _LOADABLE_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it holds a `{name}`, which only code could load")
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case "tensor", key, placement:
                return self._find(key, placement)
            case "numpy", content, is_scalar:
                array = numpy.load(io.BytesIO(content), allow_pickle=False)
                return array[()] if is_scalar else array
        raise pickle.UnpicklingError("it holds an unknown reference")
