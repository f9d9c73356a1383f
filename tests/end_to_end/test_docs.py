"""Every Python block of the README and the manual runs as it is printed."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def cells_of(page):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
    return [block for block in blocks if not block.startswith("%pip install")]


def test_the_readme_trains_a_model_and_the_manual_goes_on_from_it(new_kernel):
    new_kernel.run("%unload_ext xla_magics")
    shown = [new_kernel.run(cell).text for cell in cells_of(ROOT / "README.md")]
    assert "8 cores (CPU rehearsal)" in shown[1] and "Fits on a v5e-8" in shown[-1]
    assert new_kernel.value("(model(inputs).argmax(1) == labels).float().mean().item()") > 0.8

    new_kernel.run("import xla_magics\ndata = TensorDataset(*data[:16384])")  # fewer steps
    for page in sorted(ROOT.glob("docs/*.md")):
        for cell in cells_of(page):
            new_kernel.run(cell)
            assert new_kernel.value("xla_magics.last_run().findings") == (), cell
