"""What a TPU's cores would be started with."""

import sys

import pytest

from xla_magics import XlaMagicsError
from xla_magics.base import hardware
from xla_magics.base.environment import compiler_flags, core_environment, start_up_variables
from xla_magics.base.hardware import Tpu, choose_layout


@pytest.mark.parametrize(
    ("device", "subsystem", "chips", "name", "cores"),
    [
        ("0x0027", "0x004e", 4, "v2-8", 8),
        ("0x0027", "0x004f", 4, "v3-8", 8),
        ("0x005e", "", 4, "v4-8", 4),
        ("0x0063", "", 8, "v5e-8", 8),
        ("0x006f", "", 1, "v6e-1", 1),
    ],
)
def test_chips_are_found_in_sysfs(tmp_path, monkeypatch, device, subsystem, chips, name, cores):
    for index in range(chips + 1):
        (folder := tmp_path / str(index)).mkdir()
        (folder / "vendor").write_text("0x1ae0\n")
        (folder / "device").write_text(device if index else "0x0042")  # and one network card
        (folder / "subsystem_device").write_text(subsystem)
    monkeypatch.setattr(hardware, "PCI_DEVICES", tmp_path)
    monkeypatch.delitem(sys.modules, "torch_xla", raising=False)
    assert hardware.attached_tpu() is None  # the tests set PJRT_DEVICE=CPU
    monkeypatch.delenv("PJRT_DEVICE")
    layout = choose_layout(hardware.attached_tpu(), None)
    assert (layout.tpu.name, layout.cores, layout.processes) == (name, cores, chips)


def test_a_tpu_takes_one_core_or_all():
    assert choose_layout(Tpu("v3", 4), 1).processes == 1
    with pytest.raises(XlaMagicsError, match="1 or 8 cores"):
        choose_layout(Tpu("v3", 4), 4)


def test_kaggle_s_presets_are_cleared_and_the_topology_is_kept():
    presets = {
        "TPU_PROCESS_ADDRESSES": "local",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
    }
    environment = core_environment(choose_layout(Tpu("v5e", 8), None), presets)
    del environment["PJRT_DEVICE"], environment["TORCH_WARM_POOL"], environment["LIBTPU_INIT_ARGS"]
    assert environment == {
        "TPU_WORKER_ID": "0",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
        "TPU_HOST_BOUNDS": "1,1,1",
    }


def test_a_rehearsal_never_asks_the_metadata_service():
    environment = core_environment(choose_layout(None, None), {})
    assert (environment["TPU_SKIP_MDS_QUERY"], environment["PJRT_DEVICE"]) == ("1", "CPU")


def test_what_importing_torch_xla_writes_is_no_change():
    imported = {"XLA_FLAGS": " --xla_cpu_enable_fast_math=false", "HOME": "/"}
    assert start_up_variables(imported) == {}
    assert start_up_variables({"XLA_USE_BF16": "1"}) == {"XLA_USE_BF16": "1"}


KAGGLE = {"TPU_PROCESS_ADDRESSES": "local", "TPU_PROCESS_BOUNDS": "1,1,1"}
BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def test_spmd_drops_only_the_preset_that_switches_the_metrics_off():
    environment = core_environment(choose_layout(Tpu("v5e", 8), None, spmd=True), KAGGLE)
    assert environment.keys() & KAGGLE.keys() == {"TPU_PROCESS_BOUNDS"}


@pytest.mark.parametrize("users", ["", "--xla_tpu_scoped_vmem_limit_kib=9"])
def test_the_flag_that_importing_jax_leaves_is_made_safe_and_is_no_change(users):
    before, after = {"LIBTPU_INIT_ARGS": users}, {"LIBTPU_INIT_ARGS": f"{users} {BARRIER}=true"}
    for spmd in (False, True):
        environment = core_environment(choose_layout(Tpu("v5e", 8), None, spmd), after)
        assert environment["LIBTPU_INIT_ARGS"].split() == [*users.split(), f"{BARRIER}=false"]
    assert compiler_flags(5, after) == compiler_flags(5, before)
    assert f"{BARRIER}=false" in compiler_flags(5, after) and users in compiler_flags(5, after)
    assert start_up_variables(after) == start_up_variables(before)


def test_eight_cores_on_colab_s_one_get_the_line_to_type():
    with pytest.raises(XlaMagicsError) as caught:
        choose_layout(Tpu("v6e", 1), 8, line="--out loss --cores 8 --watch")
    assert "can use 1 core." in str(caught.value)
    assert str(caught.value).endswith("\n%%tpu_step --cores 1 --out loss --watch")


def test_the_holders_of_a_chip_are_found_by_their_files(tmp_path, monkeypatch):
    for pid, file in ((7, "/dev/vfio/3"), (8, "/dev/null")):
        (tmp_path / f"{pid}/fd").mkdir(parents=True)
        (tmp_path / f"{pid}/fd/5").symlink_to(file)
    monkeypatch.setattr(hardware, "PROCESSES", tmp_path)
    assert hardware.tpu_holders() == [7]
