"""`--accumulate` gives the large batch's update or refuses; `--bf16` changes only the model."""

import textwrap

import pytest

SETUP = """
torch.manual_seed(0)
data = TensorDataset(torch.randn(88, 8), torch.randn(88, 1))  # the last batches are short
def make():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
def batches(size, rank=0, cores=1):
    return DataLoader(data, size, sampler=DistributedSampler(data, cores, rank, shuffle=False))
def flat(model):
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])
from torch.nn.utils import clip_grad_norm_
"""
LOOP = """
model = make().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
for epoch in range(2):
    for x, y in {loader}:
        x, y = x.to(device), y.to(device)
{body}
weights = flat(model).tolist()
"""
ON_DEVICE = "pl.MpDeviceLoader(batches({size}, rank, world_size), device)"
BACKWARD = "F.mse_loss(model(x), y).backward()"
BODIES = {
    "cleared first": f"optimizer.zero_grad(); {BACKWARD}; xm.optimizer_step(optimizer)",
    "cleared last, in place": f"{BACKWARD}; xm.optimizer_step(optimizer); model.zero_grad(False)",
    "cleared by hand": f"{BACKWARD}; xm.optimizer_step(optimizer)\n"
    "for p in model.parameters(): p.grad = None",
    "a mean, spelled out": "optimizer.zero_grad(); loss = (model(x) - y).square().sum() / len(x)\n"
    "(loss + model[0].weight.square().sum()).backward(); xm.optimizer_step(optimizer)",
    "a mean by a factor, with a penalty": "optimizer.zero_grad()\n"
    "loss = (model(x) - y).square().sum() * (0.5 / len(x))\n"
    "(loss + 0.01 * model[0].weight.abs().sum()).backward(); xm.optimizer_step(optimizer)",
    "clipped on each core": f"optimizer.zero_grad(); {BACKWARD}\n"
    "nn.utils.clip_grad_norm_(model.parameters(), 0.1); xm.optimizer_step(optimizer)",
    "reduced, then clipped": f"optimizer.zero_grad(); {BACKWARD}; xm.reduce_gradients(optimizer)\n"
    "norm = clip_grad_norm_(model.parameters(), max_norm=0.1); optimizer.step()",
    "validated within a group": f"optimizer.zero_grad(); {BACKWARD}; xm.optimizer_step(optimizer)\n"
    "with torch.no_grad():\n"
    "    for v, _ in batches(44): model(v.to(device))",
}


def loop(body, size, loader=ON_DEVICE):
    return LOOP.format(loader=loader.format(size=size), body=textwrap.indent(body, " " * 8))


def train(nb, cell, flags="", cores=2):
    output = nb.step(cell, f"--out weights {flags}", cores)
    return nb.value("weights"), output


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


def test_each_common_loop_gets_the_large_batch_s_update(nb):
    for name, body in BODIES.items():
        large, _ = train(nb, loop(body, 24))
        steps = nb.value("xla_magics.last_run().steps")
        small, output = train(nb, loop(body, 8), "--accumulate 3")
        assert small[0] == small[1] == pytest.approx(large[0], abs=1e-6), name
        assert nb.value("xla_magics.last_run().steps, xla_magics.last_run().findings") == (
            steps,
            (),
        )
        assert "not applied" not in output.text


def test_a_short_group_is_applied_when_a_plain_loader_ends(nb):
    body = f"optimizer.zero_grad(); {BACKWARD}; xm.optimizer_step(optimizer, barrier=True)"
    loader = "batches({size}, rank, world_size)"
    large, _ = train(nb, loop(body, 32, loader))
    small, _ = train(nb, loop(body, 8, loader), "--accumulate 4")
    assert small[1] == pytest.approx(large[0], abs=1e-6)


def test_replicas_reduce_once_an_update(nb):
    core = "sys.modules['xla_magics.cluster.worker.current'].current_core()"
    count = f"\nreduced = {core}.progress.collectives"
    nb.step(loop(BODIES["cleared first"], 8) + count, "--accumulate 4 --out reduced")
    assert nb.value("reduced") == [4, 4]  # 6 batches an epoch


def test_a_break_applies_nothing_and_says_so(nb):
    cell = loop(BODIES["cleared first"] + "\nbreak", 8)
    weights, output = train(nb, cell, "--accumulate 3")
    assert weights[0] == nb.value("flat(make()).tolist()")
    assert "gradients of 2 steps were not applied" in output.text


def test_a_batch_that_the_loop_throws_away_is_left_out(nb):
    body = (
        f"optimizer.zero_grad(); {BACKWARD}\nif len(x) < 8: continue\nxm.optimizer_step(optimizer)"
    )
    train(nb, loop(body, 8), "--accumulate 5")
    assert nb.value("xla_magics.last_run().steps") == 2


def test_folds_follow_each_other_and_the_notebook_s_own_optimizer_class_works(nb):
    nb.run("""
        class Sign(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights, {"count": 0})
            @torch.no_grad()
            def step(self):
                for group in self.param_groups:
                    group["count"] += 1
                    for p in group["params"]:
                        p.sub_(0.01 * p.grad.sign())
        models = [make(), make()]
        optimizers = [Sign(model.parameters()) for model in models]
    """)
    cell = f"""
        for net, optimizer in zip(models, optimizers):
            model = net.to(device)
            for x, y in {ON_DEVICE.format(size=8)}:
                {BODIES["cleared first"]}
    """
    nb.step(cell, "--accumulate 2")
    assert nb.value("[each.param_groups[0]['count'] for each in optimizers]") == [3, 3]
    assert nb.value("xla_magics.last_run().steps") == 6


def test_what_would_differ_is_refused_before_any_update(nb):
    step = "xm.optimizer_step(optimizer); optimizer.zero_grad()"
    refused = {
        f"{BACKWARD}; {BACKWARD}; {step}": "several backward passes",
        f"{BACKWARD}; model[0].bias.grad.data.mul_(2); {step}": "changes the gradients",
        f"{BACKWARD}; xm.optimizer_step(optimizer)": "does not call `zero_grad()`",
        f"{BACKWARD}; other.step(); {step}": "several optimizers",
        f"{BACKWARD}; {step}; {BACKWARD}; other.step(); other.zero_grad()": "several optimizers",
        f"{BACKWARD}; clip_grad_norm_(model.parameters(), 1); "
        "torch.optim.SGD(model[0].parameters()).step()": "that the optimizer does not hold",
        f"model[0].bias.register_hook(torch.sign); {BACKWARD}; {step}": "a hook on a weight",
        f"(1 + F.mse_loss(model(x), y, reduction='sum')).backward(); {step}": "2 times too small",
        f"(model(x) - y).abs().sum().backward(); {step}": "2 times too small",
        f"(0.5 * (model(x) - y).square().sum()).backward(); {step}": "2 times too small",
        f"F.mse_loss(model(x), y).sqrt().backward(); {step}": "not shown to be a mean",
        f"optimizer.step(lambda: {BACKWARD})": "a closure",
        f"{BACKWARD}; Lookahead(optimizer).step()": "`Lookahead` wraps the optimizer",
        "Accelerator().backward(model(x).sum())": "pass `gradient_accumulation_steps=2` to",
    }
    nb.run("from accelerate import Accelerator\nfrom timm.optim import Lookahead")
    for body, reason in refused.items():
        cell = loop(body, 8).replace(
            "for epoch", "other = torch.optim.SGD(model.parameters())\nfor epoch"
        )
        output = nb.failing_step(cell, "--accumulate 2")
        assert reason in output.text, output.text
        assert nb.on_cores("torch.equal(flat(model), flat(make()))") == [True, True], body


LOSS_PARTS = """
from xla_magics.training.accumulation.mean_loss import terms_of
model = make().to(device)
x, y = (tensor[:16].to(device) for tensor in data.tensors)
w, hidden, errors = model[0].weight, model[0](x), (model(x) - y).square()
mask, labels = (y > 0).float(), torch.zeros(16, dtype=torch.long, device=device)
"""
SUMS = [
    "errors.sum()",
    "errors.sum() * 1e-3",
    "errors.sum() / 2000",
    "torch.tensor(0.1) * errors.sum().float()",
    "errors.mean() + 0 * errors.sum()",
    "errors.mean() - 0.5 * torch.sum(1 + hidden - hidden.exp())",
    "1 - hidden.flatten().sum()",
    "hidden.sum(1).sum()",
    "torch.stack([errors.mean(), errors.sum()]).sum()",
    "torch.stack([hidden] * 5).mean(0).sum()",
    "0.3 * F.cross_entropy(hidden, labels, reduction='sum')",
    "F.kl_div(hidden, hidden.detach().exp(), reduction='sum')",
]
MEANS = [
    "errors.mean()",
    "errors.sum() / len(x)",
    "0.5 * errors.sum() / len(x)",
    "errors.sum() / (2 * len(x))",
    "errors.sum() / (8 * len(x))",
    "hidden.sum() * (1 / hidden.numel())",
    "hidden.flatten().sum() / len(x)",
    "F.l1_loss(hidden, hidden.detach() + 1) + F.huber_loss(model(x), y).view(1)",
    "F.binary_cross_entropy_with_logits(model(x), mask)",
    "F.cross_entropy(hidden, labels, w[:, 0].detach().abs(), label_smoothing=0.1)",
    "F.cross_entropy(hidden.view(4, 16, 4), labels.view(4, 4), label_smoothing=0.1)",
    "errors.flatten().mean(-1)",
    "hidden.mean(0).mean()",
    "hidden.T[:3].mean()",
    "(1 - (hidden * 2).sum(1) / hidden.exp().sum(1)).mean()",
    "errors.mean() * w[0, 0].exp() + w.norm() ** 2 + (w @ w.T).square().sum().sqrt()",
    "hidden.sum(1).mean()",
    "0.1 * (hidden.mean(0) * 2).sum()",
    "torch.stack([errors.mean()] * 16).sum()",
    "F.cross_entropy(hidden, labels, reduction='sum') / 16",
    "F.cross_entropy(hidden, labels, label_smoothing=0.1)",
    "F.cross_entropy(hidden, hidden.detach().softmax(1))",
    "F.cross_entropy(hidden, hidden.detach().softmax(1), label_smoothing=0.1)",
    "F.kl_div(hidden, hidden.detach().exp(), reduction='batchmean')",
    "1e-4 * sum((p * p).sum() for p in model.parameters())",
    "1e-4 * torch.cat([w.flatten(), model[0].bias]).abs().sum()",
    "0.1 * w.norm(dim=1).sum()",
    "0.1 * F.mse_loss(w, w.detach() + 1, reduction='sum')",
]
NEITHER = [
    "(errors * mask).sum() / mask.sum()",
    "errors.sum() / hidden.exp().sum()",
    "errors.sum() * mask.mean()",
    "errors.mean().sqrt()",
    "errors.mean() + hidden.std()",
    "errors.max()",
    "errors.mean() * hidden.mean()",
    "(x @ w.T).norm()",
    "F.embedding(labels[:5], w).norm()",
    "(1 - (hidden * 2).sum(0) / hidden.exp().sum(0)).mean()",
    "torch.stack([errors.mean(), errors.mean().log()]).mean()",
    "((hidden - hidden.mean()) * y).mean()",
]


def test_only_what_is_shown_to_be_a_mean_or_a_penalty_passes(nb):
    nb.step(LOSS_PARTS)
    losses = SUMS + MEANS + NEITHER
    found = ", ".join(f"{{t.kind for t in terms_of(({loss}).grad_fn, {{16}})}}" for loss in losses)
    kinds = dict(zip(losses, nb.on_cores(f"[*map(sorted, [{found}])]")[0], strict=True))
    assert [loss for loss in losses if "sum" in kinds[loss]] == SUMS
    assert [loss for loss in losses if "unknown" in kinds[loss]] == NEITHER


@pytest.mark.parametrize("options", ["", "weight=torch.arange(1.0, 17).to(device)"])
def test_a_cross_entropy_counts_by_the_targets_that_it_does_not_ignore(nb, options):
    nb.run("""
        labels = torch.randint(16, (88,)).masked_fill(torch.rand(88) < 0.4, -100)
        labels[16:32] = -100
        data = TensorDataset(data.tensors[0], labels)
    """)
    body = (
        f"optimizer.zero_grad(); F.cross_entropy(model[0](x), y, label_smoothing=0.1, {options})"
        ".backward(); xm.optimizer_step(optimizer)"
    )
    large, _ = train(nb, loop(body, 24))
    small, _ = train(nb, loop(body, 8), "--accumulate 3")
    assert small[0] == pytest.approx(large[0], abs=1e-6)


def test_a_sum_is_refused_in_a_loop_with_no_loader(nb):
    slices = "zip(*(tensor.split(8) for tensor in data.tensors))"
    body = "optimizer.zero_grad(); (model(x) - y).abs().sum().backward(); optimizer.step()"
    assert "2 times too small" in nb.failing_step(loop(body, 8, slices), "--accumulate 2").text


def test_under_spmd_the_inputs_and_weights_stay_sharded(nb):
    body = (
        "for t in (x, y): xs.mark_sharding(t, mesh, ('data', None))\n"
        f"optimizer.zero_grad(); {BACKWARD}; optimizer.step(); torch_xla.sync()"
    )
    shard = "xs.mark_sharding(model[0].weight, mesh, ('data', None))\noptimizer ="
    nb.run("import torch_xla.distributed.spmd as xs")
    cells = [loop(body, size, "batches({size})").replace("optimizer =", shard) for size in (48, 16)]
    large, _ = train(nb, cells[0], "--spmd", 8)
    small, _ = train(nb, cells[1], "--spmd --accumulate 3", 8)
    assert small[0] == pytest.approx(large[0], abs=1e-6)
    spec = "torch_xla._XLAC._get_xla_sharding_spec(model[0].weight)"
    assert "devices=[8,1]" in nb.on_cores(spec, "--spmd", 8)[0]


def test_the_remark_on_schedulers_comes_once(new_kernel):
    first, second = (new_kernel.step("pass", "--accumulate 2", 1).text for _ in range(2))
    assert "scheduler" in first and "scheduler" not in second and "did nothing" in second


def test_bf16_covers_the_model_and_gives_float32_back(nb):
    cell = """
        model, seen = make().to(device), []
        hook = model[0].register_forward_hook(lambda m, i, out: seen.append(str(out.dtype)))
        out = model(torch.ones(2, 8).to(device))
        F.mse_loss(out, torch.ones(2, 1).to(device)).backward()
        seen += [str(each.dtype) for each in (out, out.T @ out, model[0].weight.grad)]
    """
    nb.step(cell, "--bf16 --out seen")
    assert nb.value("seen[1]") == ["torch.bfloat16", *["torch.float32"] * 3]
    nb.failing_step("model(torch.ones(2, 3).to(device))", "--bf16")
    nb.step(cell, "--out seen")
    assert nb.value("seen[1]") == ["torch.float32"] * 4


def test_bf16_trains_a_layer_that_was_first_called_without_gradients(nb):
    cell = """
        class Twice(nn.Linear):
            def forward(self, x):
                with torch.no_grad():
                    target = super().forward(x + 1)
                return super().forward(x) - target + x
        model = Twice(2, 2).to(device)
        model(torch.ones(3, 2, requires_grad=True).to(device)).sum().backward()
        seen = model.bias.grad.tolist()
    """
    nb.step(cell, "--bf16 --out seen")
    assert nb.value("seen") == [[3, 3]] * 2


def test_bf16_trains_nearly_as_float32_does(nb):
    plain, _ = train(nb, loop(BODIES["cleared first"], 24))
    halved, _ = train(nb, loop(BODIES["cleared first"], 8), "--bf16 --accumulate 3")
    assert halved[0] == halved[1] == pytest.approx(plain[0], abs=0.01) and halved != plain
