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
    (nb.folder / "finish").unlink(missing_ok=True)
    nb.start(step_cell(SLOW_SAVE))
    nb.read(until="writing")
    nb.interrupt()
    nb.read(until="Press stop again")
    if presses_again:
        nb.interrupt()
        assert "do not load: " + str(nb.folder / "model.pt") in nb.read().error
    else:
        (nb.folder / "finish").touch()
        assert "Cut off" not in nb.read().error
        assert nb.value("torch.load('model.pt', weights_only=False)") == 5
