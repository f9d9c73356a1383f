"""Every Python block of the README and the manual runs as it is printed."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def cells_of(page):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
    return [block for block in blocks if not block.startswith("%pip install")]


README = cells_of(ROOT / "README.md")
PAGES = {page.stem: cells for page in sorted(ROOT.glob("docs/*.md")) if (cells := cells_of(page))}


def test_the_readme_trains_a_model(new_kernel):
    new_kernel.run("%unload_ext xla_magics")
    shown = [new_kernel.run(cell).text for cell in README]
    assert "8 cores (CPU rehearsal)" in shown[1] and "Fits on a v5e-8" in shown[-1]
    assert new_kernel.value("(model(inputs).argmax(1) == labels).float().mean().item()") > 0.8


@pytest.mark.parametrize("page", PAGES)
def test_a_page_goes_on_from_the_readme(new_kernel, page):
    for cell in (*README[:2], *PAGES[page]):
        new_kernel.run(cell)
        assert (
            new_kernel.value("getattr(__import__('xla_magics').last_run(), 'findings', ())") == ()
        )
