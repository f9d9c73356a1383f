"""Each rule of the time, on a graph that is small enough to work out by hand."""

from dataclasses import replace

import pytest
from small_graphs import ONE, Computation

from xla_magics.base import wire
from xla_magics.base.targets import TARGETS
from xla_magics.fit.hlo.roofline import roofline

V5E = TARGETS["v5e-8"]
MATRICES = wire.nested(30, wire.packed(1, [1]), wire.packed(2, [0]))


@pytest.fixture
def g():
    return Computation()


def seconds(g, *results, target=V5E):
    return roofline(g.module(*results), target).seconds


def squares_moved(g, *results):
    return pytest.approx(seconds(g, *results) * V5E.rates.hbm_bytes / ONE, abs=0.02)


def test_a_chain_of_arithmetic_reads_and_writes_once(g):
    assert squares_moved(g, g.op("tanh", g.op("add", g.parameter(), g.parameter()))) == 3


def test_a_sum_and_further_arithmetic_join_the_writer_of_their_operand(g):
    value = g.op("add", g.parameter(), g.parameter())
    assert squares_moved(g, value, g.sums(value), g.op("tanh", value)) == 4


def test_what_needs_the_whole_sum_reads_the_value_again(g):
    value = g.op("add", g.parameter(), g.parameter())
    assert squares_moved(g, value, g.used_again(value)) == 4


def test_a_slice_reads_only_its_part(g):
    assert squares_moved(g, g.op("slice", g.parameter(), dims=(256, 1024))) == 0.5


@pytest.mark.parametrize(
    ("name", "depth", "precision", "counted"),
    [("v5e-8", 1024, 0, 1024), ("v5e-8", 8, 0, 128), ("v6e-8", 8, 0, 256), ("v3-8", 128, 2, 768)],
)
def test_a_product_fills_the_matrix_unit_and_takes_six_passes_at_the_highest_precision(
    g, name, depth, precision, counted
):
    operands = g.parameter(dims=(1024, depth)), g.parameter(dims=(depth, 1024))
    product = g.op("dot", *operands, more=MATRICES + wire.nested(51, wire.packed(1, [precision])))
    rates = TARGETS[name].rates
    expected = 2 * 1024**2 * counted / rates.operations + ONE * (1 + depth / 512) / rates.hbm_bytes
    assert seconds(g, product, target=TARGETS[name]) == pytest.approx(expected)


@pytest.mark.parametrize(("cores", "sent"), [(8, 7 / 8), (1, 0)])
def test_an_all_reduce_goes_round_the_chips_twice_in_both_directions(g, cores, sent):
    module = g.module(g.op("all-reduce", g.parameter()))
    (cost,) = roofline(module, replace(V5E, cores=cores)).costs
    expected = ONE * (2 / V5E.rates.hbm_bytes + sent / V5E.rates.link_bytes)
    assert cost.is_collective and cost.seconds == pytest.approx(expected)


def test_work_with_no_rate_is_named(g):
    results = (g.op(name, g.parameter()) for name in ("sort", "my_kernel", "tanh"))
    assert roofline(g.module(*results), V5E).uncounted == {"sorting", "`my_kernel`"}


@pytest.mark.parametrize("target", TARGETS.values())
def test_one_core_of_any_target_exchanges_nothing(g, target):
    module = g.module(g.op("all-reduce", g.parameter()))
    (cost,) = roofline(module, replace(target, cores=1)).costs
    assert cost.seconds == pytest.approx(2 * ONE / target.rates.hbm_bytes)
