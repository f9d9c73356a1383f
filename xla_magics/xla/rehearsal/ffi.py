"""Python functions that a graph calls while it executes on the CPU (xla/ffi/api/c_api.h).

torch_xla's own way to register a custom call refuses the CPU.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import torch
from torch_xla import _XLAC

from xla_magics.errors import XlaMagicsError
from xla_magics.xla.rehearsal.symbols import find_function

API_VERSION = 4  # of a custom call: the typed FFI
_UNSUPPORTED = (
    "This build of torch_xla has no way to carry a rehearsal's collectives. Use --cores 1, or "
    "install torch_xla 2.8 or 2.9 from PyPI."
)
_DTYPES = {  # by XLA_FFI_DataType
    1: torch.bool,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.uint8,
    7: torch.uint16,
    8: torch.uint32,
    9: torch.uint64,
    10: torch.float16,
    11: torch.float32,
    12: torch.float64,
    15: torch.complex64,
    16: torch.bfloat16,
    18: torch.complex128,
}
_Call = ctypes.CFUNCTYPE(c_void_p, c_void_p)  # returns an error, or null
_handlers: list[Any] = []  # XLA keeps only their addresses


def _struct(**fields: Any) -> Any:
    """Return a C struct with these fields, after the size that begins each of the FFI's."""
    return type("Struct", (ctypes.Structure,), {"_fields_": [("size", c_size_t), *fields.items()]})


_Version = _struct(extension=c_void_p, major=c_int, minor=c_int)
_Api = _struct(extension=c_void_p, version=_Version, unused=c_void_p * 4, register=_Call)
_Buffer = _struct(
    extension=c_void_p, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64)
)
_Buffers = _struct(
    extension=c_void_p, count=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer))
)
_Question = _struct(kind=c_int, next=c_void_p, metadata=POINTER(_struct(version=_Version)))
_Frame = _struct(
    question=POINTER(_Question),
    unused=c_void_p * 2,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
)
_Registration = _struct(
    extension=c_void_p,
    name=c_char_p,
    name_size=c_size_t,
    platform=c_char_p,
    platform_size=c_size_t,
    earlier_stages=c_void_p * 3,
    execute=_Call,
    traits=c_uint32,
)


def register(name: str, function: Callable[[list[Any], list[Any]], None]) -> None:
    """Make `function` the handler of the custom call with this name.

    It gets the operands, and the results to fill, as tensors over XLA's own memory.
    """
    api = _find_api()

    def handle(address: int) -> None:
        frame = _Frame.from_address(address)
        if frame.question:  # XLA asks which version of its API the handler speaks
            frame.question.contents.metadata.contents.version = api.version
        else:
            function(_tensors(frame.operands), _tensors(frame.results))

    _handlers.append(_Call(handle))
    registration = _Registration(
        size=ctypes.sizeof(_Registration),
        name=name.encode(),
        name_size=len(name),
        platform=b"Host",
        platform_size=len(b"Host"),
        execute=_handlers[-1],
    )
    if api.register(ctypes.byref(registration)):
        raise XlaMagicsError(_UNSUPPORTED)


@functools.cache
def _find_api() -> Any:
    """Return the FFI's table of functions.

    torch_xla 2.8 exports its entry. 2.9 does not, so there `xla::ffi::GetXlaFfiApi()` is found in
    the library's symbol table.
    """
    exported = getattr(ctypes.CDLL(_XLAC.__file__), "XLA_FFI_GetApi", 0)
    address = ctypes.cast(exported, c_void_p).value or find_function(
        _XLAC.__file__, "_ZN3xla3ffi12GetXlaFfiApiEv", exported="PyInit__XLAC"
    )
    if address is None:
        raise XlaMagicsError(_UNSUPPORTED)
    return ctypes.CFUNCTYPE(POINTER(_Api))(address)().contents


def _tensors(buffers: Any) -> list[Any]:
    return [_tensor(buffers.items[index].contents) for index in range(buffers.count)]


def _tensor(buffer: Any) -> Any:
    shape, dtype = buffer.dims[: buffer.rank], _DTYPES[buffer.dtype]
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * size).from_address(buffer.data)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
