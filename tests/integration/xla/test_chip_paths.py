"""Faults that only a chip's timing or host would show, provoked on the CPU's real runtime."""

import os

import psutil
import pytest
from kernel import IMPORTS, Kernel, step_cell, survivors

STEPS = """
model = nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    model(torch.ones(2).to(device)).sum().backward()
    xm.all_reduce("sum", [weight.grad for weight in model.parameters()])
    optimizer.step()
"""
# Seconds of compiling, and nothing to run.
SLOW_COMPILE = """
x = torch.ones(3).to(device)
parts = [(x * number).softmax(0).cumsum(0) for number in range(2, {parts})]
print("compiling")
torch_xla.sync()
time.sleep(600)
"""


@pytest.fixture(scope="module")
def real_all_reduce(tmp_path_factory):
    """One core with torch_xla's own all-reduce and token, as on a chip."""
    with Kernel(tmp_path_factory.mktemp("real"), XLA_ALWAYS_ALLREDUCE="1") as kernel:
        kernel.run(IMPORTS)
        yield kernel


def test_a_handler_of_a_stop_can_save_with_a_collective(real_all_reduce):
    cell = """
try:
    while True:
        step()
        torch_xla.sync()
except KeyboardInterrupt:
    saved = xm.all_reduce("sum", model.weight.detach(), 0.5).tolist()
"""
    real_all_reduce.failing_step(STEPS + cell, "--timeout 2", cores=1)
    assert real_all_reduce.on_cores("saved == (model.weight / 2).tolist()", cores=1) == [True]


def test_a_chip_s_count_follows_launches_and_not_tracing(real_all_reduce):
    cell = """
def account():
    launched = xla_magics.cluster.worker.current.current_core().launches.report()
    return sum(launched.counts.values()), launched.early_reads
step(); seen = [account()]
torch_xla.sync(); seen.append(account())
step(); model.weight.sum().item(); seen.append(account())
"""
    real_all_reduce.step(STEPS + cell, "--out seen", cores=1)
    assert real_all_reduce.value("seen") == [[(0, 0), (1, 0), (2, 1)]]


@pytest.mark.parametrize("presses_again", [False, True])
def test_a_stop_during_a_compile_waits_and_says_why(nb, presses_again):
    nb.step("kept = 1", cores=1)
    # On a fast machine too, it must outlast the second press.
    nb.start(step_cell(SLOW_COMPILE.format(parts=1000 if presses_again else 240), cores=1))
    nb.read(until="compiling")
    nb.interrupt()
    assert "A step is compiling" in nb.read(until="Press stop again").stderr
    if presses_again:
        nb.interrupt()
    assert ("`kept`" in nb.read().error) == presses_again


@pytest.mark.parametrize("ending", ["", "weight.sum().item()"])
def test_time_per_step_includes_the_wait_for_the_device(nb, ending):
    cell = f"""
        weight = torch.randn(900, 900).to(device)
        for number in range(21):
            weight = (weight @ weight @ weight).tanh()
            torch_xla.sync()
            if number == 0:
                xm.wait_device_ops()
                began = time.time()
        dispatched = time.time() - began
        {ending}
        xm.wait_device_ops()
        times = dispatched, time.time() - began
    """
    nb.step(cell, "--out times", cores=1)
    [(dispatched, done)] = nb.value("times")
    assert dispatched < done / 2, "the host did not run ahead"
    assert 0.6 < nb.value("xla_magics.last_run().seconds_per_step") / (done / 20) < 1.4


def test_batches_that_queue_up_are_no_leak(nb):
    nb.step(
        """
        class Data(Dataset):
            def __len__(self):
                return 99
            def __getitem__(self, index):
                time.sleep(0.06)
                return torch.ones(2**21)
        model = nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number, x in zip(range(16), pl.MpDeviceLoader(DataLoader(Data()), device)):
            optimizer.zero_grad()
            model(x.mean(1)).sum().backward()
            optimizer.step()
            time.sleep(0.13)
        """,
        cores=1,
    )
    assert "leak" not in nb.value("[finding.kind for finding in xla_magics.last_run().findings]")


def test_a_restart_ends_and_waits_for_all_that_the_cores_started(nb):
    nb.step("""
        import subprocess
        batches = iter(DataLoader(range(9), num_workers=1))
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    """)
    started = [c for pid in nb.core_pids() for c in psutil.Process(pid).children(recursive=True)]
    assert len(started) >= 4
    nb.step("pass", "--fresh")
    assert not survivors(started, 0)


def test_a_start_that_finds_the_chips_busy_is_tried_again(tmp_path):
    (tmp_path / "busy").touch()
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "def take_the_chip():\n"
        "    if os.path.exists('busy'):\n"
        "        os.write(2, b'open(/dev/vfio/0): Device or resource busy')\n"
        "        os._exit(1)\n"
        "os.register_at_fork(after_in_child=take_the_chip)"
    )
    with Kernel(tmp_path, PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}") as nb:
        nb.start(step_cell("print('running')"))
        nb.read(until="The TPU is busy")
        (tmp_path / "busy").unlink()
        assert "running" in nb.read().stdout


def test_a_host_with_chips_and_no_accelerator_type_can_rehearse_and_fit(tmp_path):
    (tmp_path / "chip").mkdir()
    (tmp_path / "chip/vendor").write_text("0x1ae0")
    (tmp_path / "chip/device").write_text("0x0063")
    (tmp_path / "sitecustomize.py").write_text(
        "import glob\n"
        "real = glob.glob\n"
        f"chips = ['{tmp_path}/chip/vendor']\n"
        "glob.glob = lambda p, **k: chips if '/sys/bus' in p else real(p, **k)"
    )
    flags = "--xla_tpu_use_enhanced_launch_barrier"
    with Kernel(tmp_path, PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}") as nb:
        nb.step("import os, torch\nx = torch.nn.Linear(2, 2).to(device)(torch.ones(2).to(device))")
        nb.run(f"import os\nos.environ['LIBTPU_INIT_ARGS'] = ' {flags}=true'  # as JAX leaves it")
        assert "Fits" in nb.run("%tpu_fit").text
        assert nb.step("given = os.environ['LIBTPU_INIT_ARGS']", "--out given").stderr == ""
        given = nb.value("given[0]")
    assert f"{flags}=false" in given and "async_all_gather" in given  # torch_xla saw a v5


def test_the_runtime_has_no_reading_of_a_real_device_under_spmd(nb):
    """If it ever gives one, `--spmd` no longer needs the metrics service."""
    nb.step(
        """
        refusals = []
        for name in ("xla:0", "xla:1", *torch_xla._XLAC._xla_get_runtime_devices()):
            try:
                xm.get_memory_info(name)
            except (RuntimeError, IndexError) as error:
                refusals.append("GetAllocatorStats" not in str(error))
        """,
        "--spmd --out refusals",
    )
    assert nb.value("refusals") == [[True] * 4]
