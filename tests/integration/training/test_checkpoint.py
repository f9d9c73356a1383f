"""A run that is stopped or killed, and resumed, ends with the weights of an unbroken one."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from kernel import IMPORTS, Kernel, step_cell

from xla_magics.training.cue_records import TO_A_SAVE

SAMPLE_LOADS = 24  # by which a resume recognises its data
NOTEBOOK = """
import hashlib
from pathlib import Path
import torch_xla.distributed.xla_multiprocessing as xmp

class Noisy(Dataset):
    def __init__(self):
        self.x, self.own = torch.arange(96 * 8.0).reshape(96, 8).sin(), np.random.default_rng()
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        with open(f"loads{rank}", "a") as file:
            file.write(".")
        noise = torch.randn(8) + np.random.rand() + random.random() + self.own.random()
        return self.x[index] + noise / 10, index % 3

def train(folder, workers=0, on_device=True, each_step=lambda run: None, prepare=None, **options):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3)
    model = (prepare or (lambda model: model.to(device)))(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=40)
    data, seen = Noisy(), {"epochs": 0, "total": torch.zeros((), device=device)}
    sampler = DistributedSampler(data, world_size, rank)
    loader = DataLoader(data, 8 // min(world_size, 2), sampler=sampler, num_workers=workers)
    parts = dict(model=model, optimizer=optimizer, scheduler=scheduler, seen=seen)
    run = xla_magics.Checkpoint(folder, **parts, **options)
    for epoch in run.epochs(3):
        sampler.set_epoch(epoch)
        seen["epochs"] += 1
        for x, y in run.batches(pl.MpDeviceLoader(loader, device) if on_device else loader):
            each_step(run)
            optimizer.zero_grad()
            scale = np.random.uniform(0.5, 1) + torch.randn(8) / 10
            loss = F.cross_entropy(model(x.to(device) * scale.to(device)), y.to(device))
            loss.backward()
            xm.optimizer_step(optimizer) if device.type == "xla" else optimizer.step()
            scheduler.step()
            seen["total"] = seen["total"] + loss.detach()
            xla_magics.log(loss=loss)
            if not on_device and device.type == "xla":
                torch_xla.sync()
    weights = b"".join(t.cpu().numpy().tobytes() for t in model.state_dict().values())
    return hashlib.md5(weights).hexdigest(), seen["epochs"], seen["total"].item()

def slow_from(step):
    def each_step(run):
        if run.step >= step:
            time.sleep(0.4)
    return each_step

def outlasts(budget, step):  # so that the budget ends within this epoch, on any machine
    def each_step(run):
        if run.step == step:
            time.sleep(budget + 1)
    return each_step

def wait_for_the_stop():
    Path(f"waiting{rank}").touch()
    while len([*Path().glob("waiting*")]) < world_size:  # independent cores come one by one
        time.sleep(0.01)
    print("All cores are waiting.", flush=True)
    while not Path("released").exists():
        time.sleep(0.01)

def waits_at(step):
    def each_step(run):
        if run.step == step:
            wait_for_the_stop()
    return each_step
"""


@pytest.fixture
def nb(nb, tmp_path):
    nb.run(f"os.chdir({str(tmp_path)!r})" + NOTEBOOK)
    return nb


def press_stop(nb, code, flags="", cores=2):
    """The output of a cell that is stopped while every core stands in `wait_for_the_stop`."""
    released = Path(nb.value("os.getcwd()"), "released")
    nb.start(step_cell(code, flags, cores))
    nb.read(until="All cores are waiting.")
    nb.interrupt()
    nb.read(until=TO_A_SAVE)
    released.touch()
    return nb.read()


def saved_step(output):
    return int(re.search(r"Saved \S+ at step (\d+)", output.stderr)[1])


@pytest.mark.parametrize(
    ("how", "flags", "cores"),
    [
        ("workers=2", "", 2),
        ("workers=0", "", 2),
        ("on_device=False", "--accumulate 2", 2),
        ("prepare=xla_magics.shard", "--spmd", 2),
        ("workers=1", "--independent", 2),
        ("on_device=False, workers=2", "", 0),
    ],
)
def test_a_stopped_run_goes_on_bit_for_bit(nb, tmp_path, how, flags, cores):
    unbroken = nb.on_cores(f"train('whole', {how})", flags, cores)
    metrics = nb.value("xla_magics.last_run().metrics")
    batches_per_step = 2 if "accumulate" in flags else 1
    waited = 12 // batches_per_step + 1  # the second step of the second epoch
    output = press_stop(nb, f"train('ckpt', {how}, each_step=waits_at({waited}))", flags, cores)
    assert "Stopped." in output.error and "may not equal" not in output.text
    (tmp_path / "loads0").unlink()
    output = nb.step(
        f"answer = train('ckpt', {how})", f"{flags} --out answer" + " --fresh" * bool(cores), cores
    )
    assert nb.value("answer") == unbroken
    assert nb.value("xla_magics.last_run().metrics") == metrics != {}
    batch = 2 * batches_per_step
    places = re.findall(r"Resumed ckpt\S* from (.*)\.", output.text)
    runs = 2 if "independent" in flags else 1
    assert places == [f"step {waited + 1} (epoch 1, batch {batch})"] * runs
    if "independent" not in flags:
        loads = len((tmp_path / "loads0").read_text()) - SAMPLE_LOADS
        assert loads == (24 - batch) * 8 // len(unbroken)


def test_a_killed_run_goes_on_in_a_new_kernel_from_a_read_only_folder(nb, tmp_path):
    unbroken = nb.on_cores("train('whole', workers=1)")
    pids = nb.core_pids()
    nb.start(step_cell("train('first', workers=1, every='0.5s', each_step=slow_from(13))"))
    while not any(tmp_path.glob("first/save-00000[3-9]")):
        time.sleep(0.05)
    os.kill(pids[0], signal.SIGKILL)
    assert "SIGKILL" in nb.read().error
    before = {path: path.read_bytes() for path in tmp_path.glob("first/*/*")}
    with Kernel(tmp_path) as second:
        second.run(IMPORTS + NOTEBOOK)
        code = "xmp.spawn(lambda _: answer.append(train('second', workers=2, resume_from='first')))"
        output = second.step(f"answer = []\n{code}", "--out answer")
        assert "Resumed first from step" in output.stderr
        assert second.value("[own[0] for own in answer]") == unbroken
    assert before == {path: path.read_bytes() for path in tmp_path.glob("first/*/*")}


def test_a_budget_saves_and_shared_state_is_written_once(nb, tmp_path):
    wide = "prepare=lambda model: model.append(nn.Linear(3, 9999)).to(device)"
    output = nb.step(f"train('ckpt', each_step=outlasts(8, step=2), {wide})", "--budget 8")
    assert nb.value("xla_magics.last_run().status") == "budget"
    assert saved_step(output) == nb.value("xla_magics.last_run().steps") > 0
    first, second = (
        path.stat().st_size for path in sorted(max(tmp_path.glob("ckpt/*")).glob("*.pt"))
    )
    assert first > 3 * 4 * 9999 * 4 > 20 * second

    before = {path: path.read_bytes() for path in tmp_path.glob("ckpt/*/*")}
    assert "saved on 2 cores" in nb.failing_step(f"train('ckpt', {wide})", cores=0).error
    assert "another `model`: `4.weight`" in nb.failing_step("train('ckpt')").error
    assert "without --independent" in nb.failing_step("train('ckpt')", "--independent").error
    assert before == {path: path.read_bytes() for path in tmp_path.glob("ckpt/*/*")}


def test_a_stop_in_validation_waits_for_the_epochs_end(nb):
    code = """
        model = nn.Linear(1, 1).to(device)
        optimizer, best = torch.optim.SGD(model.parameters()), {}
        run = xla_magics.Checkpoint("ckpt", model=model, optimizer=optimizer, best=best)
        for epoch in run.epochs(9):
            for x in run.batches(pl.MpDeviceLoader(DataLoader(torch.ones(4, 1)), device)):
                model(x).sum().backward()
                xm.optimizer_step(optimizer)
            for x in pl.MpDeviceLoader(DataLoader(torch.ones(8, 1)), device):
                wait_for_the_stop()
            best["score"] = np.float64(0.5)
    """
    assert "Saved ckpt at step 4 (epoch 1, batch 0)" in press_stop(nb, code).stderr
    assert nb.value("float(xla_magics.Checkpoint.read('ckpt')['best']['score'])") == 0.5


def test_a_stop_between_two_epochs_names_the_save_that_stands(nb):
    code = """
        model = nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        run = xla_magics.Checkpoint("ckpt", model=model, optimizer=optimizer)
        for epoch in run.epochs(2):
            if epoch == 1:
                wait_for_the_stop()
            for x in run.batches(pl.MpDeviceLoader(DataLoader(torch.ones(4, 1)), device)):
                model(x).sum().backward()
                xm.optimizer_step(optimizer)
    """
    output = press_stop(nb, code)
    assert "Stopped." in output.error and "since the save of step 4." in output.stderr
    assert "from step 4 (epoch 1, batch 0)" in nb.step(code).stderr


@pytest.mark.parametrize("cores", [2, 0])
def test_a_loop_that_breaks_when_time_is_up_has_been_saved(nb, cores):
    code = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        run = xla_magics.Checkpoint(folder, model=model, optimizer=optimizer, scheduler=scheduler)
        for epoch in run.epochs(2):
            for x in run.batches(DataLoader(torch.randn(30, 4), shuffle=True)):
                optimizer.zero_grad()
                model(x.to(device)).square().sum().backward()
                optimizer.step()
                device.type == "xla" and torch_xla.sync()
                time.sleep(pause)
                if xla_magics.time_is_up():
                    break
            scheduler.step()
        answer = run.is_finished, model[1].weight.tolist()
    """
    nb.step(
        f"folder, pause = 'whole', 0\n{code}".replace("\n        ", "\n"), "--out answer", cores
    )
    unbroken = nb.value("answer")
    cell = f"folder, pause = 'ckpt', 0.2\n{code}".replace("\n        ", "\n")
    output = nb.step(cell, "--out answer --budget 2", cores)
    assert "is not finished" in output.stderr and 0 < saved_step(output) < 30
    assert not nb.value("answer[0][0]")
    nb.step(cell.replace("0.2", "0"), "--out answer", cores)
    assert nb.value("answer") == unbroken


def test_threads_say_that_they_may_not_be_exact(tmp_path):
    with Kernel(tmp_path, XLA_MAGICS_THREADS="1") as nb:
        nb.run(IMPORTS + NOTEBOOK)
        code = "train('ckpt', workers=1, each_step=waits_at(3))"
        assert "share NumPy's" in press_stop(nb, code, "--independent").stderr
        assert nb.step("train('ckpt', workers=1)", "--independent").stderr.count("Resumed") == 2


def test_a_fit_judges_the_loop_and_leaves_a_finished_checkpoint_alone(nb, tmp_path):
    nb.step("train('ckpt')")
    before = sorted(tmp_path.glob("ckpt/*"))
    assert "already finished" in nb.step("train('ckpt')").stderr
    capture = nb.trace("train('ckpt', each_step=lambda run: xla_magics.time_is_up())")
    assert capture.optimizer_name == "AdamW" and not capture.ended
    assert before == sorted(tmp_path.glob("ckpt/*"))


@pytest.mark.parametrize("where", ["", "%%tpu_step --cores 2\n"])
def test_a_checkpoint_from_an_earlier_cell_serves_a_loop_that_is_run_again(nb, where):
    nb.run(where + "seen = []; run = xla_magics.Checkpoint('ckpt', values={'seen': seen})")
    code = "for epoch in run.epochs({}):\n    seen.append(epoch)\nanswer = seen"
    nb.step(code.format(2))
    assert "Resumed" in nb.step(code.format(3), "--out answer").stderr
    assert nb.value("answer") == [[0, 1, 2]] * 2


def test_shards_that_differ_by_rank_are_each_kept(nb):
    nb.run("from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP")
    how = "prepare=lambda model: FSDP(model.to(device))"
    unbroken = nb.on_cores(f"train('whole', {how})")
    press_stop(nb, f"train('ckpt', {how}, each_step=waits_at(13))")
    assert nb.on_cores(f"train('ckpt', {how})") == unbroken and unbroken[0][0] != unbroken[1][0]


def test_a_folder_of_version_1_goes_on_as_it_did(nb, tmp_path):
    released = Path(__file__).parents[2] / "checkpoint_version_1"
    shutil.copytree(released / "ckpt", tmp_path / "ckpt")
    nb.run((released / "cell.txt").read_text())
    output = nb.failing_step("train('ckpt', dies_at=(2, 1))")  # it leaves a save of this version
    assert "Resumed ckpt from step 6 (epoch 1, batch 2)" in output.stderr
    expected = json.loads((released / "unbroken.json").read_text())
    assert nb.on_cores("train('ckpt')") == [pytest.approx(own, abs=1e-5) for own in expected]


UNLISTED = """
import copy
from tqdm import tqdm
torch.manual_seed(0), np.random.seed(0), random.seed(0)
layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)
model = PREPARE(nn.Sequential(*layers), device)
model[0].requires_grad_(False)
ema = PREPARE(copy.deepcopy(model), device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
base = PREPARE(nn.Linear(8, 9999).requires_grad_(False), device)
data, count, losses, best = Noisy(), 0, [], None
sampler = DistributedSampler(data, world_size, rank)
run = xla_magics.Checkpoint(FOLDER, values={})
for epoch in run.epochs(4):
    sampler.set_epoch(epoch)
    if epoch == 1:
        model[0].requires_grad_(True)
    loader = pl.MpDeviceLoader(DataLoader(data, 32 // world_size, sampler=sampler), device)
    total = torch.zeros((), device=device)
    for number, (x, y) in enumerate(tqdm(run.batches(loader))):
        if (epoch, number) == (1, 0) and IS_STOPPED:
            wait_for_the_stop()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x + base(x).mean()), y)
        loss.backward()
        xm.optimizer_step(optimizer)
        for average, weight in zip(ema.parameters(), model.parameters()):
            average.data.lerp_(weight.data, 0.1)
        total, count = total + loss.detach(), count + number
    losses.append(total)
    plateau.step(-epoch)
    if epoch == 0:
        best = {name: each.clone() for name, each in model.state_dict().items()}
    if epoch == 2:
        break
tensors = *model.state_dict().values(), *ema.parameters(), *best.values(), *losses
assert all(each.is_xla for each in tensors)
answer = [count, *(number for each in tensors for number in each.cpu().flatten().tolist())]
"""


@pytest.mark.parametrize("flags", ["", "--spmd"])
def test_what_the_loop_carries_on_the_device_is_saved_without_being_listed(nb, tmp_path, flags):
    prepare = "xla_magics.shard(model)" if flags else "model.to(device)"
    nb.run(f"PREPARE = lambda model, device: {prepare}\nFOLDER, IS_STOPPED = 'whole', False")
    assert "finishes the run" in nb.step(UNLISTED, f"{flags} --out answer").stderr
    # Under SPMD, the order in which the tensors were made can change the last bit of a sum.
    unbroken = [pytest.approx(own, rel=0, abs=1e-6 if flags else 0) for own in nb.value("answer")]
    nb.run("FOLDER, IS_STOPPED = 'ckpt', True")
    press_stop(nb, UNLISTED, flags)
    nb.run("IS_STOPPED = False")
    for flag, phrase in (("--fresh", "(epoch 1, batch 1)"), ("", "already finished")):
        output = nb.step(UNLISTED, f"{flags} {flag} --out answer")
        assert phrase in output.stderr and "cannot keep" not in output.stderr
        assert nb.value("answer") == unbroken
    assert max(path.stat().st_size for path in tmp_path.glob("ckpt/*/*.pt")) < 8 * 9999 * 4


WRAPPED = """
import timm.optim
torch.manual_seed(0), np.random.seed(0), random.seed(0)
model, gain = nn.Linear(8, 3).to(device), nn.Parameter(torch.ones(3, device=device))
optimizer = timm.optim.Lookahead(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), k=3)
decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
once_an_epoch = torch.optim.SGD([gain], 0.1)
data = Noisy()
loader = DataLoader(data, 12, sampler=DistributedSampler(data, world_size, rank))
run = xla_magics.Checkpoint(FOLDER, model=model, optimizer=optimizer, decay=decay)
for epoch in run.epochs(3):
    for x, y in run.batches(pl.MpDeviceLoader(loader, device)):
        if (epoch, run.batch) == (1, 1) and IS_STOPPED:
            wait_for_the_stop()
        optimizer.zero_grad()
        F.cross_entropy(model(x) * gain, y).backward()
        xm.optimizer_step(optimizer)
        decay.step()
    xm.optimizer_step(once_an_epoch, barrier=True)
    once_an_epoch.zero_grad()
answer = [each.tolist() for each in (*model.parameters(), gain)]
"""


def test_a_wrapped_optimizer_and_each_core_s_pending_gradients_go_on(nb):
    nb.run("FOLDER, IS_STOPPED = 'whole', False")
    nb.step(WRAPPED, "--out answer")
    unbroken = nb.value("answer")
    nb.run("FOLDER, IS_STOPPED = 'ckpt', True")
    press_stop(nb, WRAPPED)
    nb.run("IS_STOPPED = False")
    assert "(epoch 1, batch 2)" in nb.step(WRAPPED, "--fresh --out answer").stderr
    assert nb.value("answer") == unbroken


def test_a_budget_counts_steps_as_the_checkpoint_does(nb):
    assert saved_step(press_stop(nb, "train('ckpt', each_step=waits_at(2))")) == 3
    output = nb.step("train('ckpt', each_step=outlasts(4, step=5))", "--budget 4")
    assert f"after step {saved_step(output)}," in output.stdout
    assert saved_step(output) == 3 + nb.value("xla_magics.last_run().steps")
