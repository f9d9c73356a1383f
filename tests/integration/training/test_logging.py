"""`log`, `time_is_up` and `--until`."""

import json
import re

import pytest
from kernel import step_cell

LOOP = """
def train(each_step, steps=30, lr=0.1):
    torch.manual_seed(0)
    model = nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    loader = DataLoader(torch.full((steps, 2), rank + 1.0) / 4)
    for step, x in enumerate(pl.MpDeviceLoader(loader, device), 1):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        xm.optimizer_step(optimizer)
        if each_step(step, loss) is True:
            return step
"""
RUN = "xla_magics.last_run()"


@pytest.fixture
def nb(nb):
    nb.run(LOOP)
    return nb


def test_the_ranks_values_are_averaged_with_no_wait_and_no_compile(nb):
    nb.step(
        "kept = []; train(lambda _, loss: kept.append(loss)); own = [t.item() for t in kept]",
        "--out own",
    )
    code = """
        def each_step(step, loss):
            xla_magics.log(loss=loss, rank=rank, lr=np.float32(0.5))
            if rank == 0 and step % 10 == 0:
                xla_magics.log(first=loss)
        train(each_step)
    """
    nb.step(code, "--fresh")
    metrics, (first, second) = nb.value(f"{RUN}.metrics"), nb.value("own")
    assert metrics["loss"] == [
        (n + 1, pytest.approx((first[n] + second[n]) / 2)) for n in range(30)
    ]
    assert metrics["first"] == [(step, pytest.approx(first[step - 1])) for step in (10, 20, 30)]
    assert metrics["rank"] == metrics["lr"] == [(step, 0.5) for step in range(1, 31)]
    assert nb.value(f"{RUN}.findings") == ()
    compilations = nb.value(f"{RUN}.compilations")
    nb.step("train(lambda *_: None)", "--fresh")
    assert compilations == nb.value(f"{RUN}.compilations")


@pytest.mark.parametrize("mode", ["", "torch_xla.experimental.eager_mode(True)"])
def test_a_value_is_that_of_the_call_whatever_is_written_to_it_later(nb, mode):
    code = f"""
        {mode or "pass"}
        one = torch.ones((), device=device, requires_grad=True)
        total, plain = one * 0, torch.zeros(1, device=device, dtype=torch.bfloat16)
        for step in range(1, 6):
            total += one
            plain += 1
            reduced = one * 3
            xla_magics.log(total=total, plain=plain, reduced=reduced, step=step)
            with torch.no_grad():
                xm.all_reduce("sum", [reduced])
            torch_xla.sync()
            xla_magics.log(synced=total, step=step)
    """
    nb.step(code)
    counted, threes = [(n, n) for n in range(1, 6)], [(n, 3) for n in range(1, 6)]
    expected = {"total": counted, "plain": counted, "synced": counted, "reduced": threes}
    assert nb.value(f"{RUN}.metrics") == expected


def test_independent_ranks_are_kept_apart_and_a_batch_is_refused(nb):
    code = "xm.add_step_closure(lambda: xla_magics.log(fold=rank)); train(lambda *_: None, 2)"
    nb.step(code, "--independent")
    assert nb.value(f"{RUN}.metrics") == {"fold/rank0": [(0, 0)], "fold/rank1": [(0, 1)]}
    error = nb.failing_step("xla_magics.log(loss=torch.ones(4, device=device))").error
    assert "`loss` has shape [4]" in error


def test_a_value_that_is_not_finite_is_said_at_once(nb):
    code = """
        def each_step(step, loss):
            xla_magics.log(loss=loss / (step < 4))
            time.sleep(0.1)
        train(each_step, 9999)
    """
    nb.start(step_cell(code))
    nb.read(until="`loss` was inf at step 4", timeout=60)
    nb.interrupt()
    assert "[not_finite]" in nb.read().text


@pytest.mark.parametrize("flags", ["", "--spmd"])
def test_weights_that_are_not_finite_are_found_with_no_call(nb, flags):
    output = nb.step("train(lambda *_: None, lr=1e30); train(lambda *_: None)", flags)
    assert nb.value(f"[finding.kind for finding in {RUN}.findings]") == ["not_finite"]
    assert "The weights are not finite" in output.text


def test_the_watch_shows_the_pace_and_the_values_and_logs_them(nb, tmp_path):
    path = tmp_path / "watch.jsonl"
    code = "train(lambda _, loss: (xla_magics.log(loss=loss), time.sleep(0.1)), 60)"
    output = nb.run(
        f"%hbm_watch --interval 0.3 --log {path}\n"
        f"get_ipython().run_cell_magic('tpu_step', '--cores 2', {code!r})"
    )
    nb.run("%hbm_watch stop")
    live = [m["content"].get("data", {}).get("text/plain", "") for m in output.messages]
    paces = re.findall(
        r"step (\d+) · ([\d.]+) steps/s · about ([\d.]+) s left.* loss ", "\n".join(live)
    )
    step, rate, left = map(float, paces[len(paces) // 2])
    assert 2 < rate <= 11 and left == pytest.approx((60 - step) / rate, abs=1)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    logged = [tuple(pair) for each in records for pair in each.get("metrics", {}).get("loss", ())]
    assert logged == nb.value(f"{RUN}.metrics['loss']")
    assert "step 60 · loss " in nb.run(f"%hbm_watch show {path}").text


def test_time_is_up_at_the_same_step_on_every_core_and_the_cell_wraps_up(nb):
    code = """
        def each_step(step, loss):
            time.sleep(0.02 * rank)
            if rank == 0:
                xla_magics.time_is_up()
            return xla_magics.time_is_up()
        stopped_at = train(each_step, 99999)
        time.sleep(1)
        total = xm.mesh_reduce("steps", stopped_at, sum)
    """
    assert nb.on_cores("xla_magics.time_is_up()") == [False, False]
    output = nb.step(code, "--budget 2 --out stopped_at,total")
    assert "10 minutes to wrap up" in output.stderr and nb.value(f"{RUN}.status") == "ok"
    [step], total = set(nb.value("stopped_at")), nb.value("total[0]")
    assert total == 2 * step < 1000
    endless = "while True:\n    xla_magics.time_is_up(); torch_xla.sync()"
    assert "Timed out" in nb.failing_step(endless, "--budget 0.5 --timeout 2").error


def test_until_counts_from_the_kernels_start(nb):
    age = nb.value("time.time() - __import__('psutil').Process().create_time()")
    nb.step("train(lambda *_: time.sleep(0.1), 9999)", f"--until {age + 4:.0f}")
    assert nb.value(f"{RUN}.status") == "budget" and nb.value(f"{RUN}.steps") < 50


@pytest.mark.parametrize("cores_live", [True, False])
def test_with_no_time_left_the_cell_is_skipped_and_leaves_no_earlier_results(nb, cores_live):
    nb.step("preds = 1", "--out preds")
    if not cores_live:
        nb.run("%tpu_reset")
    pids = nb.core_pids()
    output = nb.step("print('ran')\npreds = 2", "--until 1s --out preds --fresh", cores=1)
    assert "ran\n" not in output.stdout and "before any step had run" in output.stdout
    assert nb.value(f"{RUN}.status, {RUN}.unset, 'preds' in dir()") == ("budget", ("preds",), False)
    assert nb.core_pids() == pids
    nb.fail("%tpu_pull preds")
