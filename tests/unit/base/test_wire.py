"""Our protocol buffer encoding, against the real library's."""

from google.protobuf import descriptor_pb2, struct_pb2, wrappers_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

from xla_magics.base import wire

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(-(2**63), 2**63 - 1))
def test_numbers(value):
    assert wrappers_pb2.Int64Value.FromString(wire.number(1, value)).value == value
    theirs = wrappers_pb2.Int64Value(value=value).SerializeToString()
    assert wire.last_values(theirs).get(1, 0) == value % 2**64


@seeded
@given(st.lists(st.integers(0, 2**31 - 1), min_size=1), st.text(min_size=1, max_size=300))
def test_nested_and_packed_fields(path, comment):
    ours = wire.nested(1, wire.packed(1, path), wire.nested(3, comment.encode()))
    theirs = descriptor_pb2.SourceCodeInfo(location=[{"path": path, "leading_comments": comment}])
    assert ours == theirs.SerializeToString()
    location = wire.last_values(wire.last_values(ours)[1])
    assert (list(wire.unpack(location[1])), location[3].decode()) == (path, comment)


def test_fields_that_we_do_not_read_keep_their_bytes():
    parts = [
        struct_pb2.Value(number_value=1.5).SerializeToString(),
        wrappers_pb2.FloatValue(value=2.5).SerializeToString(),
        wire.number(300, 7),
    ]
    found = [(number, encoding) for number, _, encoding in wire.fields(b"".join(parts))]
    assert found == list(zip((2, 1, 300), parts, strict=True))
