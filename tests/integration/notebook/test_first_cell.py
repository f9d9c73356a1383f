"""Where a cell rehearses, where it must not, and a start that hangs."""

import re

import pytest
from kernel import Kernel

WITH_CHIPS = """
import os, pathlib
from xla_magics.base import hardware
hardware.PCI_DEVICES = pathlib.Path("sysfs")
for index in range(8):
    (folder := hardware.PCI_DEVICES / str(index)).mkdir(parents=True)
    (folder / "vendor").write_text("0x1ae0")
    (folder / "device").write_text("0x0063")
hardware.has_libtpu = lambda: False
"""
STEP = "print('ran')"


def test_chips_without_libtpu_fail_and_do_not_rehearse(tmp_path, monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE")
    with Kernel(tmp_path) as nb:
        nb.run(WITH_CHIPS)
        for before in ("pass", "import torch_xla; assert os.environ['PJRT_DEVICE'] == 'CPU'"):
            nb.run(before)
            output = nb.fail(f"%%tpu_step\n{STEP}")
            assert "A v5e-8 is attached, but libtpu, its runtime, is not installed" in output.error
            assert output.stdout == "" and not nb.descendants()


def test_chips_are_left_idle_on_request_and_the_rehearsal_says_so(new_kernel):
    new_kernel.run(f"{WITH_CHIPS}import torch_xla")
    said = "PJRT_DEVICE=CPU hides the v5e-8 that is attached"
    assert said in new_kernel.step(STEP, cores=1).stdout
    assert said in new_kernel.failing_step(STEP, "--tpu-only", cores=1).error


@pytest.mark.parametrize(
    ("variables", "setting"),
    [
        (["KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG"], "Settings > Accelerator"),
        (["COLAB_RELEASE_TAG"], "2026.07 under Runtime > Change runtime type"),
    ],
)
def test_a_service_with_no_tpu_rehearses_and_names_the_setting(tmp_path, variables, setting):
    with Kernel(tmp_path, **dict.fromkeys(variables, "1")) as nb:
        refused = nb.failing_step(STEP, "--tpu-only", cores=1)
        assert "--tpu-only forbids a rehearsal" in refused.error and setting in refused.error
        assert not nb.descendants()
        first, *rest = nb.step(STEP, cores=1).stdout.splitlines()
        assert "this is a rehearsal" in first and setting in first and "ran" in rest
        assert setting in nb.run("%tpu_status").stdout


def test_tpu_only_as_a_config_also_refuses_cores_that_are_running(nb):
    nb.step("kept = 1")
    nb.run("%config StepMagics.tpu_only = True")
    try:
        refused = nb.failing_step("kept = 2")
    finally:
        nb.run("%config StepMagics.tpu_only = False")
    assert refused.error == "XlaMagicsError: No TPU here, and --tpu-only forbids a rehearsal."
    assert nb.on_cores("kept") == [1, 1]


HANGING = """
import os, sys, time
def hang():
    print("Python's words")
    os.write(2, b"old\\n" * 9 + b"waiting for the slice\\n")
    time.sleep(999)
"""
SECOND_CORE_HANGS = """
forks = []
os.register_at_fork(before=lambda: forks.append(1))
def at_the_device(frame, event, argument):
    if frame.f_code.co_name == "serve_device":
        hang()
os.register_at_fork(after_in_child=lambda: len(forks) == 2 and sys.settrace(at_the_device))
"""


@pytest.mark.parametrize(
    ("where", "seconds", "state", "last_words"),
    [
        ("hang()", 10, "still importing libraries", "The imports:\n    old"),
        (SECOND_CORE_HANGS, 40, "1 of 2 ready", "Process 0 (ready): no output\nProcess 1 (not"),
    ],
    ids=["in the imports", "on one core"],
)
def test_a_start_that_hangs_shows_progress_and_ends(new_kernel, where, seconds, state, last_words):
    nb, site = new_kernel, new_kernel.folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(HANGING + where)
    nb.run(f"""
        import os, xla_magics.cluster.kernel.starting
        xla_magics.cluster.kernel.starting._DEADLINE_SECONDS = {seconds}
        os.environ["PYTHONPATH"] = "site"
    """)
    output = nb.failing_step(STEP)
    assert re.search(rf"Starting: .* after \d+ s of up to {seconds} s", output.stdout)
    assert f" s ({state}), and were ended" in output.error
    assert last_words in output.error and "\n    waiting for the slice" in output.error
    assert output.error.count("old") < 5 and not nb.descendants()
    nb.run(
        "xla_magics.cluster.kernel.starting._DEADLINE_SECONDS = 300; del os.environ['PYTHONPATH']"
    )
    assert "ran" in nb.step(STEP).stdout
