"""The stop button and --timeout."""

import random
import time

import pytest
from kernel import step_cell

ENDLESS = """
model = nn.Linear(8, 8).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**9):
    optimizer.zero_grad()
    model(torch.randn(4, 8).to(device)).square().mean().backward()
    time.sleep(0.003 * rank)
    xm.optimizer_step(optimizer, barrier=True)
    if step == 3:
        print("training")
"""
SLOW_SAVE = """
class Slow:
    def __reduce__(self):
        print("writing")
        while not os.path.exists("finish"):
            time.sleep(0.05)
        return int, (5,)
if rank == 0:
    torch.save(Slow(), "model.pt")
time.sleep(600)
"""


def test_stopping_at_random_moments_leaves_equal_weights(nb):
    moments = random.Random(0)
    for _ in range(8):
        nb.start(step_cell(ENDLESS, cores=3))
        nb.read(until="training")
        time.sleep(moments.uniform(0, 0.3))
        nb.interrupt()
        assert "with equal weights" in nb.read().error
        states = nb.on_cores("step, model.weight.tolist()", cores=3)
        assert states[0] == states[1] == states[2]


def test_a_run_that_follows_the_last_report_at_once_can_still_be_interrupted(nb):
    nb.step("""
        outbox = sys.stdout._outbox
        class SlowToReturn:
            def send(self, message, send=outbox._kernel.send):
                send(message)
                time.sleep(0.5 * (type(message).__name__ == "Finished"))
        outbox._kernel = SlowToReturn()
    """)
    assert (
        "The cores keep their variables" in nb.failing_step("time.sleep(99)", "--timeout 1").error
    )


def test_a_timeout_shows_where_each_core_stood(nb):
    error = nb.failing_step(
        "kept = 1\nif rank:\n    time.sleep(600)\ntime.sleep(600)", "--timeout 1"
    ).error
    assert "Timed out after 1 s" in error
    assert "rank 0: at cell line 5" in error and "rank 1: at cell line 4" in error
    assert nb.value("xla_magics.last_run().status") == "stopped"
    assert nb.on_cores("kept") == [1, 1]


def test_a_core_inside_a_native_call_is_ended(nb):
    nb.start(step_cell("kept = 1\nprint('going in')\nsum(range(10**13))"))
    nb.read(until="going in")
    nb.interrupt()
    error = nb.read().error
    assert "had to be ended" in error and "inside a C++ call at cell line 4" in error
    assert "`kept`" in error
    assert nb.on_cores("1") == [1, 1]


@pytest.mark.parametrize("presses_again", [False, True])
def test_a_checkpoint_gets_until_a_second_stop(nb, presses_again):
    for name in ("finish", "model.pt"):
        (nb.folder / name).unlink(missing_ok=True)
    nb.start(step_cell(SLOW_SAVE))
    nb.read(until="writing")
    nb.interrupt()
    nb.read(until="Press stop again")
    if presses_again:
        nb.interrupt()
        error = nb.read()
        assert f"before {nb.folder / 'model.pt'} was saved" in error.stderr
        assert "keep their variables" in error.error and not [*nb.folder.glob("model.pt*")]
    else:
        (nb.folder / "finish").touch()
        assert "Cut short" not in nb.read().error
        assert nb.value("torch.load('model.pt', weights_only=False)") == 5


ALONE = """
model = nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(1, 2, device=device)).sum().backward()
xm.optimizer_step(optimizer, barrier=True)
if rank == 0:
    print("scoring")
    {}
{}
"""


@pytest.mark.parametrize("work", ["time.sleep(600)", "while True: torch_xla.sync()"])
def test_cores_that_wait_for_rank_0_in_a_rendezvous_keep_their_weights(nb, work):
    nb.start(step_cell(ALONE.format(work, "xm.rendezvous('done')")))
    nb.read(until="scoring")
    nb.interrupt()
    assert "after step 1, with equal weights" in nb.read().error
    first, second = nb.on_cores("model.weight.tolist()")
    assert first == second


def test_rank_0_s_model_is_rescued_when_the_others_wait_for_it_on_the_device(nb):
    cell = ALONE.format("time.sleep(600)", "xm.all_reduce('sum', model.bias).cpu()")
    error = nb.failing_step(cell, "--timeout 3").error
    assert "Kept for the next run, as after step 1 of this cell on rank 0: `model`" in error


def test_a_memmap_or_a_file_that_is_merely_open_delays_nothing(nb):
    nb.run("oof = np.lib.format.open_memmap('oof.npy', 'w+', shape=(4,))")
    nb.step("oof[rank] = 1\nlog = open(f'log{rank}.pkl', 'w')")
    output = nb.failing_step("while True: oof[rank] += 1", "--timeout 0.5")
    assert "keep their variables" in output.error and "Waiting" not in output.text


@pytest.mark.parametrize(("pause", "is_whole"), [(0.003, True), (600, False)])
def test_a_csv_file_is_finished_or_named(nb, pause, is_whole):
    cell = f"""
        import pandas as pd
        class Slow:
            def __str__(self):
                time.sleep({pause})
                return "x" * 999
        if rank == 0:
            pd.DataFrame(dict(a=[Slow()] * 2000)).to_csv("submission.csv")
        time.sleep(600)
    """
    error = nb.failing_step(cell, "--timeout 1").error
    assert (len((nb.folder / "submission.csv").read_text().splitlines()) == 2001) == is_whole
    assert (f"do not load: {nb.folder / 'submission.csv'}" in error) != is_whole


@pytest.mark.parametrize("gap", [0, 0.05, 0.15, 0.3])
def test_a_double_click_is_one_stop(nb, gap):
    nb.run("model = nn.Linear(1500, 1500)")
    cell = ENDLESS.replace("nn.Linear(8, 8)", "model").replace("4, 8", "4, 1500")
    nb.start(step_cell(cell))
    nb.read(until="training")
    nb.interrupt()
    time.sleep(gap)
    nb.interrupt()
    error = nb.read().error
    assert "with equal weights" in error and "xla_magics/" not in error
    assert nb.on_cores("model.bias.tolist()") == [nb.value("model.bias.tolist()")] * 2
