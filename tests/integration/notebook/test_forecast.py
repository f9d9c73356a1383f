"""A rehearsal sizes its graphs for a TPU, and the watch draws their temporaries."""

import pytest
from kernel import SESSION

GIB = 2**30
NOTEBOOK = """
BATCH = 2
class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 8)
    def forward(self, x):
        x = self.up(x)
        return (x @ x.transpose(1, 2)).softmax(-1) @ x
# A TPU pads its few samples and channels to whole tiles, so this is large only there.
def narrow():
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1), nn.Tanh())
"""
TRAIN = """
model = {model}.to(device)
optimizer = torch.optim.AdamW(model.parameters())
for x in pl.MpDeviceLoader(DataLoader(torch.ones(3 * BATCH, {shape}), BATCH), device):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    xm.optimizer_step(optimizer)
"""
ATTEND = TRAIN.format(model="Attend()", shape="1024, 8")
PADDED = TRAIN.format(model="narrow()", shape="2, 2048, 2048")
SCORES = 2 * 1024**2 * 4
NEEDED = "xla_magics.last_run().estimate.needed_bytes"
KINDS = "[each.kind for each in xla_magics.last_run().findings]"


@pytest.fixture
def nb(nb):
    nb.run(NOTEBOOK + "%config StepMagics.sizing_seconds = 0")
    return nb


def test_the_closing_line_has_the_peak_that_a_fit_gives_also_on_a_rerun(nb):
    for _ in range(2):
        assert "of 15.7 GiB on a v5e-8 (estimate)" in nb.step(ATTEND).text
    needed = nb.value(NEEDED)
    assert "would_not_fit" not in nb.value(KINDS)
    nb.run("%tpu_fit --no-compile --out fit")
    assert 2 * SCORES <= needed == pytest.approx(nb.value("fit.needed_bytes"), rel=0.02)


def test_a_step_that_would_not_fit_gets_the_finding_and_the_diagnosis(nb):
    text = nb.step(PADDED, "--tpu v2-8", cores=1).text
    assert "would not fit a v2-8" in text and "Would run out of TPU memory" in text
    assert "(estimate)" in text and "compiler)" not in text and "BATCH = 1" in text
    assert nb.value("xla_magics.last_run().status") == "ok" and nb.value(NEEDED) > 8 * GIB
    assert nb.value("xla_magics.last_run().diagnosis.figures_source") == "estimate"
    assert "Does not fit on a v2-8" in nb.run("%tpu_fit --no-compile").text
    for flags in ("--tpu v5p-8", "--tpu v2-8 --ignore would_not_fit"):
        text = nb.step(PADDED, flags, cores=1).text
        assert "not fit" not in text and "run out" not in text


def test_an_unknown_tpu_is_refused_before_the_cores_start(nb):
    assert "Did you mean v3-8" in nb.failing_step("pass", "--tpu v3").text and not nb.core_pids()


def test_a_prediction_that_is_read_at_once_is_sized(nb):
    read = "with torch.no_grad(): y = model(torch.ones(2, 4096, 8).to(device)).cpu()"
    nb.step(ATTEND + read)
    assert nb.value(NEEDED) >= 16 * SCORES


def test_a_step_that_a_fallback_split_gets_no_figure(nb):
    cell = ATTEND.replace("model(x)", "model(x).unique()").replace(".backward()", "")
    text = nb.step(cell.replace("xm.optimizer_step(optimizer)", "optimizer.step()")).text
    assert "no estimate for a v5e-8: a CPU fallback split a step" in text
    assert nb.value(NEEDED) is None


def test_a_fallback_in_a_metric_leaves_the_training_its_figure(nb):
    metric = "with torch.no_grad(): y = model(x).unique()\ntorch_xla.sync()"
    assert "(estimate; a CPU fallback split a step)" in nb.step(ATTEND + metric).text
    assert nb.value(NEEDED) >= 2 * SCORES


def test_at_most_20_graphs_are_sized(nb):
    loop = "for n in range(2, 30):\n  x = torch.ones(n).to(device) + 1\n  torch_xla.sync()"
    assert "only the first 20 graphs" in nb.step(loop, cores=1).text


def test_sizing_changes_no_graph_on_rank_0(nb):
    nb.step(ATTEND + "import torch_xla.debug.metrics as met")
    nb.step(ATTEND)
    first, second = nb.on_cores("met.counter_value('UncachedCompile')")
    assert first == second


def test_a_sharded_step_is_sized_for_one_core_where_the_whole_would_not_fit(nb):
    cell = PADDED.replace("device):", "device, input_sharding=rows):")
    rows = "rows = torch_xla.distributed.spmd.ShardingSpec(mesh, (None, None, 'data', None))"
    assert "at most" in nb.step(rows + cell, "--spmd --tpu v5p-8", cores=8).text
    whole = nb.value(NEEDED)
    assert "at most" not in nb.step(rows + cell, "--spmd --tpu v2-8", cores=8).text
    assert nb.value(NEEDED) == pytest.approx(whole / 8, rel=0.2)


def test_a_sharded_step_is_sized_while_the_one_before_it_is_being_launched(nb):
    cell = """
x = torch.eye(1024).to(device)
torch_xla.distributed.spmd.mark_sharding(x, mesh, ("data", None))
"""
    cell += "x = x @ x; torch_xla.sync()\n" * 20 + "trace = x.trace().item()"
    assert "could not be read" not in nb.step(cell, "--spmd --out trace", cores=8).text
    assert nb.value("trace") == [1024] and nb.value(NEEDED) >= 1024**2 * 4 / 8


AUTOGRAD = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]
model, unpacked = nn.Linear(1024, 1024).to(device), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with torch.no_grad():
    row = model.weight[0]
for _ in range(4):
    optimizer.zero_grad()
    squares = Square.apply(model(torch.ones(1024, 1024).to(device)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: unpacked.append(1) or x):
        loss = squares.tanh().mean()
    torch_xla.sync()
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
found = len(unpacked), torch.equal(row.detach().cpu(), model.weight.detach().cpu()[0])
"""


def test_sizing_leaves_autograd_s_functions_hooks_and_views_alone(nb):
    assert "(estimate)" in nb.step(AUTOGRAD, "--out found").text
    assert nb.value("found") == [(4, True)] * 2
    nb.run("%tpu_pull row model")
    assert nb.value("torch.equal(row, model.weight[0])")
    assert "Fits on a v5e-8" in nb.run("%tpu_fit --no-compile").text


def test_the_watch_draws_a_run_s_temporaries_over_that_run_alone(nb):
    def drawn(cell):
        nb.run("start = len(xla_magics.timeline())")
        nb.step(cell)
        nb.run("time.sleep(0.5)")
        known = f"{SESSION}.monitor.temporaries"
        return nb.value(f"[s.temporaries({known}) for s in xla_magics.timeline()[start:]]")

    nb.run("%hbm_watch --interval 0.1")
    *during, after = drawn(ATTEND)
    [(size, target)] = set(filter(None, during))
    assert 2 * SCORES <= size < 4 * SCORES and target == "v5e-8" and after is None
    assert not any(drawn("time.sleep(0.3)"))
    nb.run("%hbm_watch stop")
