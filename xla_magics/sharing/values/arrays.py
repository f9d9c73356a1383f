"""Reads, hashes and shares the elements of tensors and NumPy arrays.

It also has the checks for torch's types. Nothing here imports torch or NumPy before a value needs
it.
"""

import ctypes
import math
import sys
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from xla_magics.base.figures import MIB
from xla_magics.base.type_checks import is_a
from xla_magics.sharing.values import buffers, empty_weights
from xla_magics.sharing.values.buffers import Address, Extent, Mappings, ReadableMemory, Segments

if TYPE_CHECKING:
    import torch

Span = tuple[int, int]  # an address and a size
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # a tensor's tables of hooks
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # the dicts that hold a module's parts
_SMALL_VIEW_RATIO = 4  # a view is small if the memory around it is over this many times its size
_ROWS_BYTES = 16 * MIB  # how much `copy_elements` compares at a time


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_torch_module(value: object) -> bool:
    return is_a(value, "torch.nn", "Module")


def is_optimizer(value: object) -> bool:
    return is_a(value, "torch.optim", "Optimizer")


def optimizer_weights(optimizer: "torch.optim.Optimizer") -> list["torch.Tensor"]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_weight(value: Any) -> bool:
    """Whether a value is a parameter, or a leaf tensor that needs a gradient."""
    return is_a(value, "torch.nn", "Parameter") or (
        is_tensor(value) and value.requires_grad and is_leaf(value)
    )


def is_leaf(tensor: "torch.Tensor") -> bool:
    """Whether a tensor is a leaf of autograd's graph. Unlike `tensor.is_leaf`, it never raises."""
    try:
        return bool(tensor.is_leaf)
    except RuntimeError:  # a view that was taken under no_grad, of a weight that has since changed
        return False


def is_dense(tensor: "torch.Tensor") -> bool:
    """Whether a tensor's elements lie plainly in memory, on the host or on the device."""
    torch = sys.modules["torch"]
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and (tensor.is_cpu or tensor.is_xla)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def is_on_device(value: Any) -> bool:
    """Whether a value is a tensor on an XLA device."""
    return is_tensor(value) and value.is_xla


def version(value: Any) -> int:
    """Returns torch's count of a tensor's in-place writes, or 0 for a value that has none."""
    return 0 if not is_tensor(value) or value.is_inference() else int(value._version)


def size_of(value: Any) -> int:
    """Returns the size of a tensor's or an array's elements, in bytes."""
    return int(math.prod(value.shape) * value.itemsize)


def digest(value: Any) -> bytes:
    """Returns a digest of the elements, dtype and shape of a tensor or an array on the host."""
    elements = raw(value)
    in_order = elements if is_tensor(value) or not elements.flags.f_contiguous else elements.T
    return buffers.digest(_bytes_of(in_order)) + f"{value.dtype}{tuple(value.shape)}".encode()


def raw(value: Any) -> Any:
    """Returns a NumPy view of a tensor's or an array's elements, as unsigned integers.

    That works for dtypes which NumPy lacks, such as bfloat16, and makes a NaN equal to itself.
    """
    import numpy

    if not is_tensor(value):
        return numpy.asarray(value).view(_unsigned(value.itemsize))
    address, size = span_of(value)
    return ElementLayout.of(value).raw(memory_at(address, size, value))


def span_of(value: Any) -> Span:
    """Returns the address and size of the whole memory that a tensor or an array is a view of.

    The size is 0 if the array that owns the memory is not contiguous.
    """
    if is_tensor(value):
        storage = value.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    while is_a(value.base, "numpy", "ndarray"):
        value = value.base
    return value.ctypes.data, value.nbytes if value.flags.forc else 0


def overwrite(tensor: "torch.Tensor", new: "torch.Tensor") -> None:
    """Give a tensor other memory. It stays the object that its module and optimizer hold."""
    if is_leaf(tensor) and (tensor.dtype, tensor.size()) != (new.dtype, new.size()):
        tensor.grad = None
    if tensor.device == new.device and tensor.layout == new.layout:
        tensor.data = new
    else:
        swap(tensor, new)


def swap(tensor: "torch.Tensor", new: "torch.Tensor") -> None:
    """Give `tensor` the contents of `new`, its gradient too, while it stays the same object.

    Unlike an assignment to `.data`, this can change its device.
    """
    if new.requires_grad != tensor.requires_grad:
        new.requires_grad_(tensor.requires_grad)
    sys.modules["torch"]._C._swap_tensor_impl(tensor, new)
    for name in TENSOR_HOOKS:  # autograd's link to them went with the swap
        if (table := getattr(tensor, name)) is not None:
            setattr(tensor, name, table)


def are_equal(these: Any, those: Any) -> bool:
    """Whether two `raw` views hold the same bytes."""
    return buffers.digest(_bytes_of(these)) == buffers.digest(_bytes_of(those))


def copy_elements(source: Any, target: Any) -> None:
    """Copy the elements of one `raw` view into another.

    An equal element is not written, so that a copy-on-write page stays shared.
    """
    import numpy

    source, target = numpy.atleast_1d(source, target)
    rows_at_once = max(1, _ROWS_BYTES * len(target) // max(1, target.nbytes))
    for start in range(0, len(target), rows_at_once):
        rows = slice(start, start + rows_at_once)
        differs = source[rows] != target[rows]
        if differs.any():
            target[rows][differs] = source[rows][differs]


@dataclass(frozen=True)
class ElementLayout:
    """How the elements of a tensor or an array lie in the memory that it is a view of."""

    dtype: Any  # torch's or NumPy's
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, as is the offset
    offset: int

    @classmethod
    def of(cls, value: Any) -> "ElementLayout":
        if not is_tensor(value):
            offset = value.ctypes.data - span_of(value)[0]
            return cls(value.dtype, value.shape, value.strides, offset)
        offset, *strides = (n * value.itemsize for n in (value.storage_offset(), *value.stride()))
        return cls(value.dtype, tuple(value.shape), tuple(strides), offset)

    def raw(self, memory: memoryview, dtype: Any = None) -> Any:
        """Returns a NumPy array with this layout in `memory`, by default of unsigned integers."""
        import numpy

        dtype = _unsigned(self.dtype.itemsize) if dtype is None else dtype
        if not math.prod(self.shape):
            return numpy.empty(self.shape, dtype)
        return numpy.ndarray(self.shape, dtype, memory, self.offset, self.strides)

    def open(self, memory: memoryview) -> Any:
        """Returns a tensor or an array, as the dtype says, with this layout in `memory`."""
        if is_a(self.dtype, "numpy", "dtype"):
            return self.raw(memory, self.dtype)
        import torch

        if not math.prod(self.shape):
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        offset, *strides = (n // self.dtype.itemsize for n in (self.offset, *self.strides))
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(storage, offset, self.shape, strides)


@dataclass(frozen=True)
class Elements:
    """The elements of a tensor or an array, in memory that another process can read."""

    extent: Extent
    layout: ElementLayout
    digest: bytes
    span: Span | None = field(default=None, compare=False)  # the memory that the extent copies

    @classmethod
    def compact(cls, value: Any, digest: bytes, segments: Segments | None) -> "Elements":
        """Returns only the value's own elements, one after another, copied into `segments`.

        Without `segments` they are lent: the other side reads them from this process's memory.
        """
        elements = raw(value)
        if not elements.flags.c_contiguous:
            elements = elements.copy()
        layout = ElementLayout(value.dtype, elements.shape, elements.strides, offset=0)
        if segments is None:
            extent = Extent(ReadableMemory(elements), elements.ctypes.data, elements.nbytes)
        else:
            extent = segments.put(_bytes_of(elements))
        return cls(extent, layout, digest)

    @classmethod
    def share(
        cls,
        value: Any,
        digest: bytes,
        segments: Segments,
        shared: dict[Span, Extent],
        has_overlap: bool = False,
    ) -> "Elements":
        """Returns the value's elements within a copy of all the memory that it is a view of.

        `shared` has the memories that were copied already, so that views of one memory stay so. A
        view of under a quarter of a large array is copied alone, unless the rest of that array goes
        too, or it overlaps another value that goes (`has_overlap`).
        """
        span = address, size = span_of(value)
        is_small = size > max(MIB, _SMALL_VIEW_RATIO * size_of(value))
        if not size or (is_small and not (span in shared or has_overlap)):
            return cls.compact(value, digest, segments)
        if span not in shared:
            shared[span] = segments.put(memory_at(address, size, value))
        return cls(shared[span], ElementLayout.of(value), digest, span)

    def fits(self, value: Any) -> bool:
        """Whether the value's elements can be written over these."""
        if self.span:
            return (self.span, self.layout) == (span_of(value), ElementLayout.of(value))
        return (self.layout.dtype, self.layout.shape) == (value.dtype, tuple(value.shape))

    def at(self, value: Any) -> "Elements":
        """Returns these elements as described for the side that has opened them as `value`."""
        return replace(self, span=span_of(value), layout=ElementLayout.of(value))

    def raw(self, mappings: Mappings) -> Any:
        """Returns a `raw` view of these elements."""
        return self.layout.raw(mappings.view(self.extent))

    def open(self, mappings: Mappings) -> Any:
        """Returns a tensor or an array that lies in the mapping of these elements."""
        return self.layout.open(mappings.view(self.extent))

    def copy_to(self, value: Any, mappings: Mappings) -> None:
        """Copy these elements into the value's own memory, so that its views see them too."""
        if self.span is None and raw(value).flags.c_contiguous:
            self.extent.read_into(_bytes_of(raw(value)))
        else:
            raw(value)[...] = self.raw(mappings)

    def rewritten(self, value: Any, digest: bytes, mappings: Mappings) -> "Elements":
        """Write the value's elements over these, and return them with their new digest."""
        copy_elements(raw(value), self.raw(mappings))
        return replace(self, digest=digest)


@dataclass(frozen=True)
class NoElements(Elements):
    """Stands for elements that are not sent. The other side makes an empty weight instead."""

    @classmethod
    def of(cls, tensor: "torch.Tensor") -> "NoElements":
        return cls(Extent(Address("", ""), 0, 0), ElementLayout.of(tensor), b"")

    def open(self, mappings: Mappings) -> Any:
        return empty_weights.make(self.layout.shape, self.layout.dtype)


def _unsigned(size: int) -> str:
    """Returns the NumPy dtype that holds an element of this many bytes as plain bits."""
    return f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """Returns a view of the bytes at an address, which keeps their `owner` alive."""
    memory = (ctypes.c_ubyte * size).from_address(address) if size else (ctypes.c_ubyte * 0)()
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def _bytes_of(elements: Any) -> memoryview:
    whole = elements if elements.flags.c_contiguous else elements.copy()
    return memoryview(whole.reshape(-1).view("u1"))
