"""What the benchmarks share: the tests' kernel driver, and a stopwatch."""

import compileall
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_DEVICE="CPU", TORCH_WARM_POOL="0")

from kernel import IMPORTS, SESSION, Kernel, fit_cell, step_cell

__all__ = ["IMPORTS", "SESSION", "fit_cell", "notebook", "row", "seconds", "step_cell"]

# An installed package has bytecode. Where PYTHONDONTWRITEBYTECODE is set, an edited checkout has
# none, and each process that we start would compile it anew.
compileall.compile_dir(Path(__file__).parents[1] / "xla_magics", quiet=1)


@contextlib.contextmanager
def notebook(**environment):
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder), **environment) as kernel:
        yield kernel


def seconds(kernel, cell, repeats=1):
    """The median, from sending the cell to its end."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        kernel.start(cell)
        output = kernel.read(timeout=3600)
        times.append(time.perf_counter() - start)
        assert output.error is None, output.text
    return statistics.median(times)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
