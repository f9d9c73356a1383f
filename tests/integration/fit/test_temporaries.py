"""A trace and a run of one step share a key, under which the watch finds the compiler's figure."""

import pytest
from kernel import SESSION

from xla_magics.fit.temporaries import StepFlags, recall, remember, step_key

SETUP = """
BATCH, WIDTH = 8, 256
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, WIDTH)
    def forward(self, features):
        return self.layer(features)
"""
CELL = """\
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters())
for x in pl.MpDeviceLoader(DataLoader(torch.ones(64, 16), BATCH), device):
    optimizer.zero_grad()
    model({argument}).mean().backward()
    xm.optimizer_step(optimizer)
"""
DRAWN = f"[s.temporaries({SESSION}.monitor.temporaries) for s in xla_magics.timeline()[start:]]"


@pytest.mark.parametrize(
    ("argument", "line", "options"),
    [
        ("x", "", {}),
        ("features=x", "--bf16 --accumulate 2", {"bf16": True, "accumulate": 2}),
        ("x", "--spmd", {"spmd": True}),
    ],
)
def test_a_cached_figure_is_drawn_over_its_own_runs(nb, ask, argument, line, options):
    cell = CELL.format(argument=argument)
    ask.run(SETUP)
    flags = StepFlags(**options)
    remember(step_key(cell, flags, ask.trace(cell, **options).first_call), 12345, "v5e-8")

    def drawn(change):
        nb.run(f"{SETUP}{change}\nstart = len(xla_magics.timeline())")
        nb.step(cell, line)
        nb.run("time.sleep(0.5)")
        return nb.value(DRAWN)

    nb.run("%hbm_watch --interval 0.1")
    *during, after = drawn("")
    assert (12345, "v5e-8") in during and after is None
    assert not any(drawn("BATCH = 16")) and not any(drawn("WIDTH = 512"))
    nb.run("%hbm_watch stop")


def test_a_figure_for_another_tpu_is_not_drawn_on_this_one():
    remember("step-0", 12345, "v3-8")
    assert [recall("step-0", tpu) for tpu in ("v3-8", "v5e-8")] == [(12345, "v3-8"), None]
