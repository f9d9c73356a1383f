"""A NumPy memmap goes to the cores as the name of its file."""

import mmap
import os
import sys
from pathlib import Path
from typing import Any


def reduce_memmap(value: Any) -> Any:
    """Returns a pickle reduction that opens a memmap's file again.

    It returns NotImplemented for any other value, and where the file does not hold what the array
    shows.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.memmap, numpy.ndarray) or not value.size:
        return NotImplemented
    whole = value
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if not (isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap)):
        return NotImplemented
    if whole.mode == "c" or not (whole.filename and os.path.isfile(whole.filename)):
        return NotImplemented
    if value is not whole:  # by way of the whole, so that all its views share one mapping
        start = value.ctypes.data - whole.ctypes.data
        return _view, (type(value), whole, value.shape, value.dtype, start, value.strides)
    if f"{os.path.realpath(whole.filename)} (deleted)\n" in Path("/proc/self/maps").read_text():
        return NotImplemented  # another file has taken its name
    mode = "r+" if whole.flags.writeable else "r"
    order = "C" if whole.flags.c_contiguous else "F"
    return numpy.memmap, (whole.filename, whole.dtype, mode, whole.offset, whole.shape, order)


def _view(kind: type, whole: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy

    view: Any = numpy.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is numpy.memmap:
        view.__array_finalize__(whole)  # for `flush` and `filename`
    return view
