"""`%tpu_doctor`, and as much of its checks for a chip as a CPU can run."""

import time

import pytest

from xla_magics.base.figures import format_bytes
from xla_magics.notebook.doctor import _PEAK, _without_private_data


def test_a_rehearsal_marks_the_chip_s_checks_as_not_run_and_spares_the_cores(nb):
    nb.run("os.environ['TPU_NAME'] = 'my-secret-host'")
    nb.step("kept = 1")
    report = nb.run("%tpu_doctor").text
    verdicts = [line[:8].strip() for line in report.strip().splitlines()[4:]]
    assert verdicts == [*["ok"] * 5, *["not run"] * 3, "ok", *["not run"] * 2], report
    assert "agrees with the chip: needs a TPU" in report
    assert "TPU_NAME" in report and "my-secret-host" not in report and "/" not in report
    assert nb.on_cores("kept") == [1, 1] and len(nb.descendants()) == 3


@pytest.fixture
def doctor(nb):
    nb.run("from xla_magics.notebook.doctor import Doctor\ndoctor = Doctor(cores=2)")
    yield
    nb.run("doctor.close()")


def test_the_cells_for_a_chip_run(nb, doctor):
    rises = nb.value(f"doctor._ask({_PEAK!r}, side=4096)")
    assert max(rises) < 4096**2  # a rehearsal counts live tensors, so it misses the square
    assert nb.value("doctor.readings()") == (True, "256 MiB raised them by 256 MiB to 256 MiB")
    assert nb.value("doctor.sharded_readings()") == (True, "2 of 2 cores show their shard")


def test_a_fit_judges_the_cells_as_the_checks_expect(nb, doctor):
    passed, detail = nb.value("doctor.temporaries()")
    size = format_bytes(nb.value("doctor._fit(16384).split.temporaries"))
    assert passed and detail.startswith("left out") and detail.endswith(f"counts {size}")
    assert nb.value("doctor._fit(16384).split.temporaries") >= 2**29
    assert nb.value("doctor._fit(doctor._too_large).diagnosis.kind") == "hbm_compile"


def test_the_stop_button_ends_the_checks(nb):
    before = nb.descendants()
    nb.start("%tpu_doctor")
    nb.read(until="Variables set")
    time.sleep(1)
    nb.interrupt()
    assert "KeyboardInterrupt" in nb.read().error and nb.descendants() == before


def test_errors_lose_their_paths_and_addresses():
    message = 'OSError on rank 0\nTraceback\n  File "/home/me/a.py"\nNo /home/me/data at 10.1.2.3'
    assert _without_private_data(message) == "OSError on rank 0 No <path> at <address>"
