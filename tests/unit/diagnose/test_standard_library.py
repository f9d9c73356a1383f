"""A message can be explained on a machine that has none of our dependencies."""

import subprocess
import sys
from pathlib import Path

import oom_messages as messages

import xla_magics

EXPLAIN = """
import sys, xla_magics
diagnosis = xla_magics.explain(sys.stdin.read())
assert diagnosis.headline in str(diagnosis)
print(diagnosis.to_dict()["kind"])
"""


def test_importing_and_explaining_need_only_the_standard_library():
    done = subprocess.run(
        [sys.executable, "-E", "-S", "-c", EXPLAIN],  # no PYTHONPATH, and no site-packages
        cwd=Path(xla_magics.__file__).parents[1],
        input=messages.ATTENTION,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "hbm_compile\n", done.stderr
