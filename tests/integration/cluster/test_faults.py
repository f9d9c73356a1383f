"""Each fault ends in one message, leaves no process behind, and the next cell works."""

import time

import pytest
from kernel import survivors

REDUCE = "xm.all_reduce('sum', torch.ones(1, device=device)).item()"
BROKEN_STEP = """
model = nn.Linear(2, 2).to(device)
with torch.no_grad():
    model.weight += torch_xla._XLAC._xla_custom_call(
        [model.weight], "absent", [[2, 2]], [torch.float32], False, "", 0, {}
    )[0]
torch_xla.sync()
"""
HUGE_RESULT = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
model = nn.Linear(2, 2).to(device)
with torch.no_grad():
    model.weight += 1
    huge = model.weight.sum().expand(2**22, 2**22) + 1
torch_xla.sync()
model.weight.cpu()
"""
BAD_DATA = """
class Bad(Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index == 5:
            raise KeyError("no such image")
        return index
for batch in pl.MpDeviceLoader(DataLoader(Bad(), 2, num_workers={}), device):
    pass
"""

# The cell, what its message says, and whether the cores keep their variables.
FAULTS = {
    "same exception": (
        "x = 1\n[][rank]",
        ["IndexError on all 2 cores", "line 3", "[][rank]"],
        True,
    ),
    "compilation": (BROKEN_STEP, ["destroys", "Lost with them", "`model`"], False),
    "execution": (HUGE_RESULT, ["Out of memory allocating", "Lost with them", "`model`"], False),
    "loader": (BAD_DATA.format(0), ["KeyError", "no such image"], True),
    "loader's worker": (BAD_DATA.format(1), ["KeyError", "no such image"], True),
    "loader that cannot start": (
        "sampler = type('Sampler', (), {'__iter__': lambda _: 1 / 0})()\n"
        "next(iter(pl.MpDeviceLoader(DataLoader([1], sampler=sampler, num_workers=1), device)))",
        ["ZeroDivisionError"],
        True,
    ),
    "one raises while the other waits": (
        f"if rank:\n    time.sleep(1)\n    raise ValueError('mine')\n{REDUCE}",
        ["ValueError on rank 1", "mine", "waiting in a collective"],
        False,
    ),
    "one raises before the other waits": (
        f"if rank:\n    raise ValueError('mine')\ntime.sleep(2)\n{REDUCE}",
        ["ValueError on rank 1"],
        True,
    ),
    "uneven shards": (
        f"for _ in range(2 + rank):\n    {REDUCE}",
        ["Rank 0 finished", "rank 1: waits in a collective at cell line 3"],
        False,
    ),
    "different collectives": (
        f"xm.all_gather(torch.ones(1, device=device)).cpu() if rank else {REDUCE}",
        ["would hang a TPU"],
        True,
    ),
    "SIGKILL": (f"if rank:\n    os.kill(os.getpid(), 9)\n{REDUCE}", ["Rank 1", "SIGKILL"], False),
    "segfault": (
        f"import ctypes\nif rank:\n    ctypes.string_at(0)\n{REDUCE}",
        ["Rank 1", "SIGSEGV", "cell line 4"],
        False,
    ),
    "sys.exit": ("sys.exit(3)", ["sys.exit"], True),
    "os._exit": ("os._exit(3)", ["exited with code 3"], False),
    "input": ("input('name?')", ["cannot read input"], True),
    "syntax": ("x = (", ["SyntaxError on cell line 2"], True),
    "shell escape": ("!ls", ["IPython syntax"], True),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault(nb, name):
    cell, phrases, keeps_state = FAULTS[name]
    nb.step("earlier = 7")
    pids = nb.core_pids()
    before = [process for process in nb.descendants() if process.pid in pids]
    error = nb.failing_step(cell).error
    assert [phrase for phrase in phrases if phrase not in error] == [], error
    assert "xla_magics/" not in error and error.count("Traceback") <= 2
    assert nb.on_cores(f"'earlier' in vars(), {REDUCE}") == [(keeps_state, 2)] * 2
    assert ("`earlier`" in error) != keeps_state
    assert keeps_state or not survivors(before, 5)
    assert len(nb.descendants()) == 3  # the launcher and two cores


def test_a_traceback_quotes_the_notebook_s_function(nb):
    nb.run("def divide(x):\n    return x / 0")
    error = nb.failing_step("y = 2\ndivide(y)").error
    assert error.count("Traceback") == 1
    assert "%%tpu_step cell, line 3\n    divide(y)" in error
    assert "line 2, in divide\n    return x / 0" in error
    assert nb.value("xla_magics.last_run().failed_ranks") == (0, 1)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--cores -1", "0 or more"),
        ("--cores two", "0 or more"),
        ("--corse 2", "unrecognized"),
        ("--timeout -1", "above 0"),
        ("--out a.b", "variable names"),
        ("--ignore leaks", "`leaks`"),
        ("--spmd --independent", "choose"),
    ],
)
def test_a_bad_flag_fails_the_cell_and_starts_nothing(nb, flags, phrase):
    assert phrase in nb.fail(f"%%tpu_step {flags}\npass").text
    assert nb.core_pids() == []


def test_a_core_that_died_between_cells_is_replaced(nb):
    nb.step("kept = 1")
    pid = nb.core_pids()[1]
    [core] = [process for process in nb.descendants() if process.pid == pid]
    core.kill()
    core.wait(5)
    time.sleep(0.2)  # for the launcher to say so
    output = nb.step("pass")
    assert "Rank 1 was killed by SIGKILL" in output.stderr and "`kept`" in output.stderr


def test_a_stall_warns_where_each_core_stands_and_goes_on(nb):
    nb.start(f"""
        %%tpu_step --cores 2
        while rank and not os.path.exists("resume"):
            time.sleep(0.1)
        {REDUCE}
    """)
    warning = nb.read(until="or stuck").stderr
    (nb.folder / "resume").touch()
    assert "rank 0: waits in a collective at cell line 4" in warning
    assert nb.read().error is None


def test_a_crash_just_after_a_save_does_not_condemn_the_file(nb):
    error = nb.failing_step("torch.save(7, 'whole.pt'); os.kill(os.getpid(), 9)", cores=1).error
    assert "SIGKILL" in error and "Cut short" not in error
    assert nb.value("torch.load('whole.pt')") == 7
