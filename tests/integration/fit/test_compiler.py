"""The compiler process, its targets and its cache."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from kernel import NO_COMPILER

from xla_magics import XlaMagicsError, explain
from xla_magics.base.targets import TARGETS
from xla_magics.fit.hlo import traced_module
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiler
from xla_magics.fit.process_limits import ProcessLimits

TRACE = """
import sys, torch, torch_xla
def save(name, result):
    with open(f"{sys.argv[1]}/{name}", "wb") as file:
        file.write(torch_xla._XLAC._get_xla_tensors_hlo_proto([result]))
x = torch.ones(128).to("xla")
save("small", x + 1)
parts = [x.expand(3 * 2**22, 128) + number for number in range(18)]  # 6 GiB each
torch_xla._XLAC._xla_optimization_barrier_(parts)  # so that all exist at once
save("huge", sum(parts).sum())
"""


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    subprocess.run([sys.executable, "-c", TRACE, folder], check=True)
    return {path.name: traced_module.prepare(path.read_bytes()).hlo for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGICS_CACHE", str(tmp_path))


def compiler(name="v5e-1", budget=None):
    return Compiler(TARGETS[name], TARGETS[name].cores, False, budget or ProcessLimits())


@pytest.mark.libtpu
@pytest.mark.parametrize("name", TARGETS)
def test_the_capacity_is_the_compiler_s_own(graphs, name):
    stated = explain(compiler(name).compile(graphs["huge"], finish=True).report).capacity_bytes
    assert stated == pytest.approx(TARGETS[name].capacity_bytes, rel=0.001)


@pytest.mark.libtpu
def test_a_damaged_cache_is_only_a_miss(graphs):
    first = compiler().compile(graphs["small"])
    assert not first.cached and compiler().compile(graphs["small"]).cached
    assert not compiler("v6e-1").compile(graphs["small"]).cached
    for entry in Path(os.environ["XLA_MAGICS_CACHE"]).glob("fit/*"):
        entry.write_bytes(entry.read_bytes().replace(b"code", b"mode"))
    again = compiler().compile(graphs["small"])
    assert not again.cached and again.memory == first.memory


def test_a_compile_is_stopped_before_it_takes_too_much_ram(graphs, monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", NO_COMPILER)
    monkeypatch.setattr(
        "xla_magics.fit.process_limits._POLL_SECONDS", 0.001
    )  # before the child can fail
    before = psutil.Process().children()
    with pytest.raises(XlaMagicsError, match=r"stopped at .* of host RAM"):
        compiler(budget=ProcessLimits(ram_limit=2**20)).compile(graphs["small"])
    assert psutil.Process().children() == before


def test_a_missing_library_and_a_crash_are_messages(graphs, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    with pytest.raises(XlaMagicsError, match=r"not at .*libtpu.so. Correct or unset"):
        compiler()
    (tmp_path / "libtpu.so").write_text("not a library")
    with pytest.raises(XlaMagicsError, match=r"crashed.*not judged"):
        compiler().compile(graphs["small"])


@pytest.mark.libtpu
def test_the_buffer_assignment_comes_early_and_agrees_with_the_finished_compile(graphs):
    early = compiler().compile(graphs["huge"])
    stated = explain(compiler().compile(graphs["huge"], finish=True).report).used_bytes
    assert early.memory.temporaries == pytest.approx(stated, rel=0.01)
    assert [each.shape for each in early.assignment.peak[:18]] == ["f32[12582912,128]"] * 18
    assert compiler().compile(graphs["huge"]).assignment == early.assignment


@pytest.mark.libtpu
def test_without_the_early_files_the_compile_is_finished(graphs, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_module_re=none")
    compiled = compiler().compile(graphs["small"])
    assert compiled.assignment is None and compiled.memory.arguments >= 512
