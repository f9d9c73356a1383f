"""Loading, unloading and dying leave nothing behind."""

import pytest
from kernel import IMPORTS, Kernel, step_cell, survivors

FOOTPRINT = """(
    __import__("threading").active_count(),
    {event: len(hooks) for event, hooks in get_ipython().events.callbacks.items()},
    sorted(name for names in get_ipython().magics_manager.magics.values() for name in names),
)"""


def test_loading_imports_nothing_heavy(new_kernel):
    modules = new_kernel.value("list(__import__('sys').modules)")
    assert {"torch", "torch_xla", "matplotlib", "ipywidgets"}.isdisjoint(modules)
    assert new_kernel.on_cores("rank") == [0, 1]
    assert "torch_xla" not in new_kernel.value("list(__import__('sys').modules)")


def test_reloading_and_unloading_leave_no_hook_thread_or_process(new_kernel):
    nb = new_kernel
    nb.run("%matplotlib inline\n%unload_ext xla_magics")
    before = nb.value(FOOTPRINT)
    nb.run("%load_ext xla_magics\n%hbm_watch")
    nb.step("kept = 1")
    started = nb.descendants()
    assert "kept" in nb.run("%reload_ext xla_magics").stdout
    assert not survivors(started, 5)
    nb.run("%hbm_watch\n%unload_ext xla_magics")
    assert nb.value(FOOTPRINT) == before


def test_the_cores_and_their_workers_exit_when_the_kernel_is_killed(new_kernel):
    new_kernel.start(
        step_cell("""
        import time, torch
        for _ in torch.utils.data.DataLoader(range(9), num_workers=1):
            print("running")
            time.sleep(600)
        """)
    )
    new_kernel.read(until="running")
    started = new_kernel.descendants()
    assert len(started) >= 4
    new_kernel.process.kill()
    assert not survivors(started, 5)


def test_the_cell_that_starts_xla_in_the_kernel_gets_the_warning(new_kernel):
    assert new_kernel.run(IMPORTS).stderr.count("started XLA") == 0
    assert "started XLA" in new_kernel.run("torch_xla.device()").stderr
    assert new_kernel.run("1").stderr == ""


def test_a_kernel_that_holds_a_tpu_is_warned_and_then_refused(new_kernel, tmp_path):
    chip, files = tmp_path / "pci/0", tmp_path / "fd"
    for folder in (chip, files):
        folder.mkdir(parents=True)
    (chip / "vendor").write_text("0x1ae0")
    (chip / "device").write_text("0x0063")
    new_kernel.run(f"""
        import os, pathlib
        from xla_magics.base import hardware
        hardware.PCI_DEVICES, hardware.OPEN_FILES = map(pathlib.Path, ["{chip.parent}", "{files}"])
        del os.environ["PJRT_DEVICE"]
        %reload_ext xla_magics
    """)
    assert "took the TPU" in new_kernel.run(f"os.symlink('/dev/vfio/0', '{files}/9')").stderr
    assert "Restart the kernel" in new_kernel.fail("%%tpu_step\npass").error
    assert new_kernel.descendants() == []


def test_a_torch_that_does_not_match_is_named(tmp_path):
    metadata = tmp_path / "site/torch-2.99.0.dist-info/METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: torch\nVersion: 2.99.0\n")
    with Kernel(tmp_path, PYTHONPATH=str(tmp_path / "site")) as nb:
        assert "torch 2.99.0 does not match torch_xla" in nb.failing_step("pass").error


MAGICS = ["%tpu_step", "tpu_fit", "hbm_watch", "tpu_explain", "tpu_doctor"]


@pytest.mark.parametrize("magic", [*MAGICS, "tpu_pull", "tpu_status", "tpu_reset"])
def test_help_has_an_example(module_kernel, magic):
    text = module_kernel.value(f"get_ipython().object_inspect_text('%{magic}')")
    assert f"    %{magic}" in text.partition("::\n\n")[2].partition("::")[2]
