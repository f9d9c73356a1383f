"""Accelerate does in a rehearsal and in a fit what it does where it sees a TPU."""

import pytest

SETUP = """
from accelerate import Accelerator, notebook_launcher
def make_model(width=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
"""
SWITCHES = "[name for name in ('XLA_USE_BF16', 'XLA_DOWNCAST_BF16') if name in os.environ]"


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


def test_the_earlier_micro_batches_are_computed_before_the_last(nb):
    cell = """
        accelerator = Accelerator(gradient_accumulation_steps=3)
        model, is_pending = accelerator.prepare(make_model()), []
        for _ in range(3):
            with accelerator.accumulate(model):
                if (gradient := model[0].weight.grad) is not None:
                    is_pending.append(torch_xla._XLAC._check_tensor_need_materialization([gradient]))
                accelerator.backward(model(torch.ones(4).to(device)).sum())
    """
    nb.step(cell, "--out is_pending")
    assert nb.value("is_pending") == [[[True], [False]]] * 2


def test_a_fit_sees_that_sync(nb):
    cell = """
        accelerator = Accelerator(gradient_accumulation_steps=2)
        model = accelerator.prepare(make_model(4096))
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        for step in range(8):
            with accelerator.accumulate(model):
                {}
                accelerator.backward(model(torch.ones(8192, 4).to(device)).sum())
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                torch_xla.sync()
    """
    sizes = []
    for line in ("", "if accelerator.sync_gradients: torch_xla.sync()"):
        nb.fit(cell.format(line))
        sizes.append(nb.value("fit.split.temporaries"))
    assert sizes[0] == sizes[1]


def test_fp16_is_refused(nb):
    cell = "Accelerator(mixed_precision='fp16')"
    refusal = nb.failing_step(cell)
    assert "ValueError: fp16 mixed precision" in refusal.error and "bf16=True" in refusal.text
    assert "ValueError: fp16 mixed precision" in nb.fail(f"%%tpu_fit\n{cell}").text
    assert nb.on_cores("Accelerator().mixed_precision") == ["no", "no"]


def test_bf16_means_autocast_and_leaves_the_weights_in_float32(nb):
    cell = f"""
        accelerator = Accelerator(mixed_precision="bf16")
        model = accelerator.prepare(make_model())
        optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1))
        assert {SWITCHES} == []
        for _ in range(3):
            accelerator.backward(model(torch.ones(8, 4).to(device)).sum())
            optimizer.step()
            torch_xla.sync()
    """
    nb.step(cell)
    nb.fit(cell)
    assert nb.value("fit.split.weights == 4 * sum(map(torch.numel, make_model().parameters()))")


@pytest.mark.parametrize("options", ["", "num_processes=8"])
def test_notebook_launcher_runs_in_place_and_again(nb, options):
    nb.run("""
        calls = []
        def main(steps):
            accelerator = Accelerator(gradient_accumulation_steps=steps)
            calls.append((os.getpid(), accelerator.process_index, accelerator.sync_gradients))
            with accelerator.accumulate():  # this launch ends in the middle of a group
                pass
    """)
    for _ in range(2):
        nb.step(f"notebook_launcher(main, (2,), {options})")
    by_rank = nb.on_cores("calls, os.getpid()")
    assert [calls for calls, _ in by_rank] == [
        [(pid, rank, True)] * 2 for rank, (_, pid) in enumerate(by_rank)
    ]


def test_notebook_launcher_says_which_of_its_options_it_ignores(nb):
    assert nb.step("notebook_launcher(int, num_processes=2)").stderr == ""
    assert "--cores 1" in nb.step("notebook_launcher(int, num_processes=1)").stderr
    assert "Accelerator(" in nb.step("notebook_launcher(int, mixed_precision='bf16')").stderr


def test_a_fit_follows_notebook_launcher(nb):
    nb.run("""
        def main():
            accelerator = Accelerator()
            model = accelerator.prepare(make_model())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer, loader = accelerator.prepare(optimizer, DataLoader(torch.ones(999, 4), 4))
            for x in loader:
                accelerator.backward(model(x).sum())
                optimizer.step()
    """)
    nb.fit("notebook_launcher(main, num_processes=8)")
    assert nb.value("fit.fits, fit.split.weights") == (True, 100)
