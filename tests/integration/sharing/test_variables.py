"""How names travel, and whose weights a run uses."""

TRAIN = """
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
optimizer.zero_grad()
model(torch.ones(1, device=device)).sum().backward()
xm.optimizer_step(optimizer)
"""
MODEL = "model = nn.Linear(1, 1, bias=False)\nnn.init.zeros_(model.weight);"


def weight_on_cores(nb):
    return nb.on_cores("model.weight.item()")


def test_the_cell_sees_the_notebook_as_it_is_now(nb):
    nb.run("""
        import os.path as paths
        import xml.dom.minidom
        scale, items, array = 2, [1], np.zeros(100_000)
        def scaled(x):
            return x * scale + rank
        class Config:
            size = 1
    """)
    expression = "scaled(5), list(items), float(array[7]), Config.size, xml.dom.minidom.__name__"
    assert nb.on_cores(expression)[1] == (11, [1], 0, 1, "xml.dom.minidom")
    nb.run("scale = 3; items.append(2); array[7] = 4; Config.size = 9")
    assert nb.on_cores(expression)[1] == (16, [1, 2], 4, 9, "xml.dom.minidom")
    assert nb.on_cores("paths.basename('a/b')") == ["b", "b"]


def test_what_the_cell_assigns_stays_on_the_cores_until_fresh(nb):
    nb.step("count = rank")
    nb.step("count += 10")
    assert nb.on_cores("count") == [10, 11]
    assert "%tpu_pull count" in nb.fail("count").error
    output = nb.failing_step("count", "--fresh")
    assert "`count`" in output.stderr and "NameError" in output.error


def test_names_that_share_an_object_share_it_on_the_cores(nb):
    nb.run("a = [1]; b = {'a': a}")
    nb.step("len(a)")
    assert nb.on_cores("b['a'] is a") == [True, True]


def test_an_optimizer_from_the_notebook_trains_the_model_on_the_device(nb):
    nb.run(MODEL + "\noptimizer = torch.optim.SGD(model.parameters(), lr=1)")
    nb.step(TRAIN.replace("optimizer = torch.optim.SGD(model.parameters(), lr=1)", ""))
    assert weight_on_cores(nb) == [-1, -1]


def test_training_continues_and_says_so_until_the_name_is_rebound(nb):
    nb.run(MODEL)
    assert nb.step(TRAIN).stderr == ""
    assert "continues from the trained weights in `model`" in nb.step(TRAIN).stderr
    assert weight_on_cores(nb) == [-2, -2]
    nb.run(MODEL)
    output = nb.step(TRAIN)
    assert "replaces the cores' trained copy" in output.stderr
    assert "continues" not in output.stderr
    assert weight_on_cores(nb) == [-1, -1]


def test_a_model_built_again_in_the_cell_is_no_continuation(nb):
    nb.step(MODEL + TRAIN)
    assert "continues" not in nb.step(MODEL + TRAIN).stderr


def test_a_pulled_model_comes_home_anew_after_more_training(nb):
    nb.run(MODEL + "\ndef peek():\n    return model.weight.item()")
    nb.step(TRAIN)
    assert nb.run("assert peek() == -1").stderr == ""
    assert nb.run("%tpu_pull model\nassert peek() == -1").stderr == ""
    assert nb.value("model.weight.device.type") == "cpu"
    assert "replaces" not in nb.step(TRAIN).stderr
    assert weight_on_cores(nb) == [-2, -2]
    assert nb.run("assert peek() == -2").stderr == ""


def test_a_reset_starts_from_what_the_notebook_gave_and_says_so(nb):
    nb.run(MODEL)
    nb.step(TRAIN)
    nb.run("%tpu_reset")
    assert "without that training" in nb.step("model.to(device)").stderr
    assert weight_on_cores(nb) == [0, 0]


def test_another_number_of_cores_is_refused_rather_than_lose_what_the_cell_reads(nb):
    nb.step(MODEL + TRAIN)
    assert "would be lost" in nb.failing_step("model", cores=1).error
    assert weight_on_cores(nb) == [-1, -1]


def test_out_brings_cpu_copies_and_the_cores_keep_theirs(nb):
    nb.run("class Net(nn.Linear):\n    pass")
    nb.step(
        "net = Net(1, 1).to(device)\nnested = {'a': [torch.ones(2, device=device) * rank]}",
        "--out net,nested",
    )
    assert nb.value("[type(each) is Net for each in net]") == [True, True]
    assert nb.value("net[1].weight.device.type, nested[1]['a'][0].tolist()") == ("cpu", [1, 1])
    assert nb.on_cores("net.weight.device.type, nested['a'][0].is_xla") == [("xla", True)] * 2
    assert not nb.value("torch_xla._XLAC._xla_runtime_is_initialized()")


def test_a_mistyped_out_name_is_caught_before_the_run(nb):
    error = nb.failing_step("losses = 1\nopen('ran', 'w')", "--out loses").error
    assert "Did you mean `losses`" in error
    assert not (nb.folder / "ran").exists()


def test_a_value_that_cannot_come_back_is_only_a_warning(nb):
    output = nb.step("numbers = (n for n in [1])\nkept = rank", "--out numbers,kept")
    assert "`numbers` could not come back" in output.stderr
    assert nb.value("kept") == [0, 1]


def test_a_name_that_cannot_be_sent_is_named(nb):
    nb.run("import threading\nwriter = {'lock': threading.Lock()}\ndef log():\n    return writer")
    error = nb.failing_step("x = 1\nlog()").error
    assert "`writer` (used by `log`, cell line 3)" in error and "inside this cell" in error
    assert nb.on_cores("1") == [1, 1]


def test_pull_takes_a_rank_and_suggests_a_name(nb):
    assert "No cores are running" in nb.fail("%tpu_pull score").error
    nb.step("score = rank + 5")
    nb.run("%tpu_pull score --rank 1")
    assert nb.value("score") == 6
    assert "Did you mean `score`" in nb.fail("%tpu_pull scor").error
    assert "no running rank 7" in nb.fail("%tpu_pull score --rank 7").error


def test_a_big_array_is_shared_and_a_core_s_write_stays_its_own(nb):
    nb.run("big, tensor = np.ones(2**22), torch.ones(2**22)")
    nb.step("big[0] = tensor[0] = rank + 5")
    assert nb.on_cores("float(big[0]), tensor[0].item()") == [(5, 5), (6, 6)]
    assert all("differs" in nb.fail(name).error for name in ("big", "tensor"))


def test_the_directory_and_the_environment_follow_the_notebook(nb):
    nb.step("1")
    nb.run("os.makedirs('inner'); os.chdir('inner'); os.environ['MY_SETTING'] = 'on'")
    seen = nb.on_cores("os.path.basename(os.getcwd()), os.environ['MY_SETTING']")
    nb.run("os.chdir('..')")
    assert seen == [("inner", "on")] * 2


def test_an_edited_module_needs_fresh_when_the_cores_hold_something(nb):
    (nb.folder / "helpers.py").write_text("VALUE = 1")
    nb.step("import helpers\nkept = 1")
    (nb.folder / "helpers.py").write_text("VALUE = 22")
    output = nb.step("import helpers")
    assert "`helpers` changed" in output.stderr and "--fresh" in output.stderr
    assert nb.on_cores("__import__('helpers').VALUE", "--fresh") == [22, 22]


def test_a_changed_xla_variable_is_applied_when_nothing_would_be_lost(nb):
    nb.step("pass")
    nb.run("os.environ['XLA_IR_DEBUG'] = '1'")
    try:
        assert nb.on_cores("torch_xla._XLAC._get_ir_debug()") == [True, True]
    finally:
        nb.run("del os.environ['XLA_IR_DEBUG']")


def test_status_shows_hardware_processes_and_variables(nb):
    nb.run(MODEL)
    nb.step(TRAIN)
    text = nb.run("%tpu_status").stdout
    assert "no TPU" in text and "torch_xla 2." in text and "Linear, trained" in text
    assert all(f"process {pid}" in text for pid in nb.core_pids())


def test_the_cores_write_to_a_memmap_s_file_and_a_fit_does_not(nb):
    nb.run("rows = np.memmap('rows', 'int32', 'w+', shape=2)")
    nb.step("rows[rank] = rank + 1")
    assert nb.value("rows.tolist()") == [1, 2]
    assert "ran no step" in nb.fail("%%tpu_fit\nrows[0] = 9").text
    assert nb.value("rows.tolist()") == [1, 2]


def test_a_notebook_class_comes_back_from_cores_started_in_a_new_environment(nb):
    nb.run("class Own(nn.Linear):\n    pass")
    nb.step("pass", cores=1)
    nb.run("os.environ['XLA_IR_DEBUG'] = '1'")
    try:
        nb.step("model = Own(1, 1)")
        nb.run("%tpu_pull model")
        assert nb.value("type(model) is Own")
    finally:
        nb.run("del os.environ['XLA_IR_DEBUG']")
