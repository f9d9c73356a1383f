"""Finds the arrays and tensors on the host that share memory, and makes such views again."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xla_magics.base.type_checks import is_a
from xla_magics.sharing.values import arrays
from xla_magics.sharing.values.arrays import ElementLayout

_MOST_WORK = 10_000  # NumPy's limit on an exact answer, which can take exponential time


class View(NamedTuple):
    """Where a new array lies inside one that the other side has, or is about to get."""

    whole: int  # the key of the array around it
    strides: tuple[int, ...]  # of the whole, which must be the same on the other side
    offset: int  # in bytes, from the whole's first element


def has_host_memory(value: Any) -> bool:
    """Whether it is an array or a tensor with plain elements that this process can address."""
    if arrays.is_tensor(value):
        return arrays.is_dense(value) and value.is_cpu and value.numel() > 0
    return is_a(value, "numpy", "ndarray") and value.nbytes > 0 and not value.dtype.hasobject


def pairs(these: Iterable[Any], those: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each of `these` with each other one of `those` that shares an element with it."""
    first = [(*_bounds(value), 0, value) for value in these if has_host_memory(value)]
    if not first:
        return
    second = [(*_bounds(value), 1, value) for value in those if has_host_memory(value)]
    # Sweep through the addresses, with the values of each list whose memory has not ended yet.
    open_on_side: list[list[tuple[int, Any]]] = [[], []]
    for start, end, side, value in sorted(first + second, key=lambda entry: entry[0]):
        others = open_on_side[1 - side]
        others[:] = [(other_end, other) for other_end, other in others if other_end > start]
        for _, other in others:
            if other is not value and _share_an_element(value, other):
                yield (other, value) if side else (value, other)
        open_on_side[side].append((end, value))


def overlapping_ids(values: Iterable[Any]) -> set[int]:
    """Returns the ids of the values that share an element with another of them.

    In order of address, each is compared only with the earlier one that reaches furthest.
    """
    found: set[int] = set()
    furthest_end, furthest = 0, None
    for start, end, value in _by_address(filter(has_host_memory, values)):
        if start < furthest_end and _share_an_element(value, furthest):
            found.update((id(value), id(furthest)))
        if end > furthest_end:
            furthest_end, furthest = end, value
    return found


def with_wholes(parts: Iterable[Any], wholes: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each part that lies inside one of the wholes, with that whole.

    Of several that cover the same memory, the first counts as the whole.
    """
    whole_ids = {id(value): value for value in wholes if has_host_memory(value)}
    part_ids = {id(value): value for value in parts if has_host_memory(value)}
    furthest_end, furthest = 0, None
    for start, end, value in _by_address((whole_ids | part_ids).values()):
        if end <= furthest_end:
            if id(value) in part_ids:
                yield value, furthest
        elif id(value) in whole_ids and end - start == arrays.size_of(value):
            furthest_end, furthest = end, value


def contains(whole: Any, part: Any) -> bool:
    """Whether all of the part's elements are the whole's too. The whole must have no gaps."""
    (start, end), (part_start, part_end) = _bounds(whole), _bounds(part)
    return end - start == arrays.size_of(whole) and start <= part_start and part_end <= end


def view_in(whole: Any, key: int, part: Any) -> View:
    """Returns where `part` lies inside `whole`, whose key is `key`."""
    return View(key, ElementLayout.of(whole).strides, _address(part) - _address(whole))


def open_view(view: View, whole: Any, layout: ElementLayout) -> Any:
    """Returns the view inside this side's own copy of the whole.

    It returns None if that copy has another layout, or is on a device.
    """
    if not has_host_memory(whole) or ElementLayout.of(whole).strides != view.strides:
        return None
    address, size = arrays.span_of(whole)
    offset = _address(whole) - address + view.offset
    if not size or offset % layout.dtype.itemsize:
        return None
    # A tensor may be given other memory later, so the view keeps its storage alive.
    owner = whole.untyped_storage() if arrays.is_tensor(whole) else whole
    memory: Any = arrays.memory_at(address, size, owner)
    if is_a(layout.dtype, "numpy", "dtype"):  # as a base, it gives the view the same span
        memory = sys.modules["numpy"].frombuffer(memory, "u1")
    return ElementLayout(layout.dtype, layout.shape, layout.strides, offset).open(memory)


def _address(value: Any) -> int:
    return int(value.data_ptr() if arrays.is_tensor(value) else value.ctypes.data)


def _by_address(values: Iterable[Any]) -> list[tuple[int, int, Any]]:
    """Returns each value after its start and end, sorted by start, and then longest first."""
    entries = [(*_bounds(value), value) for value in values]
    return sorted(entries, key=lambda entry: (entry[0], -entry[1]))


def _bounds(value: Any) -> tuple[int, int]:
    """Returns the address of a value's lowest byte, and the one after its highest."""
    start = end = _address(value)
    is_tensor = arrays.is_tensor(value)
    strides = (n * value.itemsize for n in value.stride()) if is_tensor else value.strides
    for length, stride in zip(value.shape, strides, strict=True):
        start += min(0, (length - 1) * stride)
        end += max(0, (length - 1) * stride)
    return start, end + value.itemsize


def _share_an_element(one: Any, other: Any) -> bool:
    import numpy

    return bool(numpy.may_share_memory(arrays.raw(one), arrays.raw(other), _MOST_WORK))
