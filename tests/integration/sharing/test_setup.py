"""Libraries: `%%tpu_setup` runs on every side, a few switches follow, and the rest is named."""

import textwrap

import pytest
from kernel import IMPORTS, Kernel, most_held

CRASH = "os.kill(os.getpid(), 9)"
PATCH = """
old = nn.Tanh.forward
def mine(self, x):
    calls.append(SCALE)
    return old(self, x) + SCALE
nn.Tanh.forward = mine
"""
PATCHED = "nn.Tanh()(torch.zeros(1, device=device)).item()"


def set_up(code):
    return "%%tpu_setup\n" + textwrap.dedent(code).strip("\n")


@pytest.fixture
def own(new_kernel):
    """A kernel whose libraries may stay patched."""
    new_kernel.run(IMPORTS)
    return new_kernel


def test_a_patch_holds_everywhere_outlives_the_cores_and_is_replaced_by_an_edit(own):
    own.run("SCALE, calls, model = 2, [], nn.Linear(1, 1)")
    assert own.run(set_up(PATCH)).stderr == ""
    assert [own.value("nn.Tanh()(torch.zeros(1)).item()"), *own.on_cores(PATCHED)] == [2, 2, 2]
    own.run("SCALE = 3")
    own.failing_step(CRASH)
    assert own.on_cores(PATCHED) == [3, 3] and own.value("calls") == [2, 2, 3]

    own.step("model.bias.data.fill_(7); scratch = 1")
    said = own.run(set_up("nn.Sigmoid.forward = lambda self, x: x - 1")).stderr
    assert "kernel keeps the old patches" in said and "`scratch`" in said
    seen = f"seen = {PATCHED}, nn.Sigmoid()(0), model.bias.item()"
    assert "`%%tpu_setup` cell has changed" in own.step(seen, "--out seen").stderr
    assert own.value("seen") == [(0, -1, 7)] * 2

    pids = own.core_pids()
    assert own.run(set_up("nn.Sigmoid.forward = lambda self, x: x - 1  # again")).stderr == ""
    assert own.on_cores("nn.Sigmoid()(0)") == [-1, -1] and own.core_pids() == pids


def test_what_it_registers_is_the_class_that_the_notebook_s_objects_have(own):
    own.run("class Earlier(nn.Linear): pass")
    own.run(
        set_up("""
            import timm
            from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel
            class Config(PretrainedConfig):
                model_type = "mine"
            class Model(PreTrainedModel):
                config_class = Config
            AutoConfig.register("mine", Config)
            AutoModel.register(Config, Model)
            @timm.models.register_model
            def mine(**_):
                return Earlier(WIDTH, 1)
        """)
    )
    own.run("config, WIDTH = Config(), 5")
    made = "made = AutoModel.from_config(config), timm.create_model('mine')"
    own.step(f"{made}\nsame = type(made[0]) is Model, type(made[1]) is Earlier", "--out made,same")
    assert own.value("same, type(made[1][0]) is Model, made[1][1].in_features") == (
        [(True, True)] * 2,
        True,
        5,
    )


def test_it_sees_what_it_saw_in_the_notebook_and_its_changes_to_objects_count_once(own):
    own.run("class CFG:\n    rate = 1\nDIGITS, table, model = 2, {}, nn.Linear(1, 1)")
    own.run(
        set_up("""
            if not globals().get("is_done"):
                np.set_printoptions(precision=DIGITS)
                is_done = True
            CFG.rate *= 2
            nn.init.zeros_(model.bias)
            model.register_forward_hook(lambda module, inputs, output: output * 2)
            class Own: size = 1
            table["own"], log, stream = Own, [], open(os.devnull, "w")
            torch.set_default_dtype(torch.float64)
        """)
    )
    own.run("DIGITS, Own.size = 5, 4; torch.set_default_dtype(torch.float32)")
    own.step("model.bias.data += 3; log.append(stream.write('ab'))")
    own.failing_step(CRASH)
    read = (
        "str(np.ones(1) / 3), CFG.rate, model(torch.zeros(1)).item(), table['own'] is Own, "
        "Own.size, list(log), torch.ones(1).itemsize"
    )
    expected = "[0.33]", 2, 6, True, 4, [2], 4
    assert [*own.on_cores(read), own.value(read)] == [expected] * 3


def test_a_fit_runs_it_too(own):
    own.run("class CFG:\n    width = 1")
    own.run(set_up("CFG.width = 8\nclass Wide(nn.Linear): pass\nnn.Wide = Wide"))
    own.run("CFG.width = 256; model = Wide(4, 4)")
    capture = own.trace("""
        assert type(model) is nn.Wide
        layer = nn.Wide(CFG.width, 256, bias=False).to(device)
        layer(torch.ones(8, CFG.width, device=device)).sum().backward()
        xm.optimizer_step(torch.optim.SGD(layer.parameters()))
    """)
    assert most_held(capture, "weights") == 256 * 256 * 4


def test_the_threads_of_one_process_run_it_once(tmp_path):
    with Kernel(tmp_path, XLA_MAGICS_THREADS="1") as nb:
        nb.run(IMPORTS + "SCALE, calls = 2, set()")
        nb.run(set_up(PATCH.replace("append", "add")))
        assert nb.on_cores("nn.Tanh()(torch.zeros(1)).item(), old.__name__") == [(2, "forward")] * 2


def test_a_line_that_needs_the_device_is_refused_before_it_has_it(new_kernel):
    lines = [
        "    import torch, torch_xla; torch_xla.device()",
        "    torch_xla.runtime.world_size()",
        "    torch_xla.manual_seed(0)",
        "    torch_xla.sync()",
        "    torch.nn.Linear(1, 1).to('xla')",
        "    torch.ones(1, device=torch.device('xla:0'))",
        "    torch.ones(1).to(device)",
    ]
    for line in lines:
        error = new_kernel.fail(set_up(f"try:\n{line}\nexcept RuntimeError:\n    pass")).error
        assert f"cell line 3: `{line.strip()}` needs the device" in error
    assert not new_kernel.value("torch_xla._XLAC._xla_runtime_is_initialized()")
    assert new_kernel.value("torch.ones(1).to(torch_xla.device()).item()") == 1


def test_a_failure_names_its_side_and_its_line(nb):
    output = nb.fail(set_up("x = 1\n1 / 0"))
    assert "ZeroDivisionError" in output.error and "cores do not get it" in output.stderr
    assert "xla_magics/" not in output.error
    nb.step("kept = 1")
    nb.run(set_up("x = 1\nopen('once', 'x').close()"))
    error = nb.failing_step("open('ran', 'w')").error
    assert "%%tpu_setup cell" in error and "FileExistsError" in error and "`kept`" in error
    assert not (nb.folder / "ran").exists()
    nb.run(set_up("x = 2"))
    assert nb.on_cores("x") == [2, 2]


def test_an_edit_is_refused_rather_than_lose_a_model_that_the_cell_reads(nb):
    nb.run(set_up("pass"))
    nb.step("model = nn.Linear(1, 1); model(torch.ones(1)).backward()")
    nb.run(set_up("x = 1"))
    assert "`%tpu_pull model`" in nb.failing_step("model").error


def test_a_change_in_an_ordinary_cell_is_named_once_and_one_in_a_step_after_a_restart(nb):
    nb.run("%%time\nimport calendar\ncalendar.EPOCH = 5")
    said = nb.step("np.seterr(all='raise');").stderr
    assert "without `calendar.EPOCH = 5`" in said and "`%%tpu_setup`" in said
    assert nb.on_cores("calendar.EPOCH") == [1970, 1970]
    nb.run("calendar.EPOCH = 5")
    nb.failing_step(CRASH)
    said = nb.step("1").stderr
    assert "earlier step's `np.seterr(all='raise')`" in said and "EPOCH" not in said


@pytest.mark.parametrize(
    ("setter", "getter", "values"),
    [
        ("torch.set_default_dtype", "torch.ones(1).dtype", ("torch.float64", "torch.float32")),
        ("torch.set_grad_enabled", "torch.is_grad_enabled()", (False, True)),
        (
            "torch.use_deterministic_algorithms",
            "torch.are_deterministic_algorithms_enabled()",
            (True, False),
        ),
        ("B.set_mat_mul_precision", "B.get_mat_mul_precision()", ("'highest'", "'default'")),
    ],
)
def test_torch_s_switches_go_both_ways(nb, setter, getter, values):
    nb.run("import torch_xla.backends as B")
    for run, value in zip((nb.run, nb.step, nb.step, nb.run), values * 2, strict=True):
        run(f"{setter}({value});")
        assert "tpu_setup" not in nb.step(f"assert {getter} == {value}").stderr
        assert nb.value(f"{getter} == {value}")
    assert not nb.value("torch_xla._XLAC._xla_runtime_is_initialized()")


def test_a_later_import_in_the_notebook_leaves_what_a_step_or_a_logger_set(new_kernel):
    new_kernel.step("import torch; torch.set_default_dtype(torch.float64)", cores=1)
    new_kernel.run("import torch; from transformers import logging; logging.set_verbosity_error()")
    assert new_kernel.on_cores("torch.ones(1).itemsize, logging.get_verbosity()", cores=1) == [
        (8, 40)
    ]
