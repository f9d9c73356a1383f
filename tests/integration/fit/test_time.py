"""`%%tpu_fit --time`. The host's figures are checked only against sleeps, which are floors."""

import math

import pytest
from kernel import fit_cell

from xla_magics.base.flags import RunFlags
from xla_magics.base.targets import TARGETS
from xla_magics.fit.hlo import merging, module, products

SETUP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(4))
        self.head = nn.Linear(1024, 1)
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return self.head(x).mean()
class Rows(Dataset):
    def __init__(self, pause=0):
        self.pause = pause
    def __len__(self):
        return 8 * 4096 * 24
    def __getitems__(self, indices):
        time.sleep(self.pause)
        return torch.ones(len(indices), 1024)
def load(pause=0, **options):
    return DataLoader(Rows(pause), 4096, sampler=range(4096 * 24), collate_fn=abs, **options)
"""
CELL = """\
model = Net().to(device)
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(2):
    for x in pl.MpDeviceLoader({loader}, device):
        loss = model(x)
        loss.backward()
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()
        {end}
"""
FORWARD_SECONDS = 4 * 2 * 4096 * 1024**2 / TARGETS["v5e-8"].rates.operations


def cell(loader="load()", end=""):
    return CELL.format(loader=loader, end=end)


@pytest.fixture
def timed(ask):
    ask.run(SETUP)
    return lambda cell, **options: ask.fit(cell, times=True, **options).timing


def test_the_magic_gives_a_forecast_with_its_range_and_sources_only_when_asked(nb):
    nb.run(SETUP)
    plain = nb.run(fit_cell(cell(), "--no-compile"))
    assert nb.value("fit.seconds_per_step, fit.timing") == (None, None)
    need, shown = nb.value("fit.needed_bytes"), nb.run(fit_cell(cell(), "--no-compile --time"))
    assert nb.value("fit.needed_bytes, fit.not_reached") == (need, ())
    assert 2.75 * FORWARD_SECONDS < nb.value("fit.seconds_per_step") < 15 * FORWARD_SECONDS
    for phrase in (
        "Roughly",
        "s to ",
        "a step of 32,768 samples",
        "A pass over the loader, 24 steps",
        "estimate, from a v5e-8",
        "measured on this machine",
        "sets the pace",
        "No estimate for compiling",
    ):
        assert phrase in " ".join(nb.value("repr(fit)").split()) and phrase in shown.html
        assert phrase == "s to " or phrase not in plain.html


def test_the_parts_add_up_and_a_slow_loader_sets_the_pace(timed):
    timing = timed(cell("load(0.1)"))
    parts = sum(timing.by_module.values()) + timing.update_seconds + timing.collective_seconds
    assert parts == pytest.approx(timing.chip_seconds)
    assert next(iter(timing.by_module)) == "Net.layers.*"
    assert timing.update_seconds > 0 and timing.collective_seconds > 0
    assert timing.limit == "loading" and timing.loading_seconds >= 0.1 and timing.read_seconds == 0
    assert timing.seconds == pytest.approx(timing.loading_seconds + timing.tracing_seconds)
    assert timing.pass_seconds == pytest.approx(24 * timing.seconds)
    assert timing.samples_per_second == pytest.approx(8 * 4096 / timing.seconds)


def test_workers_load_beside_a_slow_loop_which_waits_for_what_it_reads(timed):
    plain = timed(cell("load(0.04, num_workers=4, worker_init_fn=abs)", "time.sleep(0.3)"))
    assert (plain.limit, plain.workers) == ("tracing", 4) and plain.loading_seconds >= 0.01
    assert plain.seconds == pytest.approx(plain.tracing_seconds) and plain.seconds >= 0.3
    before, after = (
        timed(cell(end=f"{sync}loss.item(); time.sleep(0.1)"))
        for sync in ("", "torch_xla.sync(); ")
    )
    assert before.chip_seconds > plain.chip_seconds + FORWARD_SECONDS  # it runs that twice
    assert after.chip_seconds == pytest.approx(plain.chip_seconds, rel=0.01)
    assert 0 < after.read_seconds <= 1.01 * after.chip_seconds  # less what loads meanwhile


def test_a_step_is_an_update_with_all_its_batches(timed):
    by_hand = cell().replace("x in pl", "n, x in enumerate(pl").replace("device):", "device), 1):")
    by_hand = by_hand.replace("        xm.opt", "        if n % 6: continue\n        xm.opt")
    flagged, own = timed(cell(), flags=RunFlags(accumulate=6)), timed(by_hand)
    for timing in (flagged, own):
        assert (timing.samples, timing.steps_in_a_pass) == (6 * 8 * 4096, 4)
        assert sum(timing.by_module.values()) > 6 * 2.75 * FORWARD_SECONDS
    assert flagged.collective_seconds == pytest.approx(own.collective_seconds, rel=0.01)


def test_two_optimizers_that_take_turns_make_one_step(timed):
    second = "torch_xla.sync(); other(x).backward(); theirs.step(); theirs.zero_grad()"
    start = (
        "other = nn.Sequential(Net()).to(device)\ntheirs = torch.optim.Adam(other.parameters())\n"
    )
    timing = timed(start + cell(end=second), flags=RunFlags(cores=1))
    first, other = (timing.by_module[name] for name in ("Net.layers.*", "Sequential.*.layers.*"))
    assert first == pytest.approx(other, rel=0.2) and first > 2.75 * FORWARD_SECONDS
    assert (timing.samples, timing.steps_in_a_pass, timing.collective_seconds) == (4096, 24, 0)


def test_predictions_are_timed_by_the_batch(timed):
    loop = "with torch.no_grad():\n    [model(x.to(device)).cpu() for x in load()]"
    timing = timed(f"model = Net().to(device)\n{loop}")
    assert FORWARD_SECONDS < timing.chip_seconds < 3 * FORWARD_SECONDS
    assert timing.steps_in_a_pass == 24
    made_up = "[model(torch.ones(4096, 1024, device=device)).item() for _ in range(99)]"
    timing = timed(f"model = Net().to(device).requires_grad_(False)\n{made_up}")
    assert timing.chip_seconds > FORWARD_SECONDS and timing.samples == 8 * 4096


def test_a_sharded_step_is_timed_on_one_core_s_graph(timed):
    rows = "device, input_sharding=xs.ShardingSpec(mesh, ('data', None)))"
    sharded = "import torch_xla.distributed.spmd as xs\n" + cell().replace(", device)", f", {rows}")
    timing = timed(sharded, flags=RunFlags(spmd=True))
    assert timing.samples == 4096 and timing.collective_seconds > 0
    assert 2.75 / 8 < timing.by_module["Net.layers.*"] / FORWARD_SECONDS < 2.75


def test_what_cannot_be_timed_is_said_and_the_verdict_stands(ask):
    ask.run(SETUP)
    once = "model = Net().to(device)\nmodel(torch.ones(77, 1024).to(device)).backward()"
    fit = ask.fit(once, times=True)
    assert (fit.timing.samples, fit.timing.tracing_seconds) == (8 * 77, None)
    assert fit.timing.pass_seconds is None and "On the chip alone, roughly" in repr(fit)
    fit = ask.fit("x = torch.ones(9, 9).to(device)\ny = x @ x", times=True)
    assert fit.fits and fit.seconds_per_step is None and "no optimizer step" in fit.notes[0]


@pytest.mark.parametrize(
    ("layer", "shape", "each_pass"),
    [
        ("nn.Conv2d(24, 40, 3, 2, 1)", (5, 24, 32, 32), 5 * 16 * 16 * 40 * 24 * 9),
        ("nn.Conv2d(24, 24, 5, padding=2, groups=24)", (5, 24, 8, 8), 5 * 8 * 8 * 24 * 25),
        ("nn.Linear(24, 40)", (5, 7, 24), 5 * 7 * 24 * 40),
        ("(lambda x: x @ x.mT)", (5, 7, 24), 5 * 7 * 7 * 24),
    ],
)
def test_each_of_a_layer_s_three_products_has_its_multiplications(ask, layer, shape, each_pass):
    layer += "" if "lambda" in layer else ".to(device)"
    source = f"x = torch.ones{shape}.to(device).requires_grad_()\nlayer = {layer}\n"
    graphs = ask.trace(source + "layer(x).square().sum().backward()").graphs
    program = module.read(max(graphs, key=lambda graph: len(graph.hlo)).hlo)
    nodes = merging.flatten(program, program.entry).nodes
    found = [products.operations(n, side=1) for n in nodes if n.opcode in ("dot", "convolution")]
    assert len(found) == 3 and all(math.isclose(n, 2 * each_pass, rel_tol=0.01) for n in found)
