"""The compiler process: one HLO module in, libtpu's memory analysis or its error out.

It calls libtpu through the PJRT C API (pjrt_c_api.h) with a description of the chips. It creates
no client, so it needs no TPU and takes none.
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
_STATS = ("code", "arguments", "outputs", "aliased", "temporaries")
_STRING, _INT64_LIST = 0, 2


class PjrtError(Exception):
    pass


class _Libtpu:
    def __init__(self, path: str) -> None:
        get_api = ctypes.CDLL(path).GetPjrtApi
        get_api.restype = ctypes.POINTER(c_void_p)
        self._table = get_api()
        self._call("Plugin_Initialize", _struct())

    def describe(self, target: Target) -> int:
        options = []
        if target.cores == 1:
            options.append(_option("chips_per_host_bounds", (c_int64 * 3)(1, 1, 1)))
        if target.megacore:
            options.append(_option("chip_config_name", b"megacore"))
        array = b"".join(map(bytes, options))
        arguments = _struct(
            **_text("name", target.topology.encode()),
            options=c_char_p(array),
            option_count=c_size_t(len(options)),
            topology=c_void_p(),
        )
        return int(self._call("TopologyDescription_Create", arguments).topology)

    def compile(self, topology: int, hlo: bytes, options: bytes) -> dict[str, int]:
        program = _struct(**_text("code", hlo), **_text("format", b"hlo"))
        arguments = _struct(
            topology=c_void_p(topology),
            program=ctypes.pointer(program),
            **_text("options", options),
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
        function = ctypes.CFUNCTYPE(c_void_p, c_void_p)(self._table[_FUNCTIONS[name]])
        error = function(ctypes.byref(arguments))
        if error and name != "Error_Message":  # which returns nothing
            said = _struct(error=c_void_p(error), text=c_void_p(), size=c_size_t())
            self._call("Error_Message", said)
            raise PjrtError(ctypes.string_at(said.text, said.size).decode(errors="replace"))
        return arguments


def _struct(**members: Any) -> Any:
    """Every PJRT structure starts with its own size and a pointer to extensions."""

    class Structure(ctypes.Structure):
        _fields_ = (
            ("struct_size", c_size_t),
            ("extension_start", c_void_p),
            *((name, type(value)) for name, value in members.items()),
        )

    return Structure(ctypes.sizeof(Structure), None, *members.values())


def _text(name: str, value: bytes) -> dict[str, Any]:
    return {name: c_char_p(value), f"{name}_size": c_size_t(len(value))}


def _option(name: str, value: Any) -> Any:
    """A PJRT_NamedValue."""
    is_text = isinstance(value, bytes)
    return _struct(
        **_text("name", name.encode()),
        type=c_int(_STRING if is_text else _INT64_LIST),
        value=c_char_p(value) if is_text else ctypes.pointer(value),
        value_size=c_size_t(len(value)),
    )


def _compile_options(cores: int, sharded: bool) -> bytes:
    """A CompileOptionsProto, set as torch_xla's PjRtComputationClient::Compile sets it."""
    replicas, partitions = (1, cores) if sharded else (cores, 1)
    assignment = [wire.number(1, replicas), wire.number(2, partitions)]
    for partition in range(partitions):
        assignment.append(wire.nested(3, wire.packed(1, range(partition, partition + replicas))))
    build = [
        wire.number(1, -1),  # device_ordinal
        wire.number(4, replicas),
        wire.number(5, partitions),
        wire.nested(9, *assignment),
    ]
    if sharded:
        build.append(wire.number(6, True))  # use_spmd_partitioning
        build.append(wire.packed(12, [True]))  # allow_spmd_sharding_propagation_to_output
    return wire.nested(3, *build)


def main(parent: int, path: str) -> None:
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
