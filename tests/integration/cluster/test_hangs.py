"""What would hang a TPU fails with both sides and the fix, and what a TPU runs passes."""

import pytest

LOOP = """
model = nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    loss = model(torch.full((1, 2), rank + 1.0).to(device)).sum()
    loss.backward()
    xm.optimizer_step(optimizer)
    {before}
    torch_xla.sync()
    {after}
"""
SAVE = "xm.save(model.state_dict(), 'best.pt')"
ONES = "torch.ones(1, device=device)"
SUM = f"xm.all_reduce('sum', {ONES})"
SYNC_FIRST, SAME_CALLS = "Call torch_xla.sync() before", "same collective calls"


def loop(before="", after=""):
    return LOOP.format(before=before, after=after)


# The cell, what its message says, and whether the cores keep their variables.
HANGS = {
    "a save before the sync": (
        loop(f"if rank == 0: {SAVE}"),
        [
            "rank 0: waits in a collective at cell line 8 (all_reduce), launched again because of "
            "the read at cell line 9",
            "rank 1: waits in a collective at cell line 8",
            SYNC_FIRST,
        ],
        False,
    ),
    "the same in the last step alone": (
        loop("if rank == 0 and step == 2: model.weight.sum().item()"),
        [
            "Rank 1 finished",
            "read at cell line 9",
            "after its all_reduce at cell line 8",
            SYNC_FIRST,
        ],
        False,
    ),
    "two saves before the last sync": (
        loop(f"if rank == 0 and step == 2: {SAVE}; {SAVE}"),
        ["Rank 1 finished", "read at cell line 9", SYNC_FIRST],
        False,
    ),
    "a result that only one rank keeps": (
        f"total = {SUM}\nif rank:\n    del total",
        ["Rank 1 finished", "rank 0: waits in a collective at cell line 2"],
        False,
    ),
    "a metric on one rank": (
        loop(after="if rank == 0: xm.mesh_reduce('loss', 1.0, sum)"),
        ["cell line 11 (rendezvous)", "cell line 8 (all_reduce)", SAME_CALLS],
        False,
    ),
    "independent collectives in another order": (
        f"a, b = [xm.all_reduce(kind, {ONES}) for kind in ['sum', 'max'][:: 1 - 2 * rank]]",
        ["different collectives", "(all_reduce with 'sum')", "(all_reduce with 'max')"],
        True,
    ),
    "other shapes, and a long wait after them": (
        "xm.all_gather(torch.ones(2 + rank, device=device)).cpu()\ntime.sleep(600)",
        ["of float32[2]", "of float32[3]", "Pad the tensors"],
        True,
    ),
    "gather on one rank": (
        "if rank == 0:\n    xla_magics.gather([1], 2)",
        ["Rank 1 finished", "cell line 3 (gather)"],
        True,
    ),
    "gather against an all-reduce": (
        f"xla_magics.gather([1], 2) if rank else {SUM}.item()",
        ["different collectives", "(gather)", "(all_reduce)"],
        False,
    ),
}


@pytest.mark.parametrize("name", HANGS)
def test_it_would_hang(nb, name):
    cell, phrases, keeps_state = HANGS[name]
    nb.step("earlier = 7")
    error = nb.failing_step(cell, "--timeout 60").error
    assert [p for p in ("would hang a TPU", *phrases) if p not in error] == [], error
    after = f"'earlier' in vars(), {SUM}.item()"
    assert nb.on_cores(after) == [(keeps_state, 2)] * 2


RUNS = {
    "one rank reads its own loss": loop("if rank == 0: loss.item()"),
    "one rank saves after the sync": loop(after=f"if rank == 0: {SAVE}"),
    "every rank reads the weights early": loop("model.weight.sum().item()"),
    "every rank calls xm.save early": loop(SAVE),
    "one rank reads in a closure": loop("if rank: xm.add_step_closure(print, (model.weight,))"),
    "one rank drops a collective": loop(after=f"if rank: {SUM}; torch_xla.sync()"),
    "the ranks take other lines": loop(after=f"if rank: a = {SUM}\n    else: a = {SUM}"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_tpu_runs_it(nb, name):
    assert nb.step(RUNS[name]).stderr == ""
    first, second = nb.on_cores("model.weight.tolist()")
    assert first == second


def test_what_came_of_a_mismatch_is_not_saved(nb):
    (nb.folder / "best.pt").write_text("earlier")
    nb.failing_step("""
        try:
            total = xm.all_reduce("sum", torch.ones(1 + rank, device=device)).cpu()
        finally:
            xm.save(total, "best.pt")
    """)
    assert (nb.folder / "best.pt").read_text() == "earlier"


@pytest.mark.parametrize("steps", [3, 1])
@pytest.mark.parametrize("pause", [0, 2], ids=["the hang is first", "the budget is first"])
def test_torch_save_on_one_rank_before_the_sync_keeps_the_old_file(nb, steps, pause):
    (nb.folder / "best.pt").write_text("earlier")
    nb.step("pass")  # so that the budget is not spent on the cores' start
    cell = loop("if rank == 0: torch.save(model.state_dict(), 'best.pt')")
    cell = f"time.sleep({pause})" + cell.replace("range(3)", f"range({steps})")
    output = nb.failing_step(cell, "--budget 1s")
    assert "would hang a TPU" in output.error and "Press stop" not in output.text
    assert (nb.folder / "best.pt").read_text() == "earlier"


def test_such_a_save_after_steps_that_went_well_keeps_the_old_file(nb):
    (nb.folder / "best.pt").write_text("earlier")
    cell = loop("if rank == 0 and step == 2: torch.save(model.state_dict(), 'best.pt')")
    output = nb.failing_step(cell)  # a short budget could rightly end the cell before the save
    assert "would hang a TPU" in output.error and "Press stop" not in output.text
    assert (nb.folder / "best.pt").read_text() == "earlier"


def test_a_hang_in_a_function_names_its_lines(nb):
    body = loop(after="if rank == 0: xm.all_gather(model.bias).cpu()").replace("\n", "\n    ")
    nb.run(f"def train():{body}")
    error = nb.failing_step("train()").error
    assert "], line 11, in `train`, called from cell line 2 (all_gather)" in error
    assert "], line 8, in `train`, called from cell line 2 (all_reduce)" in error


@pytest.mark.parametrize(
    "read",
    [
        "loss.numpy(force=True)",
        "torch.asarray(loss, device='cpu')",
        "torch.ones(9)[loss.long() * 0]",
    ],
)
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_read_that_torch_makes_with_the_gil_runs(nb, read, place):
    late = f"time.sleep(0.1 * rank); loss = model.bias.sum(); {read}"
    cell = loop(late) if place == "before" else loop(after=f"{read}; {late}")
    assert "3 steps" in nb.step(cell, "--timeout 30").stdout


def test_a_rank_that_raises_inside_a_function_still_launches_its_step(nb):
    nb.step("earlier = 7")
    body = loop("if rank and step == 1: raise KeyError('mine')").replace("\n", "\n    ")
    error = nb.failing_step(f"def train():{body.replace('range(3)', 'range(2)')}\ntrain()").error
    assert "KeyError on rank 1" in error and "restarted" not in error
    assert nb.on_cores("earlier") == [7, 7]
