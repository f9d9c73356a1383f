"""The compiler process, which gives libtpu one HLO module and reports its memory or its error.

It calls libtpu through the PJRT C API (pjrt_c_api.h), with a description of the chips. It creates
no client, so it needs no TPU and takes none. Going through JAX would be shorter, but crashes with
the versions that Kaggle has.
"""

import ctypes
import json
import os
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from xla_magics.base import wire
from xla_magics.base.processes import die_with_parent
from xla_magics.base.targets import TARGETS, Target

# Indices into PJRT_Api, read as an array of pointers. Its ABI only ever appends.
_FUNCTIONS = {
    "Error_Message": 6,
    "Plugin_Initialize": 8,
    "TopologyDescription_Create": 87,
    "Compile": 94,
    "Executable_GetCompiledMemoryStats": 101,
}
# The first figures of GetCompiledMemoryStats, in its order, named like the fields of `Memory`.
_STATS = ("code", "arguments", "outputs", "aliased", "temporaries")
# Types of a PJRT_NamedValue.
_STRING = 0
_INT64_LIST = 2


class PjrtError(Exception):
    """An error that a call to libtpu returned, with libtpu's own message."""


class _Libtpu:
    """The loaded library, with the few calls of the PJRT C API that a compile needs."""

    def __init__(self, path: str) -> None:
        get_api = ctypes.CDLL(path).GetPjrtApi
        get_api.restype = ctypes.POINTER(c_void_p)
        self._table = get_api()
        self._call("Plugin_Initialize", _struct())

    def describe(self, target: Target) -> int:
        """Return the address of a new topology, which is PJRT's description of the chips."""
        options = []
        if target.cores == 1:
            options.append(_named_value("chips_per_host_bounds", (c_int64 * 3)(1, 1, 1)))
        if target.megacore:
            options.append(_named_value("chip_config_name", b"megacore"))
        array = b"".join(map(bytes, options))
        arguments = _struct(
            **_string_members("name", target.topology.encode()),
            options=c_char_p(array),
            option_count=c_size_t(len(options)),
            topology=c_void_p(),
        )
        return int(self._call("TopologyDescription_Create", arguments).topology)

    def compile(self, topology: int, hlo: bytes, options: bytes) -> dict[str, int]:
        """Compile a module for a topology, and return the bytes for each of `_STATS`."""
        program = _struct(**_string_members("code", hlo), **_string_members("format", b"hlo"))
        arguments = _struct(
            topology=c_void_p(topology),
            program=ctypes.pointer(program),
            **_string_members("options", options),
            client=c_void_p(),
            executable=c_void_p(),
        )
        executable = self._call("Compile", arguments).executable
        stats = _struct(
            executable=c_void_p(executable),
            **{name: c_int64() for name in _STATS},
            unread=(c_int64 * 6)(),  # the same for host memory, and a peak
        )
        self._call("Executable_GetCompiledMemoryStats", stats)
        return {name: getattr(stats, name) for name in _STATS}

    def _call(self, name: str, arguments: Any) -> Any:
        """Call a function of the API, and return its structure of arguments, which it fills in."""
        function = ctypes.CFUNCTYPE(c_void_p, c_void_p)(self._table[_FUNCTIONS[name]])
        error = function(ctypes.byref(arguments))
        if error and name != "Error_Message":  # that one has no result, so `error` means nothing
            message = _struct(error=c_void_p(error), text=c_void_p(), size=c_size_t())
            self._call("Error_Message", message)
            raise PjrtError(ctypes.string_at(message.text, message.size).decode(errors="replace"))
        return arguments


def _struct(**members: Any) -> Any:
    """Return a C structure with these members, in this order.

    Like every PJRT structure, it starts with its own size and a pointer to extensions.
    """

    class Structure(ctypes.Structure):
        _fields_ = (
            ("struct_size", c_size_t),
            ("extension_start", c_void_p),
            *((name, type(value)) for name, value in members.items()),
        )

    return Structure(ctypes.sizeof(Structure), None, *members.values())


def _string_members(name: str, value: bytes) -> dict[str, Any]:
    """Return the two members by which PJRT passes a string: a pointer and a size."""
    return {name: c_char_p(value), f"{name}_size": c_size_t(len(value))}


def _named_value(name: str, value: Any) -> Any:
    """Return a PJRT_NamedValue that holds bytes, or a C array of 64-bit integers."""
    is_text = isinstance(value, bytes)
    return _struct(
        **_string_members("name", name.encode()),
        type=c_int(_STRING if is_text else _INT64_LIST),
        value=c_char_p(value) if is_text else ctypes.pointer(value),
        value_size=c_size_t(len(value)),
    )


def _compile_options(cores: int, sharded: bool) -> bytes:
    """Return a CompileOptionsProto, set as torch_xla's PjRtComputationClient::Compile sets it."""
    replicas, partitions = (1, cores) if sharded else (cores, 1)
    # A DeviceAssignmentProto: the two counts, and then the devices of each partition.
    assignment = [wire.number(1, replicas), wire.number(2, partitions)]
    for partition in range(partitions):
        assignment.append(wire.nested(3, wire.packed(1, range(partition, partition + replicas))))
    build = [
        wire.number(1, -1),  # device_ordinal
        wire.number(4, replicas),  # num_replicas
        wire.number(5, partitions),  # num_partitions
        wire.nested(9, *assignment),  # device_assignment
    ]
    if sharded:
        build.append(wire.number(6, True))  # use_spmd_partitioning
        build.append(wire.packed(12, [True]))  # allow_spmd_sharding_propagation_to_output
    return wire.nested(3, *build)  # executable_build_options


def main(parent: int, path: str) -> None:
    """Compile the folder's graph.pb as its job.json says, and write answer.json beside them."""
    die_with_parent(parent)
    folder = Path(path)
    job = json.loads((folder / "job.json").read_text())
    libtpu = _Libtpu(job["library"])
    os.chdir(folder)  # for the dumps
    topology = libtpu.describe(TARGETS[job["target"]])
    options = _compile_options(job["cores"], job["sharded"])
    answer: dict[str, Any]
    try:
        answer = {"memory": libtpu.compile(topology, (folder / "graph.pb").read_bytes(), options)}
    except PjrtError as error:
        answer = {"error": str(error)}
    (folder / "answer.json").write_text(json.dumps(answer))
