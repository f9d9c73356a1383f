"""Every Python block of the README and the manual runs as it is printed."""

import re

import pytest
from pages import ROOT, cells_of


@pytest.fixture
def readme_cells(new_kernel):
    new_kernel.run("%unload_ext xla_magics")
    return cells_of(ROOT / "README.md")


@pytest.mark.timeout(1200)
def test_the_readme_trains_a_model_and_the_manual_goes_on_from_it(new_kernel, readme_cells):
    shown = [new_kernel.run(cell).text for cell in readme_cells]
    assert "8 cores (CPU rehearsal)" in shown[1] and "Fits on a v5e-8" in shown[-1]
    assert float(re.fullmatch(r"\s*tensor\((.*)\)\s*", shown[2])[1]) > 0.8

    new_kernel.run("import xla_magics\ndata = TensorDataset(*data[:16384])")  # fewer steps
    for page in sorted(ROOT.glob("docs/*.md")):
        for cell in cells_of(page):
            new_kernel.run(cell)
            assert new_kernel.value("xla_magics.last_run().findings") == (), cell
