"""A child process calls deeply at no extra cost, and a fork's end is reported."""

import os
import subprocess
import sys

import pytest

from xla_magics.base.processes import start_child

# Wherever a chunk of Python's stack ends, one of these depths calls across that end.
DEEP_CALLS = """
import resource, sys

def descend(depth):
    if depth:
        return descend(depth - 1)
    for _ in range(1000):
        (lambda: None)()

def main(parent, deepest):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for depth in range(int(deepest)):
        descend(depth)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=sys.stderr)
"""
IN_A_FORK = """
import os, sys
from xla_magics.base.processes import run_in_fork

def job():
    {}

print(run_in_fork(job))
"""


def test_a_child_maps_no_memory_for_each_deep_call(tmp_path, monkeypatch):
    (tmp_path / "deep_calls.py").write_text(DEEP_CALLS)
    monkeypatch.syspath_prepend(tmp_path)
    child = start_child("deep_calls", 800, os.environ, stderr=subprocess.PIPE)
    _, page_faults = child.communicate()
    assert int(page_faults) < 200


@pytest.mark.parametrize(
    ("job", "code"),
    [("pass", 0), ("1 / 0", 1), ("sys.exit(0)", 1), ("os.kill(os.getpid(), 9)", -9)],
)
def test_a_fork_never_returns_to_its_caller_and_its_end_is_reported(job, code):
    printed = subprocess.check_output([sys.executable, "-c", IN_A_FORK.format(job)], text=True)
    assert printed.split() == [str(code)]
