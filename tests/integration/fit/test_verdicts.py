"""The graphs that `%%tpu_fit` judges, and its verdicts on them."""

import pytest
from kernel import most_held

from xla_magics.source.named_variable import Variable

GIB = 2**30
WIDE = """
class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 1024), nn.Linear(1024, 128)
    def forward(self, x):
        hidden = self.up(x)
        scores = (hidden @ hidden.transpose(1, 2)).softmax(-1)
        return self.down(scores @ hidden)
"""
TRAIN = """
model = Wide().to(device)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    optimizer.zero_grad()
    loss = model(torch.randn({batch}, {length}, 128, device=device)).square().mean()
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
"""
WEIGHT_BYTES = 4 * (2 * 128 * 1024 + 1024 + 128)


def test_a_trace_counts_a_step_s_parts_knows_the_user_s_lines_and_repeats_exactly(nb):
    nb.run(WIDE)
    capture = nb.trace(TRAIN.format(batch=8, length=2048))
    assert most_held(capture, "weights") == WEIGHT_BYTES == most_held(capture, "optimizer") / 2
    origins = capture.graphs[-1].origins
    softmax = {(each.module, each.line) for each in origins if each.operator == "aten__softmax"}
    assert softmax == {("Wide", 7)}
    moved = nb.trace("# moved down a line" + TRAIN.format(batch=8, length=2048))
    assert [each.hlo for each in moved.graphs] == [each.hlo for each in capture.graphs]
    assert nb.descendants() == [] and nb.value("'model' in vars()") is False


def test_a_step_that_fits_is_split_into_its_parts(nb):
    nb.run(WIDE)
    output = nb.fit(TRAIN.format(batch=8, length=2048), "--no-compile")
    assert "Fits on a v5e-8" in output.text and "(estimate)" in output.text
    assert nb.value("fit.fits, fit.capacity_bytes, fit.compile_count") == (True, 16909336576, 0)
    assert "compiler" not in output.text and nb.value("fit.source") == "estimate"
    assert nb.value("fit.split.weights, fit.split.optimizer") == (WEIGHT_BYTES, 2 * WEIGHT_BYTES)
    assert (
        8 * 2048**2 * 4 <= nb.value("fit.split.temporaries") <= nb.value("fit.needed_bytes") < GIB
    )
    assert nb.descendants() == [] and nb.value("'model' in vars()") is False


def test_a_step_of_100_gib_is_judged_and_traced_to_the_user_s_line(nb):
    nb.run(WIDE)
    output = nb.fit(TRAIN.format(batch=192, length=4096), "--tpu v3-8")
    assert nb.value("fit.fits, fit.diagnosis.kind") == (False, "hbm_compile")
    assert "Does not fit on a v3-8" in output.text and "attention" in output.text
    largest = nb.value("vars(fit.diagnosis.allocations[0])")
    assert "[192,4096,4096]" in largest["shape"] and "Wide" in largest["operator"]
    assert largest["source_line"] in (7, 8)


TEN_GIB = "x = torch.ones(40960, 65536, device=device)\ntorch_xla.sync()\n"


@pytest.mark.parametrize(("update", "fits"), [("y = x + 1", False), ("x += 1", True)])
def test_compiling_is_not_fitting_unless_the_input_is_donated(nb, update, fits):
    nb.fit(TEN_GIB + update)
    assert nb.value("fit.fits, fit.candidates[0].compiles") == (fits, True)
    assert nb.value("fit.needed_bytes") / GIB == pytest.approx(10 if fits else 20, abs=0.1)
    assert fits or nb.value("fit.diagnosis.used_bytes == fit.needed_bytes")


def test_the_recommended_batch_fits_and_half_as_much_again_does_not(nb):
    nb.run(WIDE + "class CFG:\n    batch_size = 256")
    cell = TRAIN.format(batch="CFG.batch_size", length=4096)
    output = nb.fit(cell, "--batch CFG.batch_size")
    best = nb.value("fit.best_batch")
    assert nb.value("{each.precision for each in fit.candidates}") == {
        "float32",
        "bfloat16 autocast",
    }
    assert "CFG.batch_size = " in output.text and "%%tpu_step: --accumulate " in output.text
    assert "<img" in output.html and nb.value("CFG.batch_size") == 256
    assert "Fits: needs" in nb.run("%tpu_explain").text.partition("Try")[2]
    nb.run(f"CFG.batch_size = {best}")
    nb.fit(cell, f"--try CFG.batch_size={best * 3 // 2}")
    assert nb.value("[each.fits for each in fit.candidates]") == [True, False]


WITH_FLAGS = "FLAGS = {'length': 2048}" + TRAIN.format(batch=8, length="FLAGS['length']")


def test_each_tried_value_gets_its_verdict(nb):
    nb.run(WIDE)
    nb.fit(WITH_FLAGS, "--try FLAGS['length']=2048,32768")
    assert nb.value("[(each.values, each.fits) for each in fit.candidates]") == [
        ({"FLAGS['length']": 2048}, True),
        ({"FLAGS['length']": 32768}, False),
    ]


@pytest.fixture
def last_step_needs_the_cores(nb):
    nb.step("model = nn.Linear(8, 8).to(device)\noptimizer = torch.optim.SGD(model.parameters())")
    nb.step("""
        for x in pl.MpDeviceLoader(DataLoader(torch.ones(80, 8), 2), device):
            model(x).sum().backward()
            xm.optimizer_step(optimizer)
    """)
    weights = nb.on_cores("model.weight.tolist()")
    nb.step("model(torch.ones(2, 8).to(device)).sum().backward()\nxm.reduce_gradients(optimizer)")
    yield
    assert nb.on_cores("model.weight.tolist()") == weights


def test_the_last_step_is_traced_with_what_only_the_cores_hold(nb, last_step_needs_the_cores):
    assert most_held(nb.trace(), "weights") == 4 * 72


@pytest.mark.libtpu
def test_a_close_verdict_finishes_the_compile_or_says_that_it_is_too_close(nb):
    cell = "x = torch.ones(63488, 65536, device=device)\ntorch_xla.sync()\nx += 1"  # 15.5 GiB
    assert "Only just fits" in nb.fit(cell).text
    assert nb.value("fit.fits, fit.candidates[0].is_final") == (True, True)
    output = nb.fit(f"N = 1\n{cell}\ny = x[:N] + 1", "--try N=2")
    assert "Too close to call" in output.text and "setting alone" in nb.value("fit.caveats[0]")
    assert nb.value("[each.is_final for each in fit.candidates]") == [False, False]


def test_the_values_are_those_that_the_cores_would_use(nb):
    (nb.folder / "settings.py").write_text("class CFG:\n    length = 8")
    nb.run("from settings import CFG\nCFG.length = 512\nBATCH = 2\nmodel = nn.Linear(4, 4)")
    nb.step("model.to(device)\nBATCH = BATCH * 4\nSIZES, FLAGS = [4], {'views': 1}")
    nb.step("BATCH = BATCH * 4\nFLAGS['views'] = 3")
    capture = nb.trace(
        "model(torch.ones(BATCH, FLAGS['views'], CFG.length, *SIZES).to(device)).sum().backward()"
    )
    assert (most_held(capture, "inputs"), nb.value("BATCH")) == (32 * 3 * 512 * 4 * 4, 32)


@pytest.fixture
def last_step_is_independent(nb):
    nb.run("BATCH = 4096")
    cell = """
        model = nn.Linear(8, 8).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        kept = model(torch.ones(BATCH, 1, 8, device=device)).expand(-1, SIZE, -1).exp()
        kept.sum().backward()
        xm.optimizer_step(optimizer)
    """
    nb.run("SIZE = 1")
    nb.step(cell, "--independent")
    nb.run("SIZE = 2**16")


def test_independent_cores_are_traced_alone(nb, last_step_is_independent):
    [graph] = nb.trace().graphs
    assert graph.phase.startswith("training") and "all-reduce" not in graph.opcodes


def test_independent_cores_are_judged_alone(nb, last_step_is_independent):
    assert "each core alone" in nb.run("%tpu_fit --batch BATCH --no-autocast --out fit").text
    assert nb.value("fit.candidates[0].global_batch") == 4096


def test_a_need_within_our_worst_error_of_the_capacity_is_too_close_to_call(ask):
    fit = ask.fit("x = torch.ones(61440, 65536, device=device)\ntorch_xla.sync()\nx += 1")  # 15 GiB
    assert fit.needed_bytes < fit.capacity_bytes and not fit.fits and fit.diagnosis is None
    assert repr(fit).startswith("Too close to call") and "16.4 GiB" in fit.caveats[0]


def test_an_operation_with_no_rule_is_named_beside_the_verdict(ask):
    fit = ask.fit("y = torch.cholesky(torch.ones(64, 64).to(device))")
    assert repr(fit).startswith("Fits on a v5e-8, with no rule for `cholesky`")


def test_a_search_that_nothing_ends_says_at_least(ask):
    ask.run("BATCH = 2**20")
    cell = "y = torch.ones(BATCH, device=device) * torch.ones(1).to(device)"
    fit = ask.fit(cell, batch=Variable.parse("BATCH"), other_precision=False)
    assert fit.best_batch == 2**24 and f"the largest is at least {2**24}" in repr(fit)


def test_a_graph_that_is_large_only_by_its_padding_is_not_passed_over(ask):
    cell = """
wide = torch.ones(2**14, 2**14, device=device).cumsum(0)
torch_xla.sync()
del wide
narrow = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1)).to(device)
x = torch.conv2d(torch.ones(2, 2, 2048, 2048).to(device), narrow[0].weight.detach()).tanh()
y = torch.conv2d(x, narrow[2].weight.detach()).sum()
torch_xla.sync()
"""
    both, narrow_alone = (ask.fit(each) for each in (cell, cell.partition("del wide")[2]))
    assert both.needed_bytes >= narrow_alone.needed_bytes > 2 * GIB
