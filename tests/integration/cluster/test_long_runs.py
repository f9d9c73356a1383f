"""`--budget`, checkpoints that outlive a dead core, and going on in a new kernel."""

import pytest
from kernel import IMPORTS, Kernel

TRAIN = """
model = nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
size = 4
for step in range(STEPS):
    optimizer.zero_grad()
    model(torch.randn(size, 4).to(device) + rank).square().mean().backward()
    xm.optimizer_step(optimizer, barrier=True)
    same = 1
    if step == STEPS - 1:
        score = 0.5
        best = max(best, score)
model = model.eval()
predictions = [rank]
pulled = [rank]
"""


def test_a_budget_ends_the_cell_in_green_and_leaves_no_earlier_results(nb):
    nb.run("STEPS, best = 2, 0")
    nb.step(TRAIN, "--budget 1h --out predictions")
    nb.run("%tpu_pull pulled")
    assert nb.value("xla_magics.last_run().status, predictions") == ("ok", [[0], [1]])

    nb.run("STEPS = 10**9")
    output = nb.step(TRAIN, "--budget 2s --out predictions,step")
    assert "ended the cell at cell line 8" in output.stdout and not output.stderr
    assert "did not run: `predictions`, `pulled` and `score`" in output.stdout
    run = "(run := xla_magics.last_run()).status, run.budget_line, run.unset"
    assert nb.value(run) == ("budget", 8, ("predictions", "pulled", "score"))
    assert nb.value("'predictions' in globals(), 'pulled' in globals()") == (False, False)
    assert nb.value("step[0] == step[1] > 1")
    assert "NameError" in nb.failing_step("predictions").error
    first, second = nb.on_cores("size, same, best, model.weight.tolist()")
    assert first == second and first[:3] == (4, 1, 0.5)


def test_a_cell_that_catches_the_budget_s_stop_is_still_reported(nb):
    cell = """
        def train():
            while True:
                torch_xla.sync()
        try:
            train()
            result = 1
        except KeyboardInterrupt:
            saved = True
    """
    nb.step("result = 0")
    assert "line 4" in nb.step(cell, "--budget 1s --out saved").stdout
    assert nb.value("saved, xla_magics.last_run().unset") == ([True, True], ("result",))


def test_another_stop_before_the_budget_unsets_nothing(nb):
    nb.step("result = 0")
    stopped = nb.failing_step("time.sleep(600)\nresult = 1", "--budget 1h --timeout 0.5")
    assert "budget" not in stopped.text and nb.on_cores("result") == [0, 0]


def test_independent_cores_that_finished_in_time_bring_their_results(nb):
    cell = "while rank:\n    torch_xla.sync()\nscore = 1"
    nb.step("score = 0")
    assert "on rank 1" in nb.step(cell, "--independent --budget 1s --out score").stdout
    assert nb.value("score") == [1, None]


@pytest.mark.parametrize("save", ["xm.save", "rank or torch.save"])
@pytest.mark.parametrize("ending", ["os._exit(1)", "1 / 0"])
def test_a_save_that_breaks_off_leaves_the_previous_checkpoint(nb, ending, save):
    nb.step("xm.save({'epoch': 1}, 'last.pt')")
    breaking = f"class Breaks:\n    def __reduce__(self):\n        {ending}\n"
    nb.failing_step(breaking + save + "({'epoch': Breaks()}, 'last.pt')")
    assert nb.value("torch.load('last.pt')") == {"epoch": 1}
    nb.step("xm.save({'epoch': 3}, file_or_path='last.pt', master_only=False)")
    assert nb.value("torch.load('last.pt')") == {"epoch": 3}
    assert [path.name for path in nb.folder.glob("last*")] == ["last.pt"]


def test_a_temporary_file_that_is_held_open_gets_what_is_saved(nb):
    nb.step("""
        import tempfile
        with tempfile.NamedTemporaryFile() as file:
            torch.save(7, file.name)
            assert torch.load(file) == 7
    """)


def test_a_save_goes_through_a_link(nb):
    (nb.folder / "link.pt").symlink_to("real.pt")
    nb.step("xm.save(1, 'link.pt')")
    assert (nb.folder / "link.pt").is_symlink() and nb.value("torch.load('real.pt')") == 1


def test_a_loop_that_saves_each_epoch_by_itself_resumes_in_a_new_kernel(tmp_path):
    recipe = """
model = Net().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if os.path.exists("resume.pt"):
    for name, state in torch.load("resume.pt").items():
        parts[name].load_state_dict(state)

sampler = DistributedSampler(data, world_size, rank)
for epoch in range(scheduler.last_epoch, scheduler.T_max):
    sampler.set_epoch(epoch)
    for x, y in pl.MpDeviceLoader(DataLoader(data, 16 * BATCH, sampler=sampler), device):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        xm.optimizer_step(optimizer)
    scheduler.step()
    xm.save({name: part.state_dict() for name, part in parts.items()}, "resume.pt")
"""
    setup = """
from torch.utils.data import DistributedSampler
torch.manual_seed(0)
data, BATCH = TensorDataset(torch.randn(64, 3), torch.arange(64) % 2), 1
def Net():
    return nn.Linear(3, 2)
"""
    with Kernel(tmp_path) as nb:
        nb.run(IMPORTS + setup)
        nb.step(recipe)
        expected = nb.on_cores("model.weight.tolist()")
        nb.run(setup + "os.remove('resume.pt')")
        nb.failing_step(recipe + "    assert epoch < 1")
    with Kernel(tmp_path) as nb:
        nb.run(IMPORTS + setup)
        nb.step(recipe)
        assert nb.value("xla_magics.last_run().steps") == 2
        assert nb.on_cores("model.weight.tolist()") == expected


def test_in_eager_mode_a_core_is_not_taken_to_be_compiling(nb):
    eager = (
        "torch_xla.experimental.eager_mode(True)\n(torch.ones(3).to(device) * 7 - 2).sum().item()"
    )
    try:
        error = nb.failing_step(f"import time\n{eager}\ntime.sleep(60)", "--timeout 3").error
        assert "cell line 5" in error and "compiling" not in error
        nb.run("STEPS, best = 10**6, 0")
        predict = "for x in DataLoader(range(STEPS)):\n    (x.to(device) + 1).cpu()"
        for loop in (TRAIN.replace(", barrier=True", ""), predict):
            nb.step(loop, "--budget 3s")
            nb.run("run = xla_magics.last_run()")
            assert nb.value("bool(run.budget_line), run.steps > 3, run.findings") == (
                True,
                True,
                (),
            )
            assert nb.value("run.seconds") < 25  # a loop with no end of a step gets 30 s more
        first, second = nb.on_cores("model.weight.tolist(), step")
        assert first == second
    finally:
        nb.run("%tpu_reset")
