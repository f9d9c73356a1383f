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

_PLAIN = {
    "builtins": ("bool", "complex", "dict", "float", "int", "list", "range", "set", "str"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "torch": ("Size", "device", "bfloat16", "float16", "float32", "float64"),
}
_CHECKED_WEIGHTS = 4

Reference = tuple[str, str | None]  # a tensor's key, and its placement if it was on the device
Keep = Callable[[Any], Reference]


def state_of(part: Any) -> Any:
    return part.state_dict() if hasattr(part, "state_dict") else dict(part)


def load_into(
    part: Any, stream: bytes, tensors: Mapping[str, Any], place: Callable[[Any, str], Any]
) -> None:
    """The device may have no room for a second copy of a model, or of an optimizer's state."""
    if isinstance(part, torch.optim.Optimizer) and optimizers.saves_its_state(part):
        part.state.clear()

    def find(key: str, placement: str | None) -> Any:
        tensor = tensors[key].clone()  # equal tensors are stored once
        stays = placement is None or isinstance(part, torch.nn.Module)
        return tensor if stays else place(tensor, placement or "")

    load_state(part, loads(stream, find))


def load_state(part: Any, state: Any) -> None:
    if hasattr(part, "load_state_dict"):
        optimizers.load_state_dict(part, state)
    else:
        part.update({key: _in_place(part.get(key), value) for key, value in state.items()})


def _in_place(old: Any, new: Any) -> Any:
    """The loop may know a dict's value by another name, as in `values={"oof": oof}`."""
    if type(old) is not type(new):
        return new
    if isinstance(old, list | dict | set):
        old.clear()
        old.extend(new) if isinstance(old, list) else old.update(new)
        return old
    if not (isinstance(old, numpy.ndarray | torch.Tensor)):
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    with torch.no_grad():
        old[...] = new
    return old


def dumps(name: str, part: Any, keep: Keep) -> bytes:
    """Raises for a state that could not be loaded again."""
    stream, state = io.BytesIO(), state_of(part)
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
    try:
        return _Unpickler(io.BytesIO(stream), find).load()
    except pickle.UnpicklingError as error:
        raise XlaMagicsError(f"This checkpoint is refused: {error}.") from None


def on_host(tensor: Any) -> Any:
    """Its values on the CPU. A view is copied, since torch would save all that it is a view of."""
    values = tensor.detach().cpu()
    is_a_view = values.untyped_storage().nbytes() > size_of(values)
    return values.clone() if is_a_view else values


def key_of(values: Any) -> str:
    return digest(values).hex()


def layout_of(part: Any) -> dict[str, str]:
    """What a saved state must agree in, to be this part's."""
    if isinstance(part, torch.nn.Module):
        tensors = {n: t for n, t in part.state_dict().items() if torch.is_tensor(t)}
        return {f"`{name}`": f"{t.dtype} {list(t.shape)}" for name, t in tensors.items()}
    layout = {"its kind": type(part).__name__ if hasattr(part, "state_dict") else "dict"}
    for number, group in enumerate(getattr(part, "param_groups", ())):
        layout[f"its group {number}"] = f"{len(group['params'])} tensors"
    return layout


def has_nan_weights(part: Any) -> bool:
    """By its smallest, which a step with a NaN loss spoils like all others."""
    weights = part.parameters() if isinstance(part, torch.nn.Module) else ()
    smallest = sorted((w for w in weights if w.requires_grad), key=torch.numel)[:_CHECKED_WEIGHTS]
    return any(weight.detach().cpu().isnan().any() for weight in smallest)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, keep: Keep) -> None:
        super().__init__(file, protocol=4)
        self._keep = keep

    def persistent_id(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return "tensor", *self._keep(value)
        if isinstance(value, numpy.ndarray | numpy.generic):
            numpy.save(file := io.BytesIO(), value, allow_pickle=False)
            return "numpy", file.getvalue(), isinstance(value, numpy.generic)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, find: Callable[[str, str | None], Any]) -> None:
        super().__init__(file)
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN.get(module, ()):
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
