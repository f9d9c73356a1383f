"""Where a step's memory goes, by our estimate, and by libtpu's and the CPU compiler's buffers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from xla_magics.base.figures import MIB
from xla_magics.base.flags import RunFlags
from xla_magics.fit.hlo.tpu_compiler import assignment
from xla_magics.fit.picture import make_picture

SETUP = """
from torch.utils.checkpoint import checkpoint
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(64, 2048), nn.Tanh(), nn.Linear(2048, 64))
        self.narrow = nn.Linear(64, 64)
    def forward(self, x):
        return x + self.narrow(self.wide(x))
class Net(nn.Module):
    def __init__(self, saves_memory=False):
        super().__init__()
        self.layers, self.saves_memory = nn.ModuleList(Block() for _ in range(6)), saves_memory
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.saves_memory else layer(x)
        return x
"""
CELL = """\
model = Net({}).to(device)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5):
    loss = model(torch.ones(2048, 64).to(device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
"""
WIDE_BYTES = 6 * 16 * MIB  # what each Tanh keeps for the backward pass


def on_cpu(graph):
    Path("graph.pb").write_bytes(graph.hlo)
    flags = {"XLA_FLAGS": "--xla_dump_to=dumps --xla_dump_hlo_as_text", "PJRT_DEVICE": "CPU"}
    script = Path(__file__).with_name("compile_on_cpu.py")
    subprocess.run([sys.executable, script, "graph.pb"], env=os.environ | flags, check=True)
    (listing,) = Path("dumps").glob("*after_optimizations-buffer-assignment.txt")
    module = Path(str(listing).replace("-buffer-assignment", ""))
    early = assignment.parse(listing.read_text(), module.read_text(), "")
    return make_picture(early, graph, {}, "compiler")


def training_graph(ask, cell):
    ask.run(SETUP)
    return max(ask.trace(cell, flags=RunFlags(cores=1)).graphs, key=lambda graph: len(graph.hlo))


@pytest.mark.parametrize(
    "compiler", ["cpu", "estimate", pytest.param("libtpu", marks=pytest.mark.libtpu)]
)
def test_the_peak_is_told_by_module_and_by_line_and_adds_up(ask, compiler):
    cell = CELL.format("")
    if compiler == "cpu":
        picture = on_cpu(training_graph(ask, cell))
    else:
        ask.run(SETUP)
        fit = ask.fit(cell, compiles=compiler == "libtpu")
        picture = fit.picture
        assert picture.needed_bytes == fit.needed_bytes and "Net.layers.*.wide" in repr(fit)
    for shares in (picture.by_module, picture.by_line):
        made = sum(share.size_bytes for share in shares)
        assert picture.held_bytes + made + picture.reserved_bytes == picture.needed_bytes
    assert 0 <= picture.reserved_bytes < picture.needed_bytes / 2
    assert max(point.used_bytes for point in picture.course) == picture.peak_bytes
    assert picture.by_module[0].name == "Net.layers.*.wide.*"
    assert picture.by_module[0].size_bytes >= WIDE_BYTES / 2
    assert picture.by_line[0].name.endswith(", line 8")  # IPython drops the blank first one
    stages = [point.stage for point in picture.course]
    assert stages.index("forward") < stages.index("backward") and "update" in stages


@pytest.mark.parametrize("saves_memory", [False, True])
def test_each_operation_knows_its_stage(ask, saves_memory):
    origins = training_graph(ask, CELL.format(saves_memory)).origins
    in_cell = (each for each in origins if "ipython-input-2" not in each.file)
    stages = {(each.line, each.stage) for each in in_cell if each.operator.startswith("aten")}
    assert {stage for line, stage in stages if line == 5} == {"forward"}
    assert {stage for line, stage in stages if line == 6} == {"backward"}  # the loss's too
    assert {stage for line, stage in stages if line == 7} == {"update"}
    again = {each.module for each in origins if each.is_recomputed and "tanh" in each.operator}
    assert again == {f"Net.layers.{n}.wide.1" for n in range(6) if saves_memory}
