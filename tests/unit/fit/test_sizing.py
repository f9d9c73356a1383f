"""Each rule of the estimate, on a graph that is small enough to size by hand."""

import pytest
from small_graphs import ONE, ROW, SQUARE, SWAP, Computation

from xla_magics.base import wire
from xla_magics.fit.hlo.layout import padded_bytes
from xla_magics.fit.hlo.module import HloArray


@pytest.fixture
def g():
    return Computation()


@pytest.mark.parametrize(
    ("dtype", "dims", "size"),
    [
        ("f32", (8, 128), 4096),
        ("f32", (128, 8), 4096),
        ("f32", (9, 129), 4 * 16 * 256),
        ("f32", (3, 1024), 4 * 4 * 1024),
        ("pred", (2, 1024), 4 * 1024),
        ("bf16", (1000,), 2048),
        ("f32", (0, 5), 0),
    ],
)
def test_an_array_takes_whole_tiles_in_its_best_layout(dtype, dims, size):
    assert padded_bytes(HloArray(dtype, dims)) == size


def test_a_convolution_s_batch_and_features_lie_in_the_tiles_and_what_follows_keeps_them(g):
    image = {"dims": (8, 32, 64, 64)}
    labels = wire.nested(16, wire.number(10, 1))
    features = g.op("convolution", g.parameter(**image), g.parameter(), more=labels, **image)
    assert g.squares(g.sums(g.op("tanh", features, **image))) == 4


def test_arithmetic_on_each_element_takes_no_memory(g):
    assert g.squares(g.sums(g.op("tanh", g.op("add", g.parameter(), g.parameter())))) == 0


def test_a_shared_value_is_computed_again_if_it_has_one_large_source(g):
    assert g.squares(g.used_again(g.op("exponential", g.parameter()))) == 0


def test_a_shared_value_with_two_large_sources_is_stored(g):
    assert g.squares(g.used_again(g.op("add", g.parameter(), g.parameter()))) == 1


@pytest.mark.parametrize(("precision", "squares"), [(b"", 0.5), (wire.packed(1, [2, 2]), 1)])
def test_what_only_the_matrix_unit_reads_is_stored_in_bfloat16(g, precision, squares):
    hidden = g.op("add", g.product(), g.op("broadcast", g.parameter(dims=ROW)))
    result = g.op(
        "dot", g.op("transpose", hidden, more=SWAP), g.parameter(), more=wire.nested(51, precision)
    )
    assert g.squares(result) == squares


def test_a_widened_product_is_stored_narrow(g):
    narrow = g.op("dot", g.parameter(), g.parameter(), dtype="bf16")
    assert g.squares(g.used_again(g.op("convert", narrow))) == 0.5


def test_a_dropout_mask_is_kept_and_its_random_bits_are_not(g):
    bits = g.op("rng-bit-generator", g.parameter(dims=(2,)), dims=[(2,), SQUARE], dtype="u32")
    mask = g.op("compare", g.element(bits, 1, dtype="u32"), dtype="pred")
    assert g.squares(g.used_again(g.op("convert", mask))) == 1 / 32


def test_what_no_result_needs_is_dropped(g):
    g.op("sort", g.product())
    assert g.squares(g.sums(g.parameter())) == 0


@pytest.mark.parametrize(("has_barrier", "squares"), [(False, 8), (True, 1)])
def test_recomputing_saves_memory_only_behind_a_barrier(g, has_barrier, squares):
    def layer(row):
        return g.op("dot", g.op("broadcast", row), weight)

    weight, rows = g.parameter(), [g.parameter(dims=ROW)]
    for _ in range(8):
        rows.append(g.sums(layer(rows[-1])))
    gradient = rows.pop()
    for row in reversed(rows):
        if has_barrier:
            both = g.op("opt-barrier", g.op("tuple", row, gradient, dims=[]), dims=[ROW, ROW])
            row = g.element(both, 0, dims=ROW)
        hidden = layer(row)
        gradient = g.sums(
            g.op("add", g.op("multiply", hidden, g.op("broadcast", gradient)), hidden)
        )
    assert g.squares(gradient) == squares


def test_independent_branches_run_one_after_the_other(g):
    branches = [g.product() for _ in range(6)]
    assert g.squares(*map(g.sums, branches)) == 1


def test_an_all_reduce_holds_all_its_operands_and_writes_over_them(g):
    totals = g.op("all-reduce", *(g.product() for _ in range(3)), dims=[SQUARE] * 3)
    assert g.squares(*(g.sums(g.element(totals, n)) for n in range(3))) == 3


def test_a_loop_needs_its_state_and_its_body_s_temporaries(g):
    body = Computation()
    state = body.element(body.parameter(dims=[SQUARE]), 0)
    scale = body.op("broadcast", body.sums(body.op("dot", state, state)))
    body.op("tuple", body.op("multiply", state, scale), dims=[SQUARE])
    start = g.op("tuple", g.product(), dims=[SQUARE])
    loop = g.op("while", start, dims=[SQUARE], more=wire.packed(38, [body.id]))
    assert g.squares(g.sums(g.element(loop, 0)), bodies=[body]) == 2


@pytest.mark.parametrize(("donors", "squares"), [((), 2), ((0,), 1)])
def test_a_result_takes_over_only_a_donated_argument(g, donors, squares):
    assert g.size(g.op("negate", g.parameter()), donors=donors).memory.total == squares * ONE


def test_a_value_that_is_returned_twice_is_two_buffers(g):
    gradient = g.product()
    memory = g.size(gradient, g.op("transpose", gradient, more=SWAP)).memory
    assert (memory.outputs, memory.temporaries) == (2 * ONE, 0)


def test_an_operation_with_no_rule_is_named_and_its_result_is_counted(g):
    call = g.op("custom-call", g.op("fft", g.parameter()), more=wire.nested(28, b"Mystery"))
    found = g.size(g.sums(call))
    assert found.unknown == ("Mystery", "fft") and [b.size for b in found.peak] == [ONE, ONE]


def test_a_chain_of_any_length_is_sized(g):
    total = g.parameter()
    for _ in range(3000):
        total = g.op("add", total, g.parameter())
    assert g.squares(g.sums(total)) == 1
