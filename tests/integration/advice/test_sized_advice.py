"""After an OOM in `%%tpu_step`, each change is traced and sized, and works as it is printed."""

import re
import time

import pytest
from kernel import step_cell
from pasting import paste, printed_advice

GIB = 2**30
NOTEBOOK = """
class CFG:
    batch_size, max_len = 16, 256
class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return (x @ x.transpose(1, 2)).softmax(-1) @ x
def make():
    torch.manual_seed(0)
    return nn.Sequential(*(Block(8, 8) for _ in range(6)))
def batches(rows=32):
    return DataLoader(torch.ones(rows, CFG.max_len, 8), CFG.batch_size)
def fail_once(message):
    if os.path.exists("armed"):
        os.remove("armed")
        raise RuntimeError(message)
"""
CELL = """
model = {model}.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in pl.MpDeviceLoader({loader}, device):
    optimizer.zero_grad()
    {loss}.backward()
    xm.optimizer_step(optimizer)
    fail_once({message!r})
weights = [w.sum().item() for w in model.parameters()]
"""
HEADLINE = "Ran out of memory in memory space hbm. Used {}G of 15.75G hbm."
ADVICE = "{a.action: a.needed_bytes for a in xla_magics.last_run().diagnosis.advice}"


def cell(message=None, model="make()", loader="batches()", loss="model(x).square().mean()"):
    message = message or HEADLINE.format(40)
    return step_cell(CELL.format(**locals()), "--out weights", cores=1)


def fail(nb, code):
    (nb.folder / "armed").touch()
    return nb.fail(code)


@pytest.fixture
def nb(nb):
    nb.run(NOTEBOOK)
    nb.run("%config StepMagics.sizing_seconds = 300")
    return nb


def test_the_diagnosis_comes_at_once_and_then_its_changes_are_sized_and_run(nb):
    nb.run(cell())
    large = nb.value("weights[0]")
    output = fail(nb, cell())
    first = next(m["content"]["data"] for m in output.messages if "Why" in str(m["content"]))
    assert "Sizing the changes" in first["text/plain"] and "checkpointing" not in str(first)
    assert len(output.displays) == 1 and "Sizing" not in output.text

    needs = nb.value(ADVICE)
    assert next(iter(needs)) == "batch" and "gradients" not in needs
    assert needs["batch"] == pytest.approx(10 * GIB, rel=0.05)
    assert needs["sequence_length"] < 0.8 * 40 * GIB and needs["checkpointing"] < 0.8 * 40 * GIB
    assert "scaled to the error's figure" in output.text and "own names" not in output.text
    assert nb.run("%tpu_explain").text.strip() in output.text

    recompute = printed_advice(output, "checkpointing")[1][0]
    for _ in range(2):
        nb.run(cell().replace("optimizer =", f"{recompute}\noptimizer ="))
        assert nb.value("weights[0]") == pytest.approx(large, abs=1e-5)
    words, blocks = printed_advice(output)
    assert "to 4, and update once in 4 batches" in words
    nb.run(paste(nb, blocks, NOTEBOOK, cell()))
    assert nb.value("weights[0]") == pytest.approx(large, abs=1e-5)


def test_a_number_in_a_function_is_sized_too_and_a_refused_flag_is_not_advised(nb):
    nb.run("def literal():\n    return DataLoader(torch.ones(32, 256, 8), batch_size=16)")
    output = fail(nb, cell(loader="literal()", loss="model(x).square().mean().sqrt()"))
    words, [code] = printed_advice(output)
    assert "Fits" in words and re.search(r"batch_size=4\)  # In \[\d+\], line 2", code)
    assert "not shown to be a mean" in " ".join(output.text.split())
    assert "%%tpu_step --cores 1 --out weights --accumulate" not in output.text


def test_dropping_the_gradients_comes_first_where_that_is_enough(nb):
    nb.run("CFG.max_len, CFG.batch_size = 800, 2")
    wide = "nn.Sequential(nn.Linear(8, 2048), *(nn.Linear(2048, 2048) for _ in range(8)))"
    message = "Attempting to allocate 1.00M. That was not possible. There are 0B free."
    message += " Exceeded hbm capacity 350.00M"
    output = fail(nb, cell(message, wide, "batches(6)"))
    words, [code] = printed_advice(output)
    assert "Drop the gradients" in words and "Fits" in words
    assert code.startswith("optimizer.zero_grad()  #") and "--bf16" not in output.text


def test_where_no_batch_is_enough_the_other_changes_come_with_the_smallest(nb):
    nb.run("CFG.batch_size = 2")
    output = fail(nb, cell(HEADLINE.format(36), loader="batches(4)"))
    words, blocks = printed_advice(output)
    assert "Fits" in words and "to 1, and update once in 2 batches" in words
    assert "CFG.batch_size = 1" in blocks[0] and "--accumulate 2" in blocks[1]


def test_the_stop_button_and_the_time_limit_end_the_sizing_and_keep_the_diagnosis(nb):
    slow = cell(model="(time.sleep(0 if os.path.exists('armed') else 200) or make())")
    slow = slow.replace("os.path.exists('armed')", "'XLA_HLO_DEBUG' not in os.environ")
    (nb.folder / "armed").touch()
    nb.start(slow)
    nb.read(until="Sizing the changes")
    start = time.monotonic()
    nb.interrupt()
    output = nb.read()
    assert time.monotonic() - start < 30
    assert "Sizing was stopped" in output.text and "CFG.batch_size = " in output.text
    nb.run("%config StepMagics.sizing_seconds = 1")
    assert "Sizing took over 1 s" in fail(nb, slow).text
    assert not any("scratch" in " ".join(each.cmdline()) for each in nb.descendants())


def test_a_cell_that_cannot_be_traced_keeps_its_unsized_advice(nb):
    output = fail(nb, cell(model="(1 / ('XLA_HLO_DEBUG' not in os.environ) and make())"))
    assert "could not be sized" in output.text and "--accumulate" in output.text


def test_a_fit_answers_in_the_user_s_names(nb):
    nb.run("CFG.batch_size, CFG.max_len = 64, 8192")
    code = cell(loader="batches(192)").partition("\n")[2]
    text = nb.fit(code, "--no-compile --bf16").text
    assert "CFG.batch_size = " in text and "%%tpu_step --bf16 --accumulate" in text
    assert "BATCH" not in text


ACCELERATED = """
from accelerate import Accelerator
accelerator, model = Accelerator(gradient_accumulation_steps=CFG.grad_accum), make()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for x in accelerator.prepare(batches()):
    with {context}:
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    fail_once({message!r})
"""


@pytest.mark.parametrize("context", ["accelerator.accumulate(model)", "torch.enable_grad()"])
def test_an_accumulation_setting_is_changed_only_if_the_loop_obeys_it(nb, context):
    nb.run("CFG.grad_accum = 1")
    code = ACCELERATED.format(context=context, message=HEADLINE.format(40))
    output = fail(nb, step_cell(code, cores=1))
    code = printed_advice(output)[1][0]
    assert "CFG.batch_size = 4" in code
    assert ("CFG.grad_accum = 4" in code) == ("accumulate" in context)


def test_a_plain_loop_gets_the_flag_beside_an_unused_setting(nb):
    nb.run("CFG.grad_accum = 1")
    assert "grad_accum" not in (text := fail(nb, cell()).text) and "--accumulate 4" in text


def test_a_setting_that_equals_the_longest_traced_group_is_changed_too(nb):
    nb.run("CFG.grad_accum = 3")
    code = ACCELERATED.format(context="accelerator.accumulate(model)", message=HEADLINE.format(40))
    output = fail(nb, step_cell(code.replace("batches()", "batches(96)"), cores=1))
    assert "CFG.grad_accum = 12" in printed_advice(output)[1][0]
