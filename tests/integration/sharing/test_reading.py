"""Ordinary cells read what a step assigned, in a real kernel and on real cores."""

import re
import runpy
from pathlib import Path

import pytest

CASES = Path(__file__).parents[4] / "shared" / "cases"
TRAIN = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.device)) * SCALE
SCALE, model = 2, Net(2, 2)
model.to(device).device = device
optimizer = torch.optim.SGD({prepare}.parameters(), 0.1)
model(torch.ones(2, 2) + rank).sum().backward()
xm.optimizer_step(optimizer)
seen = model(torch.ones(2, 2)).tolist()
"""


@pytest.mark.parametrize(
    ("flags", "prepare"), [("", "model"), ("--spmd", "xla_magics.shard(model)")]
)
def test_a_model_that_a_step_built_predicts_in_the_notebook_and_outlives_the_cores(
    nb, flags, prepare
):
    nb.step(TRAIN.format(prepare=prepare), flags)
    assert nb.run("torch.save(model, 'model.pt')").text.strip() == ""
    assert nb.value("model(torch.ones(2, 2)).tolist() == seen")
    nb.failing_step("os.kill(os.getpid(), 9)", flags)
    on_cores = nb.on_cores("model(torch.ones(2, 2)).tolist() == seen, model.device.type", flags)
    assert set(on_cores) == {(True, "xla")}
    assert not nb.value("torch_xla._XLAC._xla_runtime_is_initialized()")


def test_a_refused_cell_runs_none_of_its_lines_and_shows_no_traceback(nb):
    nb.run("preds = np.zeros(2)")
    nb.step("preds = np.full(2, rank)")
    for first_line in ("", "%%time\n", "%%tpu_step --cores 0\n", "%%tpu_setup\n"):
        error = nb.fail(first_line + "open('began', 'w')\npreds.sum()").error
        assert error.startswith("OutdatedError") and not (nb.folder / "began").exists()
    nb.run("%tpu_pull preds --rank 1\nassert preds.sum() == 2")


LABELS = "y, step = torch.arange(8), -1\nloader = DataLoader(TensorDataset(y + 9, y), 4)"


@pytest.mark.parametrize(
    "loop",
    [
        "for x, y in pl.MpDeviceLoader(loader, device): pass",
        "for x, y in loader:\n    y = y.to(device) + rank\n    break",
        "for x, y in loader:\n    pass\nif False:\n    for x, y in loader: pass",
        "for _, ((x, y), other) in enumerate(zip(loader, loader)): pass",
        "for batch in loader:\n    x, y = (part.to(device) for part in batch)",
        "for batch in loader:\n    x, y = batch[0].to(device), batch[1].to(device).long()",
        "x, y = next(iter(loader))",
        "from accelerate import Accelerator\nfor x, y in Accelerator().prepare(loader): pass",
    ],
)
def test_a_batch_does_not_replace_the_notebook_s_labels(nb, loop):
    nb.run(LABELS)
    nb.step(loop, "--budget 1h")
    assert nb.value("y.tolist()") == [*range(8)] == nb.on_cores("y.tolist()")[0]


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("for step, (x, y) in enumerate(loader): pass\ny = y[:1]", (1, [4])),
        ("for step, y in enumerate(y.split(6)): pass", (1, [6, 7])),
        ("for x, _ in loader:\n    y = x[:1] * 2", (-1, [26])),
        ("for y in (batch[1][:1] for batch in loader): pass", (-1, [4])),
    ],
)
def test_what_is_not_a_batch_does(nb, loop, expected):
    nb.run(LABELS)
    nb.step(loop)
    assert nb.value("step, y.tolist()") == expected


def test_timeit_assigns_nothing_and_del_lets_go(nb):
    nb.step("kept = [1]; deleted = [2]")
    nb.run("%timeit -n1 -r1 kept = 0\n%timeit -n1 -r1 for kept in [0]: pass\ndel deleted")
    assert nb.on_cores("kept") == [[1]] * 2 and "NameError" in nb.failing_step("deleted").error


def test_magic_lines_and_queries_read_names_too(nb):
    nb.run("import pandas; frame = pandas.DataFrame({'fold': [0, 1, 1]}); a = b = w = 0")
    nb.step("a = b = 1; w = rank")
    assert nb.run("!echo {a + 1}").stdout.strip() == "2"
    assert nb.value("len(frame.query('fold == @b'))") == 2
    nb.run("%%time\n%%tpu_step --cores 2\nnp.ones(1) @np.array([w]); text = '@w'")


def test_code_that_runs_a_step_reads_its_results(nb):
    run = "get_ipython().run_cell_magic('tpu_step', '--cores 2', {!r})".format
    nb.run(f"""
        scores = []
        for fold in (1, 2):
            score = 0
            {run("score = fold")}
            scores.append(score)
    """)
    assert nb.value("scores") == [1, 2]
    assert "differs" in nb.fail(f"{run('score = rank')}\nprint(score)").error
    nb.run(f"{run('score = rank')}\n{run('score = 5')}\nassert score == 5")
    nb.run(f"def objective():\n  total = 0\n  {run('total += 1')}\n  return total")
    assert "a variable of the function" in nb.fail("objective()").error


def test_a_part_is_reset_even_to_the_value_that_the_notebook_has(nb):
    nb.run("state = {'best': 0, 'rate': 1}")
    nb.step("state['best'] = rank + 1")
    nb.run("state['best'] = 0")
    assert nb.value("state['best']") == 0 and nb.on_cores("state['best']") == [0, 0]


def test_a_list_by_rank_never_turns_into_one_core_s_value_by_itself(nb):
    nb.step("log = [0]", "--out log")
    nb.step("log.append(1)")
    assert "list by rank" in nb.fail("log[0]").error
    nb.failing_step("log = [2]; 1 / 0", "--out log")
    assert "ended without giving it" in nb.fail("log[0]").error
    nb.step("log = [3]")
    assert nb.value("log") == [3]


def test_a_module_that_only_a_step_imported_comes_as_the_cores_have_it(nb):
    (nb.folder / "config_3.py").write_text("import threading\nLOCK, EPOCHS = threading.Lock(), 1")
    nb.step("import importlib; importlib.invalidate_caches(); import config_3; config_3.EPOCHS = 2")
    nb.run("config_3.EPOCHS += 1")
    assert nb.on_cores("config_3.EPOCHS") == [3, 3]


def test_a_core_that_died_while_idle_is_reported_by_the_read(nb):
    nb.run("score = 0")
    nb.step("score = 1")
    nb.run(f"os.kill({nb.core_pids()[1]}, 9)")
    output = nb.fail("score")
    assert "Rank 1 was killed" in output.stderr and "lost" in output.error


@pytest.mark.skipif(not CASES.exists(), reason="these notebooks are not part of the project")
def test_the_notebooks_about_values_hold(nb):
    play = runpy.run_path(CASES / "play.py")
    start, *parts = re.split(r"(?m)^#### \S+\n", (CASES / "values.txt").read_text())
    player = object.__new__(play["Kernel"])
    player.client = nb.client
    for case in parts:
        nb.clear()
        (nb.folder / "submission.csv").unlink(missing_ok=True)
        nb.run(play["START"] + start)
        cells, _, check = case.rpartition("\n?? ")
        results = [player.run(cell) for cell in cells.split("\n--\n")]
        nb.run(play["JUDGE"].format(*map(list, zip(*results, strict=True))))
        assert nb.value(f"bool({check.strip()})"), case
