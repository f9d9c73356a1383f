"""The cells that the README and the manual print."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def cells_of(page):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
    return [block for block in blocks if not block.startswith("%pip install")]
