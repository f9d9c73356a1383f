"""Where `--budget` ends a cell, what it keeps, and what it says."""

import pytest

BUILD = """
model = nn.Linear(4, 4).to(device)
optimizer = torch.optim.Adam(model.parameters())
"""
UPDATE = """
model(torch.randn(2, 4).to(device) + rank).square().mean().backward()
xm.optimizer_step(optimizer, barrier=True)
optimizer.zero_grad()
"""


def indented(code, levels=1):
    return code.replace("\n", "\n" + "    " * levels) + "\n"


FUNCTION = f"def train(*_):{indented(BUILD)}    while True:{indented(UPDATE, 2)}"
LOOPS = {
    "range": "for _ in range(10**9):",
    "while": "while n >= 0:",
    "device loader": "for _ in pl.MpDeviceLoader(DataLoader(range(10**9)), device):",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_it_stops_between_iterations(nb, loop):
    ending = "scheduler.step()\nfor weight in model.parameters(): time.sleep(0.002)\nn += 1"
    scheduler = "scheduler, n = torch.optim.lr_scheduler.StepLR(optimizer, 9), 0\n"
    nb.step(BUILD + scheduler + LOOPS[loop] + indented(UPDATE + ending), "--budget 2s")
    adam = "int(optimizer.state[model.bias]['step'])"
    first, second = nb.on_cores(f"n, {adam}, scheduler.last_epoch, model.bias.grad")
    assert first == second == (*first[:1] * 3, None)


ONE_LINE = "; ".join([*UPDATE.split("\n")[1:-1], "n += 1"])


@pytest.mark.parametrize(
    "loop",
    [
        f"while True: {ONE_LINE}",
        f"def train():\n    global n\n    for _ in range(10**9): {ONE_LINE}\ntrain()",
        f"try:\n    while True: {ONE_LINE}\nexcept KeyboardInterrupt:\n    pass",
    ],
    ids=["while", "for in a function", "inside try"],
)
def test_a_loop_on_one_line_stops_between_iterations(nb, loop):
    nb.step(f"{BUILD}n = 0\n{loop}", "--budget 2s")
    assert nb.on_cores("n - int(optimizer.state[model.bias]['step'])") == [0, 0]


def test_a_stop_in_nested_bars_prints_no_traceback(nb):
    inner = "\nfor _ in tqdm(pl.MpDeviceLoader(DataLoader(range(4)), device), leave=False):"
    loops = "for _ in tqdm(range(10**6)):" + indented(inner + indented(UPDATE))
    output = nb.step(f"from tqdm.auto import tqdm{BUILD}{loops}", "--budget 2s --show all")
    assert "Traceback" not in output.text and "ended by its budget" in output.text


@pytest.mark.parametrize("cores", [0, 2])
def test_a_stop_that_lands_in_a_finalizer_is_not_lost(nb, cores):
    cell = """
        class Slow:
            def __del__(self):
                time.sleep(20)
        Slow()
        time.sleep(20)
        print("went on")
    """
    output = nb.failing_step(cell, "--timeout 1", cores)
    assert "Exception ignored" not in output.text and "went on" not in output.stdout


def test_a_compiled_model_stops_between_iterations(nb):
    compiled = "model, n = torch.compile(model, backend='openxla'), 0\n"
    body = UPDATE + "model(torch.ones(2, 4, device=device))\nn += 1"
    nb.step(BUILD + compiled + "while True:" + indented(body), "--budget 4s")
    steps = nb.value("xla_magics.last_run().steps")
    assert nb.on_cores("n") == [steps] * 2


def test_a_prediction_loop_after_a_collective_ends_at_a_step(nb):
    loop = "while True:\n    model(torch.ones(1, 4).to(device)).cpu()\n    torch_xla.sync()\n"
    nb.step(BUILD + "xm.broadcast_master_param(model)\n" + loop, "--budget 2s")
    assert nb.value("xla_magics.last_run().status, xla_magics.last_run().seconds < 20") == (
        "budget",
        True,
    )


def test_rank_0_may_be_scoring_alone(nb):
    alone = "while rank == 0:\n    torch_xla.sync()\nxm.rendezvous('scored')"
    assert "after step 1" in nb.step(BUILD + UPDATE + alone, "--budget 2s").stdout
    first, second = nb.on_cores("model.weight.tolist()")
    assert first == second


@pytest.mark.parametrize("call", ["model = train()", "xmp.spawn(train)"])
def test_a_function_s_model_is_kept_and_the_note_pulls_it(nb, call):
    nb.run("import torch_xla.distributed.xla_multiprocessing as xmp\n" + FUNCTION)
    note = nb.step(call, "--budget 2s").stdout
    assert "in `train`, called from cell line 2" in note
    [line] = (line for line in note.splitlines() if line.startswith("%"))
    steps = nb.value("xla_magics.last_run().steps")
    nb.run(line)
    assert (
        nb.value("[int(each['step']) for each in stopped_optimizer.state.values()]") == [steps] * 2
    )
    weights = nb.value("stopped_model.weight.tolist()")
    assert nb.on_cores("stopped_model.weight.is_xla") == [True, True]
    assert nb.on_cores("stopped_model.weight.tolist()") == [weights] * 2


def test_what_was_kept_leaves_the_device_to_a_cell_that_does_not_use_it(nb):
    nb.run(FUNCTION)
    nb.step("train()", "--budget 2s")
    nb.run("%tpu_pull stopped_model")
    nb.step("pass")
    state = "stopped_optimizer.state[stopped_model.weight]['exp_avg'].is_xla"
    assert (
        nb.on_cores(f"{state}, stopped_model.weight.is_xla, stopped_model.weight.tolist()")
        == [(False, False, nb.value("stopped_model.weight.tolist()"))] * 2
    )


def test_a_wrap_up_with_collectives_finishes(nb):
    handler = f"for n in range(9):{indented(UPDATE)}mean = xm.mesh_reduce('n', n + rank, np.mean)"
    cell = f"try:\n    while True:{indented(UPDATE, 2)}except KeyboardInterrupt:\n    "
    nb.step(BUILD + cell + indented(handler), "--budget 2s --out mean")
    assert nb.value("[*map(float, mean)]") == [8.5, 8.5]


def test_a_handler_inside_the_loop_gets_the_stop(nb):
    body = f"\ntry:{indented(UPDATE)}except KeyboardInterrupt:\n    saved = True\n    break"
    nb.step(BUILD + "while True:" + indented(body), "--budget 2s --out saved")
    assert nb.value("saved") == [True, True]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_bare_except_does_not_keep_the_cell_going(nb, depth):
    cell = "\ntry:" + indented(UPDATE) + "except:\n    pass"
    for _ in range(depth):
        cell = "\ntry:" + indented("\nwhile True:" + indented(cell)) + "except:\n    continue"
    nb.step(BUILD + "while True:" + indented(cell), "--budget 2s")
    first, second = nb.on_cores("model.weight.tolist()")
    assert first == second


def test_no_earlier_run_s_item_or_global_passes_for_this_one_s(nb):
    nb.run("""
        res, oof, history, STEPS = {}, np.zeros(2), [], 1
        def predict():
            global preds
            preds = [STEPS]
    """)
    cell = """
        res["train"] = STEPS
        for step in range(STEPS):
            history.append(step)
            torch_xla.sync()
        res["test"] = 0.5
        oof[:] = 1
        predict()
    """
    nb.step(cell, "--out res,oof,preds,history")
    nb.run("STEPS = 10**9")
    note = nb.step(cell, "--budget 1s --out res,oof,preds,history").stdout
    assert "did not run: `preds`" in note and "`oof` and `res['test']`" in note
    assert nb.value("res, 'preds' in globals(), 'oof' in globals()") == (
        [{"train": 10**9}] * 2,
        False,
        False,
    )
    assert nb.value("len(history[0]) > 2")


def test_the_note_says_what_was_not_saved_and_that_no_step_ran(nb):
    cell = """
        with open(f"rows{rank}.csv", "w") as rows:
            while True:
                xm.save(1, "last.pt")
                torch_xla.sync()
        xm.save(2, "final.pt")
    """
    output = nb.step(cell, "--budget 1s")
    assert "before any step had run" in output.stdout
    assert "Not saved, since it skipped: `xm.save(2, 'final.pt')`." in output.stdout
    assert "do not load" in output.stderr and "rows0.csv" in output.stderr


def test_the_cell_s_locals_are_its_globals(nb):
    assert nb.step("lr = 3\neval('lr', locals())", "--budget 1h").displays[0]["text/plain"] == "3"


@pytest.mark.parametrize("cores", [2, 0])
def test_messages_count_the_steps_that_were_resumed(nb, tmp_path, cores):
    cell = f"""
        model = nn.Linear(4, 4).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        run = xla_magics.Checkpoint({str(tmp_path)!r}, model=model, optimizer=optimizer)
        for epoch in run.epochs(EPOCHS):
            for x in run.batches(DataLoader(torch.ones(3, 4))):
                model(x.to(device)).sum().backward()
                optimizer.step()
                if device.type == "xla":
                    torch_xla.sync()
        time.sleep(PAUSE)
    """
    nb.run("EPOCHS, PAUSE = 1, 0")
    assert "to step" not in nb.step(cell, cores=cores).stdout
    nb.run("EPOCHS = 2")
    assert "3 steps, to step 6" in nb.step(cell, cores=cores).stdout
    nb.run("EPOCHS, PAUSE = 3, 99")
    if cores:
        error = nb.failing_step(cell, "--timeout 2").error
        assert "stands after step 9" in error and "cell line 11, after step 9" in error
    else:
        assert "after step 9." in nb.step(cell, "--budget 1s", cores).stdout


def test_the_budget_s_note_names_the_step_that_was_saved(nb, tmp_path):
    loop = f"for _ in run.batches(DataLoader(range(10**5))):{indented(UPDATE)}"
    run = f"run = xla_magics.Checkpoint({str(tmp_path)!r}, model=model, optimizer=optimizer)\n"
    for _ in range(2):
        output = nb.step(BUILD + run + loop, "--budget 2s")
    step = nb.value("xla_magics.last_run().step_number")
    assert f"at step {step:,} (" in output.stderr and f"after step {step:,}," in output.stdout
