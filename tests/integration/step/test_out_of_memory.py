"""An OOM under `%%tpu_step` gets one diagnosis, which uses what the run knew."""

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
    [diagnosis] = [d["text/plain"] for d in output.displays if "hidden" not in d["text/plain"]]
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
    assert "ZeroDivisionError" in output.error and output.displays == []
    assert nb.on_cores("kept") == [1, 1]
