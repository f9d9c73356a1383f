"""Read a traced HLO module, and prepare it for the compiler. Field numbers are from hlo.proto."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from xla_magics.base import wire
from xla_magics.fit.hlo.module import HloArray, read_shape
from xla_magics.fit.trace_records import BACKWARD, FORWARD, UPDATE, Graph, Origin

_MODULE_COMPUTATION, _MODULE_ID, _MODULE_FRAMES, _MODULE_DONORS = 3, 5, 17, 18
_PROTO_MODULE, _MODULE_RESULT_SHARDING = 1, 12
_TUPLE_SHARDINGS, _REPLICATES_LAST, _TILING = 5, 6, (3, 4, 9, 10)
_MODULE_ENTRY, _COMPUTATION_INSTRUCTION, _COMPUTATION_ID = 6, 2, 5
_OPCODE, _SHAPE, _METADATA, _PARAMETER_NUMBER, _SHARDING = 2, 3, 7, 9, 40
_OP_TYPE, _OP_NAME, _FRAME_ID = 1, 2, 15

_SCOPE = re.compile(rf"({FORWARD}|{BACKWARD}|{UPDATE})<([^<>]*)>")
_NUMBERED_OPERATOR = re.compile(r'Operator: [^\n]*?op_name="origin(\d+)[^\n]*')


def scope_name(stage: str, module: str = "") -> str:
    """The torch_xla scope that marks what is traced inside it as this stage's and module's."""
    return f"{stage}<{module}>"


def prepare(
    traced: bytes,
    donors: Iterable[int] = (),
    is_users: Callable[[str], bool] = bool,
) -> Graph:
    """Mark the donated parameters, and swap each instruction's source location for a number.

    A cell's file name changes whenever it is edited. Without it, equal steps give equal bytes
    and share a cache entry; `name_origins` puts the locations back into the compiler's report.
    """
    graph = Graph()
    parts = list(wire.fields(traced))
    index = next((value for number, value, _ in parts if number == _MODULE_FRAMES), b"")
    locations = _locations(index, is_users)
    kept = []
    for number, value, encoding in parts:
        if number == _MODULE_COMPUTATION:
            members = (
                _prepare_instruction(member, locations, graph)
                if kind == _COMPUTATION_INSTRUCTION
                else whole
                for kind, member, whole in wire.fields(value)
            )
            kept.append(wire.nested(number, *members))
        elif number not in (_MODULE_ID, _MODULE_FRAMES):
            kept.append(encoding)
    entries = (wire.nested(1, wire.number(1, parameter)) for parameter in donors)
    graph.hlo = b"".join(kept) + wire.nested(_MODULE_DONORS, *entries)
    return graph


def name_origins(report: str, origins: Sequence[Origin], labels: Mapping[str, str]) -> str:
    """The compiler's report, with each allocation traced to its module and source line."""

    def describe(match: re.Match[str]) -> str:
        origin = origins[int(match[1])]
        file = labels.get(origin.file, origin.file)
        place = f' source_file="{file}" source_line={origin.line}' if file else ""
        return f'Operator: op_name="{origin.path}"{place}'

    return _NUMBERED_OPERATOR.sub(describe, report)


def parameters(module: bytes) -> list[tuple[HloArray, str]]:
    """In order, each with its sharding if it has one."""
    entry, found = wire.last_values(module).get(_MODULE_ENTRY), {}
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
    """From the HloProto that XLA dumps. None while that is still being written."""
    with contextlib.suppress(IndexError):
        module: bytes = wire.last_values(dumped).get(_PROTO_MODULE, b"")
        if module and dumped.startswith(wire.nested(_PROTO_MODULE, module)):
            return module
    return None


def result_shardings(module: bytes) -> tuple[str, ...]:
    """How the partitioner chose to shard each result, as XLA prints it."""
    if (whole := wire.last_values(module).get(_MODULE_RESULT_SHARDING)) is None:
        return ()
    parts = [value for number, value, _ in wire.fields(whole) if number == _TUPLE_SHARDINGS]
    return tuple(map(_print_sharding, parts or [whole]))


def _print_sharding(sharding: bytes) -> str:
    values = wire.last_values(sharding)
    tiles, listed, counted, order = (
        ",".join(map(str, wire.unpack(values.get(field, b"")))) for field in _TILING
    )
    if not tiles:
        return "{replicated}"
    ending = " last_tile_dim_replicate" if values.get(_REPLICATES_LAST) else ""
    return f"{{devices=[{tiles}]{listed or f'<=[{counted}]T({order})'}{ending}}}"


def _prepare_instruction(
    instruction: bytes, locations: dict[int, tuple[str, int]], graph: Graph
) -> bytes:
    kept = []
    metadata = b""
    for number, value, encoding in wire.fields(instruction):
        if number == _METADATA:
            metadata = value
            continue
        if number == _OPCODE:
            graph.opcodes.add(value.decode())
        elif number == _SHAPE and isinstance(shape := read_shape(value), HloArray):
            graph.unfused_bytes += shape.elements * shape.width
        kept.append(encoding)
    label = wire.nested(_OP_NAME, b"origin%d" % len(graph.origins))
    graph.origins.append(_origin(metadata, locations))
    return wire.nested(_COMPUTATION_INSTRUCTION, *kept, wire.nested(_METADATA, label))


def _origin(metadata: bytes, locations: dict[int, tuple[str, int]]) -> Origin:
    values = wire.last_values(metadata)
    scopes = _SCOPE.findall(values.get(_OP_NAME, b"").decode())
    (stage, _), (inner, module) = (scopes[0], scopes[-1]) if scopes else [(FORWARD, "")] * 2
    is_recomputed = (stage, inner) == (BACKWARD, FORWARD)
    file, line = locations.get(values.get(_FRAME_ID, 0), ("", 0))
    return Origin(values.get(_OP_TYPE, b"").decode(), module, stage, file, line, is_recomputed)


def _locations(index: bytes, is_users: Callable[[str], bool]) -> dict[int, tuple[str, int]]:
    """For each stack frame, the innermost line at or above it that the user wrote."""
    tables: defaultdict[int, list[bytes]] = defaultdict(list)
    for number, value, _ in wire.fields(index):
        tables[number].append(value)
    files = [name.decode() for name in tables[1]]
    users_files = set(filter(is_users, files))
    places = [wire.last_values(place) for place in tables[3]]
    locations: dict[int, tuple[str, int]] = {}
    # Ids count from 1, and a caller is listed before the frames that it calls.
    for frame_id, encoded in enumerate(tables[4], start=1):
        frame = wire.last_values(encoded)
        place = places[frame[1] - 1]
        file = files[place[1] - 1]
        if file in users_files:
            locations[frame_id] = (file, place.get(3, 0))
        elif frame.get(2) in locations:
            locations[frame_id] = locations[frame[2]]
    return locations
