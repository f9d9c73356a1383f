"""Reads an HLO module as torch_xla traced it, and prepares it for the estimate and the compiler.

`prepare` tags each instruction with a number, and not with a name. The tracer's scopes give an
instruction its stage and its module. Those stay with us, in the graph's `origins`, and the number
is an index into that list. The number survives the compiler, so its buffers can be traced back to
the user's code. It also leaves the cache's key alone, where a name or a line would change it.

The field numbers are from XLA's hlo.proto and xla_data.proto.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from xla_magics.base import wire
from xla_magics.fit.hlo.module import HloArray, read_shape
from xla_magics.fit.trace_records import BACKWARD, FORWARD, UPDATE, Graph, Origin

# The field of an HloProto that holds its module, and the fields of that module.
_PROTO_MODULE = 1
_MODULE_COMPUTATION = 3
_MODULE_ID = 5
_MODULE_ENTRY = 6
_MODULE_RESULT_SHARDING = 12
_MODULE_FRAMES = 17
_MODULE_DONORS = 18

# The field for each entry among the donors, and the entry's own field.
_DONOR_ENTRY = 1
_DONOR_PARAMETER = 1

# Fields of a computation.
_COMPUTATION_INSTRUCTION = 2
_COMPUTATION_ID = 5

# Fields of an instruction.
_OPCODE = 2
_SHAPE = 3
_METADATA = 7
_PARAMETER_NUMBER = 9
_SHARDING = 40

# Fields of an instruction's metadata.
_OP_TYPE = 1
_OP_NAME = 2
_FRAME_ID = 15

# Fields of a sharding. Its devices are either listed, or counted, reshaped and transposed.
_TILE_DIMENSIONS = 3
_TILE_DEVICES = 4
_TUPLE_SHARDINGS = 5
_REPLICATES_LAST = 6
_IOTA_DIMENSIONS = 9
_IOTA_ORDER = 10

# The tables in a module's index of stack frames, and the fields of their rows.
_INDEX_FILES = 1
_INDEX_PLACES = 3
_INDEX_FRAMES = 4
_PLACE_FILE = 1
_PLACE_LINE = 3
_FRAME_PLACE = 1
_FRAME_CALLER = 2

_SCOPE = re.compile(rf"({FORWARD}|{BACKWARD}|{UPDATE})<([^<>]*)>")
_NUMBERED_OPERATOR = re.compile(r'Operator: [^\n]*?op_name="origin(\d+)[^\n]*')


def scope_name(stage: str, module: str = "") -> str:
    """Return the name of a torch_xla scope that marks its work as this stage's and module's."""
    return f"{stage}<{module}>"


def prepare(
    traced: bytes,
    donors: Iterable[int] = (),
    is_users: Callable[[str], bool] = bool,
) -> Graph:
    """Return a graph with its donated parameters marked, and numbers for its source locations.

    A cell's file name changes whenever the cell is edited. Without it, equal steps give equal bytes
    and share a cache entry. `name_origins` puts the locations back into the compiler's report.
    `is_users` tells whether a file is the user's.
    """
    graph = Graph()
    parts = list(wire.fields(traced))
    index = next((value for number, value, _ in parts if number == _MODULE_FRAMES), b"")
    locations = _locations(index, is_users)
    kept = []
    for number, value, encoding in parts:
        if number == _MODULE_COMPUTATION:
            kept.append(_prepare_computation(value, locations, graph))
        elif number not in (_MODULE_ID, _MODULE_FRAMES):
            kept.append(encoding)
    entries = (
        wire.nested(_DONOR_ENTRY, wire.number(_DONOR_PARAMETER, parameter)) for parameter in donors
    )
    graph.hlo = b"".join(kept) + wire.nested(_MODULE_DONORS, *entries)
    return graph


def name_origins(report: str, origins: Sequence[Origin], labels: Mapping[str, str]) -> str:
    """Return the compiler's report, with a module and a source line in place of each number."""

    def describe(match: re.Match[str]) -> str:
        origin = origins[int(match[1])]
        file = labels.get(origin.file, origin.file)
        place = f' source_file="{file}" source_line={origin.line}' if file else ""
        return f'Operator: op_name="{origin.path}"{place}'

    return _NUMBERED_OPERATOR.sub(describe, report)


def parameters(module: bytes) -> list[tuple[HloArray, str]]:
    """Return a module's parameters in order, each with its sharding as XLA prints it, or ""."""
    entry = wire.last_values(module).get(_MODULE_ENTRY)
    found = {}
    for number, computation, _ in wire.fields(module):
        if number != _MODULE_COMPUTATION or wire.last_values(computation)[_COMPUTATION_ID] != entry:
            continue
        for kind, member, _ in wire.fields(computation):
            values = wire.last_values(member) if kind == _COMPUTATION_INSTRUCTION else {}
            if values.get(_OPCODE) == b"parameter":
                shape = read_shape(values[_SHAPE])
                assert isinstance(shape, HloArray)
                spec = _print_sharding(values[_SHARDING]) if _SHARDING in values else ""
                found[values.get(_PARAMETER_NUMBER, 0)] = shape, spec
    return [found[number] for number in sorted(found)]


def dumped_module(dumped: bytes) -> bytes | None:
    """Return the module in an HloProto that XLA has dumped, or None while it is being written."""
    with contextlib.suppress(IndexError):  # the file ends in the middle of a number
        module: bytes = wire.last_values(dumped).get(_PROTO_MODULE, b"")
        if module and dumped.startswith(wire.nested(_PROTO_MODULE, module)):
            return module
    return None


def result_shardings(module: bytes) -> tuple[str, ...]:
    """Return how the partitioner chose to shard each of a module's results, as XLA prints it."""
    whole = wire.last_values(module).get(_MODULE_RESULT_SHARDING)
    if whole is None:
        return ()
    parts = [value for number, value, _ in wire.fields(whole) if number == _TUPLE_SHARDINGS]
    return tuple(map(_print_sharding, parts or [whole]))


def _print_sharding(sharding: bytes) -> str:
    """Return an encoded sharding as XLA prints it, such as `{devices=[2,1]0,1}`."""
    values = wire.last_values(sharding)

    def joined(field: int) -> str:
        return ",".join(str(number) for number in wire.unpack(values.get(field, b"")))

    tiles = joined(_TILE_DIMENSIONS)
    if not tiles:
        return "{replicated}"
    devices = joined(_TILE_DEVICES) or f"<=[{joined(_IOTA_DIMENSIONS)}]T({joined(_IOTA_ORDER)})"
    ending = " last_tile_dim_replicate" if values.get(_REPLICATES_LAST) else ""
    return f"{{devices=[{tiles}]{devices}{ending}}}"


def _prepare_computation(
    computation: bytes, locations: dict[int, tuple[str, int]], graph: Graph
) -> bytes:
    """Return a computation as a field of its module, with each of its instructions prepared."""
    members = []
    for number, value, encoding in wire.fields(computation):
        if number == _COMPUTATION_INSTRUCTION:
            members.append(_prepare_instruction(value, locations, graph))
        else:
            members.append(encoding)
    return wire.nested(_MODULE_COMPUTATION, *members)


def _prepare_instruction(
    instruction: bytes, locations: dict[int, tuple[str, int]], graph: Graph
) -> bytes:
    """Return an instruction with a number for its metadata, and record it in the graph."""
    kept = []
    metadata = b""
    for number, value, encoding in wire.fields(instruction):
        if number == _METADATA:
            metadata = value
            continue
        if number == _OPCODE:
            graph.opcodes.add(value.decode())
        elif number == _SHAPE:
            shape = read_shape(value)
            if isinstance(shape, HloArray):
                graph.unfused_bytes += shape.elements * shape.width
        kept.append(encoding)
    label = wire.nested(_OP_NAME, b"origin%d" % len(graph.origins))
    graph.origins.append(_origin(metadata, locations))
    return wire.nested(_COMPUTATION_INSTRUCTION, *kept, wire.nested(_METADATA, label))


def _origin(metadata: bytes, locations: dict[int, tuple[str, int]]) -> Origin:
    """Return where an instruction came from, by its scopes and its stack frame.

    The outermost scope gives the stage, and the innermost the module. A forward scope inside the
    backward pass is a recomputation.
    """
    values = wire.last_values(metadata)
    scopes = _SCOPE.findall(values.get(_OP_NAME, b"").decode()) or [(FORWARD, "")]
    stage, _ = scopes[0]
    inner_stage, module = scopes[-1]
    is_recomputed = stage == BACKWARD and inner_stage == FORWARD
    file, line = locations.get(values.get(_FRAME_ID, 0), ("", 0))
    return Origin(values.get(_OP_TYPE, b"").decode(), module, stage, file, line, is_recomputed)


def _locations(index: bytes, is_users: Callable[[str], bool]) -> dict[int, tuple[str, int]]:
    """Return, by frame id, the innermost file and line of the user's at or above that frame."""
    tables: defaultdict[int, list[bytes]] = defaultdict(list)
    for number, value, _ in wire.fields(index):
        tables[number].append(value)
    files = [name.decode() for name in tables[_INDEX_FILES]]
    users_files = set(filter(is_users, files))
    places = [wire.last_values(place) for place in tables[_INDEX_PLACES]]
    locations: dict[int, tuple[str, int]] = {}
    # Ids count from 1, and a caller is listed before the frames that it calls.
    for frame_id, encoded in enumerate(tables[_INDEX_FRAMES], start=1):
        frame = wire.last_values(encoded)
        place = places[frame[_FRAME_PLACE] - 1]
        file = files[place[_PLACE_FILE] - 1]
        if file in users_files:
            locations[frame_id] = (file, place.get(_PLACE_LINE, 0))
        elif frame.get(_FRAME_CALLER) in locations:
            locations[frame_id] = locations[frame[_FRAME_CALLER]]
    return locations
