"""Loops as people write them are captured. These only trace: the verdict tests compile."""

import os

import pytest
from IPython.core.interactiveshell import InteractiveShell
from kernel import IMPORTS

from xla_magics.base.targets import TARGETS
from xla_magics.fit.budget import Budget
from xla_magics.fit.request import Request
from xla_magics.fit.run import open_judge
from xla_magics.protocol.graphs import AUTOCAST
from xla_magics.protocol.variables import Variable

LOOP = """
import timm, transformers
from torch_xla.utils.checkpoint import checkpoint
model = {model}.to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
for epoch in range(10**6):
    for step, x in enumerate(pl.MpDeviceLoader(DataLoader([{sample}] * 999, 4), device)):
        loss = {loss}
        loss.backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        print(loss, loss.item())
"""
IMAGE, TOKENS = "torch.zeros(3, 32, 32)", "torch.ones(16, dtype=torch.long)"
BERT = "transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=32)"
MODELS = {
    "timm": ("timm.create_model('test_resnet')", IMAGE, "model(x).mean()"),
    "transformers": (f"transformers.BertForMaskedLM({BERT})", TOKENS, "model(x, labels=x).loss"),
    "checkpointing": (
        "nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1))",
        IMAGE,
        "checkpoint(model[1], model[0](x), use_reentrant=True).mean()",
    ),
}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell()
    shell.run_cell(IMPORTS).raise_error()
    return shell


def trace(shell, cell):
    with open_judge(shell, Request(cell, TARGETS["v5e-8"]), {}, Budget()) as judge:
        judge.start()
        return judge.written


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_with_clipping_accumulation_a_scheduler_and_prints(shell, name):
    model, sample, loss = MODELS[name]
    capture = trace(shell, LOOP.format(model=model, sample=sample, loss=loss))
    assert (capture.accumulation, capture.optimizer_name) == (2, "AdamW")
    assert any(b"all-reduce" in graph.hlo for graph in capture.graphs)
    assert max(graph.holdings.optimizer for graph in capture.graphs) > 0
    assert capture.graphs[0].holdings.prefetched_batches == 16
    assert not [caveat for caveat in capture.caveats if "stand-in" in caveat]


def test_upsampling_compiles_as_on_a_tpu(shell):
    model = (
        "nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(None, 2), nn.Upsample(None, 2, 'bilinear'))"
    )
    cell = LOOP.format(model=model, sample=IMAGE, loss="model(x).square().mean()")
    with open_judge(shell, Request(cell, TARGETS["v3-8"]), {}, Budget()) as judge:
        judge.start()
        assert judge.judge(None, {}).fits and judge.caveats == ()
        assert b"ResizeBilinearGrad" in judge.written.graphs[0].hlo


def test_a_branch_on_a_value_is_noted_and_no_checkpoint_is_overwritten(shell, tmp_path):
    (tmp_path / "best.pt").write_text("trained")
    capture = trace(
        shell,
        """\
model = nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters())
for step in range(99):
    with torch.autocast("xla", dtype=torch.bfloat16):
        loss = model(torch.ones(2, 2).to(device)).sum()
    loss.backward()
    xm.optimizer_step(optimizer)
    if loss.item() < 9:
        torch.save(model.state_dict(), "best.pt")
        os.remove("best.pt")
        np.save("predictions.npy", loss.detach().float().cpu().numpy())
        xm.save(model.state_dict(), "best.pt")
    torch_xla.sync()
""",
    )
    assert capture.precision == AUTOCAST
    assert any("decides what runs at cell line 9" in caveat for caveat in capture.caveats)
    assert os.listdir(tmp_path) == ["best.pt"] and (tmp_path / "best.pt").read_text() == "trained"


def test_a_loader_built_in_the_notebook_follows_the_batch(shell):
    shell.run_cell("BATCH = 4\nloader = DataLoader(torch.ones(999, 128), BATCH)")
    cell = "model = nn.Linear(128, 1).to(device)\n"
    cell += "for x in pl.MpDeviceLoader(loader, device):\n    model(x).sum().backward()"
    request = Request(cell, TARGETS["v5e-1"], Variable.parse("BATCH"))
    with open_judge(shell, request, {}, Budget()) as judge:
        judge.start()
        judge.check_variables_matter()
        assert judge.written.resized_loader
    assert shell.user_ns["loader"].batch_size == 4
