"""From a buffer assignment to the memory picture, and its display."""

import pytest

from xla_magics.fit.hlo.tpu_compiler import assignment
from xla_magics.fit.picture import MemoryPicture, MemoryPoint, Share, make_picture
from xla_magics.fit.trace_records import Graph, Origin
from xla_magics.fit.views.picture import picture_html, picture_text
from xla_magics.xla.graph_records import Holdings

LISTING = """\
allocation 0: size 1000, parameter 0, shape |f32[250]| at ShapeIndex {}, maybe-live-out:
 value: <1 weight @0> (size=1000,offset=0): f32[250]{0}
allocation 1: size 9000, preallocated-temp:
 value: <2 fusion.1 @0> (size=4096,offset=0): f32[8,64]{1,0:T(8,128)}
 value: <3 fusion.2.remat @0> (size=2048,offset=4096): f32[512]{0}
 value: <4 copy.3 @0> (size=2048,offset=6144): f32[512]{0}
 value: <5 fusion.4 @0> (size=4096,offset=0): f32[1024]{0}
allocation 2: size 500, color 1, preallocated-temp:
 value: <6 on_chip @1> (size=500,offset=0): f32[125]{0}

Total bytes used: 10500
  BufferLiveRange:
    weight{}:0-5
    fusion.1{}:1-4
    fusion.2.remat{}:2-3
    copy.3{}:3-3
    on_chip{}:3-3
    fusion.4{}:4-5
"""
MODULE = """\
  %fusion.1 = f32[8,64] fusion(%weight), metadata={op_name="origin0"}
  %fusion.2.remat = f32[512] fusion(%fusion.1), metadata={op_name="origin1"}
  %copy.3 = f32[512] copy(%fusion.2.remat)
  ROOT %fusion.4 = f32[1024] fusion(%fusion.1, %copy.3), metadata={op_name="origin2"}
"""
GRAPH = Graph(
    origins=[
        Origin("aten__mm", "Net.layer.0.fc1", "forward", "/lib/net.py", 3),
        Origin("aten__mm", "Net.layer.11.fc1", "backward", "<cell>", 7),
        Origin("aten__add", "", "update", "<cell>", 8),
    ],
    holdings=Holdings(untouched=50),
)


@pytest.fixture
def picture():
    return make_picture(
        assignment.parse(LISTING, MODULE, ""), GRAPH, {"<cell>": "cell"}, "compiler"
    )


def test_the_course_counts_a_place_once_and_leaves_out_on_chip_memory(picture):
    assert [(point.stage, point.used_bytes - 1050) for point in picture.course] == [
        ("forward", 4096),
        ("backward", 6144),
        ("backward", 8192),
        ("update", 4096),
    ]


def test_the_parts_add_up_with_their_padding_and_recomputation(picture):
    assert picture.by_module == (Share("Net.layer.*.fc1", 8192, 2048, 2048),)
    assert set(picture.by_line) == {
        Share("net.py, line 3", 4096, padding_bytes=2048),
        Share("cell, line 7", 4096, recomputed_bytes=2048),
    }
    assert (picture.held_bytes, picture.reserved_bytes, picture.needed_bytes) == (1050, 808, 10050)
    text = "\n".join(picture_text(picture))
    assert "in the backward pass" in text
    assert "8.00 KiB  `Net.layer.*.fc1` (25% padding, 25% recomputed)" in text


def test_there_is_no_picture_of_a_need_that_is_less_than_its_parts(picture):
    assert picture.for_need(9300).reserved_bytes == 58
    assert picture.for_need(9000) is None and picture.for_need(None) is None


def drawn(sizes):
    shares = tuple(Share(name, size) for name, size in sizes.items())
    total = sum(sizes.values())
    return MemoryPicture(total, 0, (MemoryPoint("forward", total),), shares, shares)


def test_small_modules_are_counted_with_their_parents():
    small = {f"Net.block.*.part{n}.linear": 10 for n in range(30)}
    lines = picture_text(drawn({"Net.block.*.attention.scores": 600, **small, "": 40, "Loss": 5}))
    start, end = (n for n, line in enumerate(lines) if ", by " in line)
    assert [line.split(None, 2)[::2] for line in lines[start + 1 : end]] == [
        ["600", "`Net.block.*.attention.scores`"],
        ["300", "the rest of `Net.block.*`"],
        ["45", "elsewhere"],
    ]
    assert len(lines) <= 12 and max(map(len, lines)) <= 100


def test_a_module_s_name_stays_text():
    html = picture_html(drawn({"Net.<b>head</b>": 100}), capacity=150)
    assert "&lt;b&gt;head" in html and "<b>" not in html
