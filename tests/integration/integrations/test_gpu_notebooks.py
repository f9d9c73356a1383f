"""A notebook that was written for a GPU is told what to change, before its hour is gone."""

import pytest

LOOP = """
model = nn.Linear(8, 1).to({place})
optimizer = torch.optim.SGD(model.parameters(), {settings})
{before}
for start in range(0, 48, 4):
    x = {data}[start : start + 4].to({place})
    optimizer.zero_grad()
    {step}
    torch_xla.sync()
{after}
"""
PARTS = {
    "place": "device",
    "settings": "lr=0.01",
    "before": "",
    "data": "X[rank::2]",
    "step": "model(x).mean().backward(); xm.optimizer_step(optimizer)",
    "after": "",
}
SCALED = (
    "scaler.scale(model(x).mean()).backward(); xm.reduce_gradients(optimizer); "
    "scaler.step(optimizer); scaler.update()"
)
CASES = {
    "healthy": (
        {"after": "xm.save(model.state_dict(), 'm.pt'); np.save(f'{rank}.npy', X)"},
        None,
        "",
    ),
    "autocast": ({"before": "with torch.autocast('cuda'): pass"}, "gpu_code", "--bf16"),
    "old autocast": ({"before": "with torch.cuda.amp.autocast(): pass"}, "gpu_code", "line 4"),
    "the fallback's autocast": (
        {"step": f"with torch.autocast('cpu'): {PARTS['step']}"},
        "gpu_code",
        "stays in float32",
    ),
    "autocast off": ({"before": "with torch.autocast('cuda', enabled=False): pass"}, None, ""),
    "scaler": (
        {"before": "scaler = torch.cuda.amp.GradScaler()", "step": SCALED},
        "gpu_code",
        "reads a value",
    ),
    "idle scaler": (
        {"before": "scaler = torch.amp.GradScaler(enabled=False)", "step": SCALED},
        "gpu_code",
        "is off",
    ),
    "data parallel": ({"before": "model = nn.DataParallel(model)"}, "gpu_code", "Remove it"),
    "a text file": ({"after": "open('out.csv', 'w').close()"}, "same_file", "out.csv"),
    "a checkpoint": ({"after": "torch.save(X, 'x.pt')"}, "same_file", "cell line 10"),
    "slices": ({"data": "X"}, "same_data", "rank::world_size"),
    "a setting from the shared stream": ({"settings": "random.random() / 10"}, None, ""),
    "a drawn setting": (
        {"settings": "0.1, weight_decay=np.random.default_rng().random()"},
        "cores_diverged",
        "`weight_decay`",
    ),
}


def run(nb, flags="", **parts):
    nb.run("X = torch.randn(96, 8)")
    output = nb.step(LOOP.format(**PARTS | parts), flags)
    return output, nb.value("[finding.kind for finding in xla_magics.last_run().findings]")


def test_each_habit_is_named_with_its_replacement(nb):
    for name, (parts, kind, phrase) in CASES.items():
        output, kinds = run(nb, **parts)
        assert kinds == ([kind] if kind else []) and phrase in output.text, (name, output.text)


@pytest.mark.parametrize(("part", "kinds"), [(":", ["same_data"]), ("rank::2", [])])
def test_slices_on_the_device_are_compared_without_changing_the_step(nb, part, kinds):
    cell = f"""
        model = nn.Linear(8, 1).to(device)
        optimizer, rows = torch.optim.SGD(model.parameters(), 0.01), X[{part}].to(device)
        for chosen in order.split(4):
            optimizer.zero_grad()
            model(rows[chosen]).mean().backward()
            xm.optimizer_step(optimizer, barrier=True)
    """
    nb.run("X, order = torch.randn(96, 8), torch.randperm(48)")
    nb.step(cell)
    assert nb.value("[finding.kind for finding in xla_magics.last_run().findings]") == kinds
    assert nb.value("xla_magics.last_run().compilations") == 3  # the step's two, and the slice's


def test_the_advised_flag_ends_the_finding_about_autocast(nb):
    assert run(nb, "--bf16", before="with torch.autocast('cuda'): pass")[1] == []


def test_options_for_a_gpu_and_a_model_left_on_the_host_are_explained(nb):
    nb.run("""
        import transformers
        model = nn.Linear(2, 2)
        sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        transformers.LlamaModel(transformers.LlamaConfig(**sizes)).save_pretrained("small")
    """)
    output = nb.failing_step("model(torch.ones(2).to(device))")
    assert "`model.to(device)`" in output.text and "weights in torch.float32 cpu" in output.text
    load = "transformers.AutoModel.from_pretrained('small', {})".format
    for code in (
        load("quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True)"),
        load("attn_implementation='flash_attention_2'"),
        "transformers.TrainingArguments('out', tf32=True)",
        "model.to(device)(torch.ones(2).to(device)).sum().backward()\n"
        "torch.optim.AdamW(model.parameters(), fused=True).step()",
    ):
        nb.failing_step(code)
        assert nb.value("xla_magics.last_run().diagnosis.cause_name") == "gpu_only", code


def test_a_compiled_model_is_told_its_backend_and_then_takes_bf16_and_inference_mode(nb):
    nb.run(
        "model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)\nwanted = model(x).detach()"
    )
    failed = nb.failing_step("torch.compile(model.to(device))(x.to(device))", cores=1)
    assert '`backend="openxla"`' in failed.text
    cell = """
        with torch.inference_mode():
            y = torch.compile(model, backend="openxla")(x.to(device))
        gap = (y.cpu() - wanted).abs().max().item()
    """
    nb.step(cell, "--bf16 --out gap", cores=1)
    assert 1e-5 < nb.value("gap[0]") < 0.05


def test_training_on_the_host_is_reported_at_its_first_step(nb):
    choice = 'DEVICE = "cuda" if torch.cuda.is_available() else "cpu"'
    nb.run(f"device = 'cpu'\n{choice}")
    step = "model(x).mean().backward(); optimizer.step(); time.sleep(0.2)"
    output, kinds = run(nb, place="DEVICE", step=step, after="print('trained')")
    assert "off_device" in kinds and "growing_graph" not in kinds and choice in output.text
    streamed = "".join(each["content"].get("text", "") for each in output.messages)
    assert 0 <= streamed.index("trains on the host's CPU") < streamed.index("trained")


@pytest.mark.parametrize("code", ["nn.Linear(2, 2).cuda()", "torch.ones(1).to('cuda')"])
def test_cuda_is_told_about_the_device(nb, code):
    error = nb.failing_step(code).error
    assert "Write `.to(device)`" in error and "spawn" not in error


def test_a_second_cell_magic_is_sent_to_the_first_line(nb):
    assert "put `%%time` on the first line" in nb.failing_step("%%time\nx = 1").error


def test_the_failing_frame_s_variables_are_under_the_traceback(nb):
    nb.run("def score(model, batch, note='<b>'):\n    return model(batch['x'])")
    output = nb.failing_step("score(nn.Linear(4, 1).to(device), {'x': torch.ones(2, 3)})")
    kinds = [each["msg_type"] for each in output.messages]
    [shown] = (n for n, each in enumerate(output.messages) if "Variables where" in str(each))
    assert kinds.index("error") < shown and kinds[shown] == "display_data"
    assert "batch: dict {'x': Tensor [2, 3] torch.float32 cpu}" in output.text
    assert "model: Linear, with weights in torch.float32 xla:0" in output.text
    assert "<details" in output.html and "&lt;b&gt;" in output.html


@pytest.mark.parametrize(
    ("layer", "shape"), [("BatchNorm2d(3)", (2, 3, 2, 2)), ("BatchNorm1d(3, affine=False)", (4, 3))]
)
def test_a_frozen_batch_norm_gives_the_gradients_that_torch_does(nb, layer, shape):
    nb.run(f"""
        norm, x = nn.{layer}, torch.randn({shape})
        for part in norm.state_dict().values():
            part.copy_(torch.rand(part.shape) + 0.5)
        def results(device):
            given = x.detach().to(device).requires_grad_()
            out = norm.to(device).eval()(given)
            gradients = torch.autograd.grad(out.square().sum(), [given, *norm.parameters()])
            return torch.cat([each.flatten().cpu() for each in (out, *gradients)]).tolist()
    """)
    expected = nb.value("results('cpu')")
    assert nb.on_cores("results(device)") == [pytest.approx(expected, rel=1e-4, abs=1e-5)] * 2
