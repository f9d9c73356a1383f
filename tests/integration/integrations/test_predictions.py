"""Predictions are those of the saved model, one for each row, and in the data set's order."""

import pytest

LOADER = """
from torch.utils.data import Subset
sampler = DistributedSampler(X, world_size, rank)
loader = pl.MpDeviceLoader(DataLoader(X, 2, sampler=sampler), device)
optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
def predict(loader, trains=False):
    return [(trains and optimizer.step(), x.cpu())[1] for x in loader]
"""
IN_ORDER = "DataLoader(X, 2, sampler=DistributedSampler(X, world_size, rank, shuffle=False))"
EPOCHS = "for epoch in range(3):\n    sampler.set_epoch(epoch)\n    own = predict(loader, True)\n"
ROWS = [*range(9)]
# A cell that makes `own`, the arguments that give the right order, and those that are refused.
PASSES = {
    "shuffled": ("own = predict(loader)", ["loader", "sampler", "X", "9"], []),
    "during training": ("own = predict(loader, True)", ["loader", "9, latest=True"], ["9"]),
    "another pass between": (f"own = predict(loader)\npredict({IN_ORDER})", ["loader"], ["X"]),
    "set_epoch since": ("own = predict(loader)\nsampler.set_epoch(5)", ["loader", "sampler"], []),
    "another epoch since": (
        "own = predict(loader)\nsampler.set_epoch(5)\npredict(loader)",
        [],
        ["loader", "9"],
    ),
    "the last of some epochs": (EPOCHS, ["loader, latest=True"], ["loader"]),
    "after some epochs": (EPOCHS + "own = predict(loader)", ["loader"], []),
    "gathered in each epoch": (EPOCHS + "    xla_magics.gather(own, loader)", ["loader"], []),
    "with no loader": ("own = X[list(sampler)]", ["9", "sampler"], []),
    "a batch sampler of the user's": (
        "loader = DataLoader(X, batch_sampler=[[[8, 0], [3]], [[1, 2, 7], [4, 6, 5]]][rank])\n"
        "own = predict(loader)",
        ["loader", "9"],
        [],
    ),
    "a Subset for each core": (
        "loader = DataLoader(Subset(X, np.array_split(range(9), 2)[rank]), 2)\n"
        "own = predict(loader)",
        ["loader", "X", "9"],
        [],
    ),
    "a Subset of a Subset, beside a split for training": (
        "predict(DataLoader(Subset(X, [1, 2, 3])), True)\n"
        "backwards = Subset(torch.arange(12).flip(0), range(11, 2, -1))\n"
        "loader = DataLoader(Subset(backwards, [[8, 0, 1], range(2, 8)][rank]), 2)\n"
        "own = predict(loader)",
        ["loader", "backwards", "9"],
        [],
    ),
    "a slice for each core": ("own = predict(DataLoader(X.chunk(2)[rank], 2))", ["X", "9"], []),
    "a stride for each core": ("own = predict(DataLoader(X.numpy()[rank::2], 2))", ["9"], []),
    "the same shuffled Subset on each core": (
        "data = Subset(X, [4, 2, 0, 8, 6, 7, 5, 3, 1])\n"
        "own = predict(DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank)))",
        ["X"],
        [],
    ),
    "with workers": (
        "loader = DataLoader(X, 1, sampler=sampler, num_workers=1, persistent_workers=True)\n"
        "next(iter(loader))\nsampler.set_epoch(1)\nown = predict(loader)",
        ["loader"],
        [],
    ),
}


@pytest.mark.parametrize("name", PASSES)
def test_gather_orders_by_the_pass_or_refuses(nb, name):
    cell, right, refused = PASSES[name]
    nb.run("X = torch.arange(9)")
    nb.step(LOADER + cell, "--fresh")
    for arguments in refused:
        assert "latest=True" in nb.failing_step(f"xla_magics.gather(own, {arguments})").error
    for arguments in right:
        assert nb.on_cores(f"xla_magics.gather(own, {arguments}).tolist()") == [ROWS] * 2


def test_a_list_that_was_rebuilt_in_the_notebook_and_a_cell_that_was_run_again(nb):
    nb.run("X = torch.arange(9)")
    for change in ("", "sampler.set_epoch(3)\n"):
        nb.step(LOADER + change + "own = predict(loader)", "--out own" + " --fresh" * (not change))
        assert nb.value("xla_magics.gather([torch.cat(p) for p in own], X).tolist()") == ROWS


def test_a_loader_that_gives_each_core_its_own_data_set_is_refused(nb):
    cell = "loader = DataLoader(torch.arange(4) + 4 * rank)\nxla_magics.gather([*loader], loader)"
    assert "which core saw which sample" in nb.failing_step(cell).error


def test_striding_is_not_assumed_against_a_loader_of_unknown_rows(nb):
    cell = "xla_magics.gather([*DataLoader([*range(4 * rank, 4 * rank + 4)], 2)], 8)"
    assert "4 samples of another data set" in nb.failing_step(cell).error


def test_mesh_reduce_takes_numpy_s_values(nb):
    reduced = "xm.mesh_reduce('v', np.mean([rank, 2.0]), np.mean)"
    joined = "xm.mesh_reduce('v', np.array([rank]), np.concatenate).tolist()"
    assert nb.on_cores(f"float({reduced}), {joined}") == [(1.25, [0, 1])] * 2


def test_a_fit_takes_them_too(nb):
    cell = """
        assert xm.mesh_reduce("v", np.float64(1), np.mean) == 1
        model = nn.Linear(2, 2).to(device)
        model(torch.ones(1, 2, device=device)).sum().backward()
        torch_xla.sync()
    """
    assert nb.trace(cell).graphs


def test_accelerate_trims_the_padding_of_the_last_batch(nb):
    nb.step("""
        from accelerate import Accelerator
        accelerator = Accelerator()
        loader = accelerator.prepare(DataLoader(torch.arange(101), 8))
        gather = accelerator.gather_for_metrics
        passes = [torch.cat([gather(x).cpu() for x in loader]) for _ in range(2)]
        passes.append(xla_magics.gather([x.cpu() for x in loader], loader))
    """)
    assert nb.on_cores("[each.tolist() for each in passes]") == [[[*range(101)]] * 3] * 2


def test_the_trainer_predicts_each_row_once(nb):
    nb.step("""
        from transformers import Trainer, TrainingArguments
        class Echo(nn.Linear):
            def forward(self, x, labels):
                return {"loss": self.weight.sum(), "logits": x}
        rows = [{"x": torch.tensor([float(i)]), "labels": i} for i in range(301)]
        arguments = TrainingArguments("out", report_to=[], per_device_eval_batch_size=8)
        trainer = Trainer(Echo(1, 1), arguments, compute_metrics=lambda p: {"n": len(p.label_ids)})
        result = trainer.predict(rows)
    """)
    seen = nb.on_cores("result.predictions[:, 0].tolist(), result.metrics['test_n']")
    assert seen == [([*range(301)], 301)] * 2


def test_the_trainer_does_not_compile_for_each_batch_that_it_predicts(nb):
    output = nb.step("""
        from transformers import Trainer, TrainingArguments
        class Net(nn.Linear):
            def forward(self, x):
                return {"logits": super().forward(x)}
        arguments = TrainingArguments("out", report_to=[], per_device_eval_batch_size=2)
        Trainer(Net(3, 3), arguments).predict([{"x": torch.ones(3)}] * 120)
    """)
    assert "recompiling" not in output.text
    assert nb.value("xla_magics.last_run().compilations") < 10


NORMED = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = DataLoader(torch.randn(12, 3) + 3 * rank, 4)
for step, x in enumerate({loader}):
    optimizer.zero_grad()
    model(x.to(device)).square().mean().backward()
    {update}
    {then}
{line}
with torch.no_grad():
    seen = model.eval()(torch.ones(1, 3, device=device)).item()
"""
STATISTICS = "model[1].running_mean.tolist()"


def normed(loader="batches", update="xm.optimizer_step(optimizer, True)", then="", line=""):
    return NORMED.format(loader=loader, update=update, then=then, line=line)


@pytest.mark.parametrize("loader", ["batches", "pl.MpDeviceLoader(batches, device)"])
def test_a_training_pass_ends_with_rank_0_s_statistics(nb, loader):
    assert nb.step(normed(loader), "--out seen").stderr == ""
    assert nb.value("seen[0] == seen[1]")


@pytest.mark.parametrize(
    "cell",
    [
        normed("[*batches]"),
        normed(then="if step == 2 and rank == 0: break"),
        normed(then="if step == 2 and rank == 1: break"),
    ],
)
def test_an_evaluation_with_unequal_statistics_is_told_and_the_cell_s_end_levels_them(nb, cell):
    assert "own batch norm statistics" in nb.step(cell, "--out seen").stderr
    first, second = nb.on_cores(STATISTICS)
    assert first == second and nb.value("seen[0] != seen[1]")


TWO_MODELS = """
import copy
torch.manual_seed(0)
make = lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device)
model, backbone = make(), make().requires_grad_(False)
if rank == 0:
    best = copy.deepcopy(model)
ema, swa = copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = pl.MpDeviceLoader(DataLoader(torch.randn(12, 3) + 3 * rank, 4), device)
for x in {batches}:
    optimizer.zero_grad()
    model(backbone(x)).square().mean().backward()
    xm.optimizer_step(optimizer)
    for average, now in zip(ema.state_dict().values(), model.state_dict().values()):
        average.copy_((average + now) / 2)
{then}
with torch.no_grad():
    seen = {other}.eval()(torch.ones(1, 3, device=device)).tolist()
"""
UPDATE_SWA = "swa.update_parameters(model); torch.optim.swa_utils.update_bn(loader, swa)"


@pytest.mark.parametrize(("other", "then"), [("ema", ""), ("backbone", ""), ("swa", UPDATE_SWA)])
def test_every_model_with_equal_weights_predicts_alike_on_all_cores(nb, other, then):
    output = nb.step(TWO_MODELS.format(batches="loader", then=then, other=other), "--out seen")
    assert output.stderr == "" and nb.value("seen[0] == seen[1]")


def test_an_ema_that_is_evaluated_before_it_is_levelled_is_told(nb):
    output = nb.step(TWO_MODELS.format(batches="[*loader]", then="", other="ema"))
    first, second = nb.on_cores("ema[1].running_mean.tolist()")
    assert "own batch norm statistics" in output.stderr and first == second


@pytest.mark.parametrize(
    "layer",
    [
        "nn.BatchNorm1d(3)",
        "nn.BatchNorm1d(3, momentum=None)",
        "nn.InstanceNorm1d(3, affine=True, track_running_stats=True)",
    ],
)
def test_the_running_variance_is_torch_s(nb, layer):
    nb.run(f"""
        norm, plain, batches = {layer}, {layer}, torch.randn(3, 2, 3, 2)
        def train(layer, device):
            sum(layer.to(device)(x.to(device)).sin().sum() for x in batches).backward()
        train(plain, "cpu")
    """)
    nb.step("train(norm, device)")
    nb.run("torch.testing.assert_close(norm.state_dict(), plain.state_dict())")


def test_taking_the_statistics_compiles_nothing_and_the_notebook_gets_them(nb):
    nb.run("model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))")
    cell = """
        import torch_xla.debug.metrics as metrics
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9)
        for epoch in range(4):
            for x in pl.MpDeviceLoader(DataLoader(torch.randn(12, 3) + rank, 4), device):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                xm.optimizer_step(optimizer)
        compiles = metrics.counter_value("UncachedCompile")
    """
    nb.step(cell, "--fresh")
    first, second = nb.on_cores(f"compiles, {STATISTICS}")
    assert first == second and first[1] == nb.value(STATISTICS)


def test_the_line_to_add_works(nb):
    line = nb.step(normed("[*batches]")).stderr.partition("every core: ")[2].splitlines()[0]
    assert nb.step(normed("[*batches]", line=line), "--out seen").stderr == ""
    assert nb.value("seen[0] == seen[1]")


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        (normed(), "--independent"),
        (normed(update="optimizer.step(); xm.all_reduce('sum', model[0].bias).cpu()"), ""),
    ],
)
def test_models_that_were_not_trained_together_keep_their_own(nb, cell, flags):
    assert "batch norm" not in nb.step(cell, flags).stderr
    first, second = nb.on_cores(STATISTICS, flags)
    assert first != second


def test_a_hang_is_proven_while_a_core_waits_for_rank_0_s_statistics(nb):
    error = nb.failing_step(normed() + "if rank == 0: xm.rendezvous('alone')").error
    assert "Rank 1 finished the cell" in error and "restarted" not in error
