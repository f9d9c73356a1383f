"""Finds out which rows of a larger data set a loader's data set is, for `gather`."""

import array
import contextlib
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import Subset, TensorDataset

from xla_magics.sharing.values import arrays, overlaps


class RowSubset(NamedTuple):
    """Some rows of a larger data set."""

    rows: "array.array[int]"
    whole_length: int
    whole_id: int  # a record must not keep the data alive


def cuts_of(data: Any) -> list[RowSubset]:
    """Return the cuts that made this data set, the last first. Empty for one that stands alone."""
    cuts = []
    with contextlib.suppress(TypeError, ValueError):  # its keys are not row numbers
        while found := _rows_in_whole(data):
            rows, data = found
            numbers = numpy.asarray(rows, dtype=numpy.int64) % max(1, len(data))
            cuts.append(RowSubset(array.array("q", numbers.tobytes()), len(data), id(data)))
    return cuts


def _rows_in_whole(data: Any) -> tuple[Any, Any] | None:
    """Return a subset's row numbers, and the data set that they are of. None for any other."""
    if isinstance(data, Subset) and type(data).__getitem__ is Subset.__getitem__:
        return data.indices, data.dataset
    if type(data) is TensorDataset and data.tensors:
        return _rows_of_a_slice(data.tensors[0])
    return _rows_of_a_slice(data)


def _rows_of_a_slice(part: Any) -> tuple[range, Any] | None:
    """Return the rows and the base of a view such as `X[rank::8]`, from its place in memory."""
    if not overlaps.has_host_memory(part):
        return None
    whole = part._base if torch.is_tensor(part) else part.base
    if type(whole) is not type(part) or whole.shape[1:] != part.shape[1:] or not whole.ndim:
        return None
    inner, outer = arrays.raw(part), arrays.raw(whole)
    row_bytes = outer.strides[0]
    if inner.strides[1:] != outer.strides[1:] or not row_bytes:
        return None
    first, offset = divmod(inner.ctypes.data - outer.ctypes.data, row_bytes)
    step, remainder = divmod(inner.strides[0], row_bytes)
    if offset or remainder or not step:
        return None
    return range(first, first + step * len(part), step), whole
