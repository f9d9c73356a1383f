"""An OOM under `%%tpu_step` gets one diagnosis, which uses what the run knew."""

import pytest
from kernel import step_cell
from pasting import paste, printed_advice

MESSAGE = "Ran out of memory in memory space hbm. Used 24.61G of 15.98G hbm."
LOOP = """
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for step, x in enumerate(pl.MpDeviceLoader(DataLoader(torch.ones(999, 4), CFG.batch_size), device)):
    model(x).sum().backward()
    xm.optimizer_step(optimizer)
    if step == 2:
        {}
"""


@pytest.fixture
def nb(nb):
    nb.run("%config StepMagics.sizing_seconds = 0")
    return nb


def fail(nb, statement):
    nb.run("class CFG:\n    batch_size = 64")
    return nb.failing_step(LOOP.format(statement))


def test_the_diagnosis_speaks_of_the_run(nb):
    output = fail(nb, f"raise ValueError({MESSAGE!r})")
    [diagnosis] = [data["text/plain"] for data in output.displays]
    for phrase in ("all 2 cores", "step 3", "cell line 8", "CFG.batch_size", "normalisation"):
        assert phrase in diagnosis
    assert "Traceback" not in output.error
    assert nb.value("xla_magics.last_run().diagnosis.batch") == 64
    assert "CFG.batch_size" in nb.run("%tpu_explain").text


def test_a_real_failure_to_allocate_names_what_was_lost_and_is_not_called_hbm(nb):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))"
    output = fail(nb, f"{limit}; huge = x.sum().expand(2**22, 2**22) + 1")
    shown = [data["text/plain"] for data in output.displays]
    diagnosis, foreseen = (text for text in shown if "Why" in text)
    assert foreseen.startswith("Would run out of TPU memory") and "Try" not in diagnosis
    assert "`model`" in diagnosis and "HBM)" not in diagnosis
    assert nb.value("xla_magics.last_run().diagnosis.kind") == "host_ram"
    assert nb.on_cores("'model' in vars()") == [False, False]


def test_a_killed_core_is_only_likely_to_be_out_of_memory(nb):
    fail(nb, "os.kill(os.getpid(), 9)")
    assert nb.value("(d := xla_magics.last_run().diagnosis).kind, d.ambiguous") == (
        "host_ram",
        True,
    )


def test_words_about_memory_in_a_source_line_cost_nothing(nb):
    output = nb.failing_step(f"kept = 1\nmessage = {MESSAGE!r}; 1 / 0")
    assert "ZeroDivisionError" in output.error
    (shown,) = output.displays  # and no diagnosis
    assert shown["text/plain"].startswith("Variables where it failed")
    assert nb.on_cores("kept") == [1, 1]


def test_the_advice_works_as_it_is_printed(nb):
    nb.run("""
        class CFG:
            BATCH_SIZE = 64
        def make_loader(cfg):
            return pl.MpDeviceLoader(DataLoader(torch.ones(256, 4), cfg.BATCH_SIZE), device)
    """)
    cell = f"""
model = nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters())
for x in make_loader(CFG):
    optimizer.zero_grad()
    model(x).mean().backward()
    xm.optimizer_step(optimizer)
    if len(x) == 64:
        raise ValueError({MESSAGE!r})
"""
    output = nb.failing_step(cell)
    assert "plain code" in output.html and "Sizing" not in str(output.messages)
    nb.run(paste(nb, printed_advice(output)[1], "", step_cell(cell)))
    assert nb.value("xla_magics.last_run().steps") == 4


def test_a_failure_in_validation_is_advised_on_as_one(nb):
    nb.run("TRAIN_BS, VALID_BS = 8, 32")
    output = nb.failing_step(f"""
model = nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(model.parameters())
for x in pl.MpDeviceLoader(DataLoader(torch.ones(16, 4), TRAIN_BS), device):
    model(x).mean().backward()
    xm.optimizer_step(optimizer)
with torch.no_grad():
    for x in pl.MpDeviceLoader(DataLoader(torch.ones(64, 4), VALID_BS), device):
        model(x)
        raise ValueError({MESSAGE!r})
""")
    assert "in evaluation after step 2" in output.text and "VALID_BS = " in output.text
    assert "--accumulate" not in output.text


def test_a_typo_after_an_oom_marks_no_second_one(nb):
    nb.run("%hbm_watch")
    nb.fail(f"raise ValueError({MESSAGE!r})")
    for typo in ("%tpu_explian", "%tpu_explain --bach 8", "pritn(1)", "1 +", "%%tpu_step\n1 +"):
        nb.fail(typo)
    nb.run("time.sleep(1.5)\n%hbm_watch stop")
    assert nb.value("sum(each.events.count('oom') for each in xla_magics.timeline())") == 1
