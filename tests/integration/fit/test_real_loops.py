"""Loops as people write them are captured."""

import os

import pytest

from xla_magics.base.flags import RunFlags
from xla_magics.fit.hlo import estimate
from xla_magics.fit.trace_jobs import TraceSetting
from xla_magics.fit.trace_records import AUTOCAST, INFERENCE
from xla_magics.source.named_variable import Variable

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
        with torch.no_grad():
            print((loss > 1).float().item())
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


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_with_clipping_accumulation_a_scheduler_and_prints(ask, name):
    model, sample, loss = MODELS[name]
    capture = ask.trace(LOOP.format(model=model, sample=sample, loss=loss))
    assert (capture.accumulation, capture.optimizer_name) == (2, "AdamW")
    assert any(b"all-reduce" in graph.hlo for graph in capture.graphs)
    assert max(graph.holdings.optimizer for graph in capture.graphs) > 0
    assert capture.graphs[0].holdings.prefetched_batches == 16
    assert not [graph.phase for graph in capture.graphs if graph.phase.startswith(INFERENCE)]
    assert not [caveat for caveat in capture.caveats if "stand-in" in caveat]


UPSAMPLING = LOOP.format(
    model="nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(None, 2), "
    "nn.Upsample(None, 2, 'bilinear'))",
    sample=IMAGE,
    loss="model(x).square().mean()",
)


def test_upsampling_is_traced_as_on_a_tpu(ask):
    capture = ask.trace(UPSAMPLING, target="v3-8")
    assert capture.caveats == () and b"ResizeBilinearGrad" in capture.graphs[0].hlo
    assert estimate.estimate(capture.graphs[0].hlo).unknown == ()


def test_a_branch_on_a_value_is_noted_and_no_checkpoint_is_overwritten(ask, tmp_path):
    (tmp_path / "best.pt").write_text("trained")
    capture = ask.trace(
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


def test_a_loader_built_in_the_notebook_follows_the_batch(ask):
    ask.run("BATCH = 4\nloader = DataLoader(torch.ones(999, 128), BATCH)")
    cell = "model = nn.Linear(128, 1).to(device)\n"
    cell += "for x in pl.MpDeviceLoader(loader, device):\n    model(x).sum().backward()"
    with ask.tracing(cell, target="v5e-1", batch=Variable.parse("BATCH")) as judge:
        judge.check_variables_matter()
        assert judge.written.resized_loader
    assert ask.shell.user_ns["loader"].batch_size == 4


@pytest.mark.parametrize("batches", [2, 500])
def test_the_flags_are_traced_as_they_run(ask, batches):
    cell = """\
model = nn.Linear(256, 256).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for x in pl.MpDeviceLoader(DataLoader(torch.ones(9999, 256), 4, drop_last=True), device):
    optimizer.zero_grad()
    model(x).mean().backward()
    xm.optimizer_step(optimizer)
"""
    capture = ask.trace(cell, flags=RunFlags(accumulate=batches, bf16=True))
    assert (capture.accumulation, capture.precision, capture.caveats) == (batches, AUTOCAST, ())
    updates = [graph for graph in capture.graphs if b"all-reduce" in graph.hlo]
    assert 0 < len(updates) < len(capture.graphs)
    assert all(graph.holdings.optimizer for graph in updates)


def test_a_search_in_bfloat16_judges_what_the_flag_would_run(ask):
    cell = """\
model = nn.Linear(256, 256).to(device)
nn.functional.mse_loss(model(x := torch.ones(4, 256).to(device)), x).backward()
"""
    with ask.tracing(cell) as judge:
        searched = judge._trace(TraceSetting(autocast=True))
    flagged = ask.trace(cell, flags=RunFlags(bf16=True))
    assert searched.precision == AUTOCAST
    assert [each.hlo for each in searched.graphs] == [each.hlo for each in flagged.graphs]
