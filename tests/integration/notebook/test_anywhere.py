"""`--cores 0`, `%run` and `python -m xla_magics run`."""

import subprocess
import sys

import pytest
from kernel import step_cell

SCRIPT = """\
import argparse, sys, torch, torch_xla, xla_magics
import torch_xla.core.xla_model as xm
from sibling import FACTOR

def main(index, args):
    model = torch.nn.Linear(2, 2).to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(args.steps):
        model(torch.ones(2).to(torch_xla.device())).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)
    print("sum", xm.mesh_reduce("sum", index * FACTOR, sum), args.name)
    if args.name == "oom":
        raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. "
                           "Used 20.00G of 15.75G hbm. Exceeded hbm capacity by 4.25G.")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--name"), parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--status", type=int, default=0)
    args = parser.parse_args()
    torch_xla.launch(main, args=(args,))
    name = args.name
    sys.exit(args.status)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sibling.py").write_text("FACTOR = 10")
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_run_keeps_the_script_on_the_cores(nb, script):
    nb.run("who = 'core'")
    output = nb.step(
        f"if True:\n    %run {script} --name '$who {{rank}}'  # both\nprint('after')", "--out name"
    )
    assert "sum 10 core 0\nafter" in output.stdout and nb.value("name") == ["core 0", "core 1"]
    assert nb.trace(f"%run {script} --steps 1000000").optimizer_name == "SGD"
    script.write_text("\n1 / 0")
    assert 'train.py", line 2' in nb.failing_step(f"%run {script}").error
    assert "there is no other.py in" in nb.failing_step("%run other.py").error


@pytest.mark.parametrize(
    ("words", "status", "phrases"),
    [
        (["--name", "a b", "--status", "0"], 0, ["sum 10 a b", "2 cores (CPU rehearsal)"]),
        (["--status", "3"], 3, ["sys.exit"]),
        (["--name", "oom"], 1, ["Out of TPU memory", "20.0 GiB"]),
    ],
)
def test_a_shell_gets_the_output_the_diagnosis_and_a_status(script, words, status, phrases):
    command = [sys.executable, "-m", "xla_magics", "run", "--cores", "2", script, *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=script.parent.parent)
    print(done.stdout, done.stderr)
    assert done.returncode == status
    assert all(phrase in done.stdout + done.stderr for phrase in phrases)


def test_a_cell_runs_in_a_kernel_that_has_no_torch_xla(new_kernel):
    nb = new_kernel
    nb.run("""
        import sys; sys.modules["torch_xla"] = None
        import torch, xla_magics
        from torch.utils.data import DataLoader, dataloader
        rank, plain = "mine", dataloader._BaseDataLoaderIter.__init__
    """)
    code = """
        model = torch.nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        loader = DataLoader(torch.arange(9.0)[:, None], 4, shuffle=True)
        for x in xla_magics.Checkpoint("ckpt", model=model, optimizer=optimizer).batches(loader):
            model(x).sum().backward()
            optimizer.step()
            xla_magics.log(size=torch.tensor(len(x)))
        loader = DataLoader(loader.dataset, 4, shuffle=True)
        batches = list(loader)
        print(device, rank, world_size, xla_magics.gather(batches, loader).flatten().tolist())
    """
    output, in_order = nb.step(code, "--out batches", cores=0), [*map(float, range(9))]
    assert f"cpu 0 1 {in_order}\n0 cores (in the kernel) · " in output.stdout
    assert nb.value("xla_magics.gather(batches, 9, latest=True).flatten().tolist()") == in_order
    assert nb.value("xla_magics.last_run().metrics") == {"size": [(1, 4), (2, 4), (3, 1)]}
    assert nb.step("len(batches)", cores=0).displays[0]["text/plain"] == "3"
    assert nb.value("rank, len(batches)") == ("mine", 1)
    assert nb.value("plain is dataloader._BaseDataLoaderIter.__init__") and not nb.descendants()


def test_a_cell_in_the_kernel_ends_as_one_on_the_cores_does(nb):
    error = nb.failing_step("x = 1\n1 / 0", cores=0).error
    assert "ZeroDivisionError" in error and "in_kernel" not in error
    assert nb.value("xla_magics.last_run().status") == "failed"

    nb.step("preds = 1", "--out preds", cores=0)
    output = nb.step("early = 1\ntime.sleep(99)\npreds = 2", "--budget 0.3 --out preds", cores=0)
    assert "did not run: `preds`." in output.stdout
    assert nb.value("early, 'preds' in dir(), xla_magics.last_run().budget_line") == (1, False, 3)

    assert "Timed out" in nb.failing_step("time.sleep(99)", "--timeout 0.3", cores=0).error
    nb.start(step_cell("print('began', flush=True)\ntime.sleep(99)", cores=0))
    nb.read(until="began")
    nb.interrupt()
    assert "Stopped." in nb.read().error

    nb.run(
        "def f(fold): get_ipython().run_cell_magic('tpu_step', '--cores 0', 'seen = fold')\nf(3)"
    )
    assert nb.value("seen, 'fold' in dir()") == (3, False)

    nb.step("xla_magics.log(loss=float('nan'))", cores=0)
    assert nb.value("xla_magics.last_run().findings[0].kind") == "not_finite"
    assert "--spmd is for the cores" in nb.failing_step("pass", "--spmd", cores=0).text
