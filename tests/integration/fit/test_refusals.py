"""Where `%%tpu_fit` cannot judge, it says why."""

import pytest
from kernel import fit_cell

STEP = "model = nn.Linear(2, 2).to(device); model(torch.ones(2, 2).to(device)).sum().backward()"


@pytest.mark.parametrize(
    ("flags", "cell", "phrase"),
    [
        ("--tpu v5e", STEP, "Did you mean v5e-8"),
        ("--batch BACH", STEP, "Nearest: `BATCH`"),
        ("--batch 64", STEP, "not a variable"),
        ("--try BATCH", STEP, "lists no values"),
        ("--margin 100", STEP, "percentage"),
        ("--finish --no-compile", STEP, "needs libtpu"),
        ("", "x = 1", "ran no step"),
        ("", "x = 1\nabsent(x)", "line 3, in <module>: absent(x)"),
        ("", "os.abort()", "SIGABRT"),
        ("", f"while True:\n    {STEP}", "no step boundary"),
    ],
)
def test_refusal(nb, flags, cell, phrase):
    nb.run("BATCH = 8")
    assert phrase in nb.fail(fit_cell(cell, flags)).text
    assert nb.value("'fit' in vars()") is False and nb.descendants() == []


def test_a_batch_that_changes_no_shape_ends_the_search(nb):
    nb.run("BATCH = 8")
    assert "changes no shape" in nb.fail(fit_cell(STEP, "--batch BATCH")).text
    assert nb.value("'fit' in vars()") is False and nb.descendants() == []


def test_the_line_magic_needs_an_earlier_step(nb):
    assert "No %%tpu_step cell" in nb.fail("%tpu_fit").text


def test_the_stop_button_ends_its_processes(nb):
    nb.start(fit_cell("time.sleep(600)"))
    nb.read(until="Tracing")
    nb.interrupt()
    assert "Stopped" in nb.read(timeout=15).error
    assert nb.descendants() == []
