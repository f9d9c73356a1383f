"""A step that does not compile costs that step, and not the training before it."""

from importlib.metadata import version

import pytest

pytestmark = pytest.mark.skipif(
    version("torch_xla").startswith("2.9"),
    reason="its CPU compiler corrupts the heap when it fails",
)

SETUP = """
def refuse(x):  # the compiler refuses API version 0
    return torch_xla._XLAC._xla_custom_call([x], "none", [x.shape], [x.dtype], False, "", 0, {})[0]
def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
def train(model, optimizer, scheduler, sizes):
    model.to(device).train()
    batches = [torch.arange(size * 4.0).view(size, 4).sin() for size in sizes]
    for x in pl.MpDeviceLoader(batches, device):
        optimizer.zero_grad()
        y = model(x)
        (refuse(y.detach()) * y if len(x) == 9 else y).exp().mean().backward()
        xm.optimizer_step(optimizer)
        scheduler.step()
def state(model, optimizer, scheduler):
    tensors = [*model.state_dict().values(), *optimizer.state[model[0].weight].values()]
    return [t.tolist() for t in tensors], optimizer.param_groups[0]["lr"], scheduler.last_epoch
"""
THREE = "model, optimizer, scheduler"


def test_a_longer_batch_that_fails_leaves_the_last_good_step(nb):
    nb.run(SETUP + f"{THREE} = build()")
    nb.step("other = build(); train(*other, [2] * 13); expected = state(*other)", "--out expected")
    output = nb.failing_step(f"theirs = build(); train({THREE}, [2] * 12 + [9, 2])")
    assert "as after step 12 of this cell" in output.error and "`optimizer`" in output.error
    assert nb.value("scheduler.last_epoch, model[1].num_batches_tracked.item()") == (12, 12)
    assert nb.on_cores("model[0].weight.is_xla, other[0][0].weight.is_xla") == [(True, True)] * 2
    nb.step(f"train({THREE}, [2]); reached = state({THREE})", "--out reached")
    assert nb.value("reached == expected")


def test_a_validation_that_fails_on_one_rank_spares_a_model_built_in_a_function(nb):
    nb.run(SETUP)
    output = nb.failing_step(f"""
        def main():
            {THREE} = build()
            train({THREE}, [2] * 4)
            torch.save(state({THREE}), f"before {{rank}}")
            with torch.no_grad():
                y = model.eval()(torch.ones(7, 4, device=device))
            total = xm.all_reduce("sum", refuse(y) if rank == 1 else y)
            torch_xla.sync()
        scratch = 1
        main()
    """)
    assert "Kept for the next run, as after step 4 of this cell on rank 1" in output.error
    assert "`scratch`" in output.error.partition("Lost with them")[2].partition("Kept")[0]
    assert nb.value("optimizer.param_groups[0]['params'][0].tolist() == model[0].weight.tolist()")
    nb.run("%tpu_pull model")
    assert nb.value("model[0].weight.tolist() == torch.load('before 1')[0][0]")
    assert nb.on_cores(f"state({THREE}) == torch.load('before 1')") == [True, True]
    again = nb.failing_step(f"train({THREE}, [2, 9])")
    assert "as after step 1 of this cell: `model`" in again.error


def test_a_step_that_fails_with_no_warning_leaves_the_notebook_s_model_whole(nb):
    nb.run(SETUP + f"{THREE} = build(); before = model[0].weight.tolist()")
    output = nb.failing_step(f"""
        train({THREE}, [2] * 4)
        model[0].weight.data += refuse(torch.ones(4, device=device))
        torch_xla.sync()
    """)
    assert "Still as before this cell: `model`" in output.error
    assert nb.value("model[0].weight.tolist() == before, scheduler.last_epoch") == (True, 0)


def test_cores_that_must_be_ended_leave_the_training_of_one_that_finished(nb):
    nb.run(SETUP)
    output = nb.failing_step(f"{THREE} = build(); train({THREE}, [2] * (3 + rank))")
    assert "as after step 3 of this cell on rank 0: `model`" in output.error
    assert nb.on_cores("scheduler.last_epoch, model[0].bias.is_xla") == [(3, True)] * 2
