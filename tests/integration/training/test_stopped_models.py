"""A budget that stops a function: its model is kept and saved, and no older one passes for it."""

import pytest

SETUP = """
for name in os.listdir():
    if name.startswith("stopped_"):
        os.remove(name)

def fit(net, weights=None):
    optimizer = torch.optim.SGD(weights or net.parameters(), 0.01)
    while True:
        optimizer.zero_grad()
        net(torch.ones(2, 4).to(device) + rank).square().mean().backward()
        if device.type == "xla" and not ALONE:
            xm.reduce_gradients(optimizer)
        optimizer.step()
        if device.type == "xla":
            torch_xla.sync()

def train():
    torch.manual_seed(0)
    net = nn.Linear(4, 4).to(device)
    fit(net)
    return net, 0.5

ALONE, model, score = False, nn.Linear(4, 4), 0.1
"""
FILES = "sorted(name for name in os.listdir() if name.startswith('stopped_'))"


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    nb.step("pass")  # so that no budget is spent on the cores' start
    nb.run("torch.optim.SGD(model.parameters())")  # or on the kernel's imports
    return nb


def is_in_file(nb, path, model="stopped_model"):
    saved = f"{{key: value.tolist() for key, value in torch.load({path!r}).items()}}"
    return nb.value(f"{saved} == {{k: v.tolist() for k, v in {model}.state_dict().items()}}")


@pytest.mark.parametrize("cores", [2, 0])
def test_the_notebook_s_older_values_are_refused_and_the_model_is_saved(nb, cores):
    nb.run("y = 'labels'")
    cell = "model, score = train()\nfor batch in []:\n    x, y = batch\npreds = [1]"
    assert "are in stopped_model.pt." in nb.step(cell, "--budget 2s", cores).stdout
    for read in ("torch.save(model.state_dict(), 'model.pt')", "score + 1", "preds"):
        assert "`stopped_model`" in nb.fail(read).text
    assert nb.value("y") == "labels" and is_in_file(nb, "stopped_model.pt")

    assert "are in stopped_model_2.pt." in nb.step(cell, "--budget 1s", cores).stdout
    assert nb.value(FILES) == ["stopped_model.pt", "stopped_model_2.pt"]
    nb.run("model = stopped_model")
    assert is_in_file(nb, "stopped_model_2.pt", "model")
    assert nb.on_cores("model.bias.tolist()") == [nb.value("model.bias.tolist()")] * 2


def test_a_later_step_does_not_get_the_older_model_either(nb):
    nb.run("def evaluate(): return model.bias")
    nb.step("model, score = train()", "--budget 1s")
    error = nb.failing_step("model = model.to(device)").error
    assert "This step was not run" in error and "`stopped_model`" in error
    output = nb.failing_step("evaluate()")
    assert "NameError" in output.error and "`stopped_model`" in output.stderr
    assert "`stopped_model`" in nb.failing_step("model.bias", cores=0).error
    nb.step("model = stopped_model")
    assert is_in_file(nb, "stopped_model.pt", "model")


@pytest.mark.parametrize("cores", [2, 0])
def test_a_model_that_the_function_started_from_serves_only_a_rerun(nb, cores):
    nb.run("import copy\ndef tune(base): fit(copy.deepcopy(base).to(device))")
    for _ in range(2):
        output = nb.step("model = tune(model)", "--budget 1s --out model", cores)
        assert "did not run: `model`" in output.stdout
        assert "`stopped_model`" in nb.fail("model.bias").error
    assert "`stopped_model`" in nb.failing_step("model.bias").error


@pytest.mark.parametrize("cores", [2, 0])
def test_a_cell_with_no_time_left_unsets_the_notebook_s_model(nb, cores):
    nb.run("%tpu_reset")
    nb.step("model, score = train()", "--until 0.001s", cores)
    assert "`model` is unset" in nb.fail("model.bias").text


@pytest.mark.parametrize("cores", [2, 0])
def test_a_model_that_trained_in_place_stays(nb, cores):
    before = nb.value("model.bias.tolist()")
    nb.step("fit(model.to(device))\nmodel = None", "--budget 1s", cores)
    assert nb.value("model.bias.tolist()") != before and nb.value(FILES) == []


def test_each_model_in_the_user_s_object_gets_a_file(nb):
    nb.run("""
        class Lesson:
            def __init__(self):
                self.teacher, self.student = nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)
            def run(self):
                fit(self.student)
    """)
    nb.step("Lesson().run()", "--budget 1s")
    assert nb.value(FILES) == ["stopped_model.pt", "stopped_teacher.pt"]
    assert is_in_file(nb, "stopped_model.pt", "stopped_self.student")


def test_independent_cores_each_write_their_own(nb):
    nb.run("ALONE = True")
    nb.step("model, score = train()", "--budget 1s --independent")
    saved = [nb.value(f"torch.load('stopped_model.rank{r}.pt')['bias'].tolist()") for r in (0, 1)]
    assert saved == nb.on_cores("stopped_model.bias.tolist()") and saved[0] != saved[1]


def test_the_note_s_lines_join_the_shards_of_fsdp(nb):
    nb.run("from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP")
    nb.run("ALONE = True")
    note = nb.step("fit(FSDP(nn.Linear(4, 4).to(device)))", "--budget 2s").stdout
    nb.run("\n".join(line for line in note.splitlines() if "consolidate" in line))
    assert nb.value("str(nn.Linear(4, 4).load_state_dict(state))").startswith("<All keys matched")


def test_under_spmd_the_file_has_the_whole_model(nb):
    nb.run("ALONE = True")
    nb.step("pass", "--spmd")
    nb.step("fit(xla_magics.shard(nn.Linear(4, 2**16).to(device)))", "--spmd --budget 2s")
    assert is_in_file(nb, "stopped_model.pt")


@pytest.mark.parametrize(
    ("most_bytes", "phrase", "files"),
    [
        (50_000, "only the weights that trained", ["stopped_model.pt"]),
        (100, "could not be written to a file: File too large", []),
    ],
)
def test_where_room_is_short_less_is_written(nb, most_bytes, phrase, files):
    cell = f"""
        import resource
        def tune():
            net = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 1))
            resource.setrlimit(resource.RLIMIT_FSIZE, ({most_bytes}, resource.RLIM_INFINITY))
            fit(net.to(device), [*net[2].parameters()])
        ALONE = True
        tune()
    """
    assert phrase in nb.step(cell, "--budget 2s").stdout
    assert nb.value(FILES) == files
    assert not files or nb.value("[*torch.load('stopped_model.pt')]") == ["2.weight", "2.bias"]
