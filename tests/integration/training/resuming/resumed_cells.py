"""Runs a training cell with a `Checkpoint` in plain torch, each time as a new kernel would."""

import itertools
import linecache
import os
import sys
import textwrap
import types

import numpy
import pytest
import torch

from xla_magics.training.checkpoint import checkpoint
from xla_magics.training.checkpoint.resuming import resumption

IMPORTS = """
import argparse, collections, copy, dataclasses, functools, io, itertools, logging, pathlib
import random, time, types
import numpy as np, torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset
from xla_magics import Checkpoint
"""
CELL = """
torch.manual_seed(0), np.random.seed(0), random.seed(0)
X = torch.arange(24.0).reshape(12, 2).cos()
loader = DataLoader(X, 3, shuffle=True)
model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.5)
{before}
run = Checkpoint(FOLDER, every="0.000001s", accept=ACCEPT, {parts})
{between}
for epoch in run.epochs(EPOCHS):
    {first}
    for {target} in {batches}:
        may_die(epoch, run.batch)
        {top}
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean() * {weight}
        loss.backward()
        optimizer.step()
        {each}
    {last}
answer = model.state_dict(), {result}
"""
DEFAULTS = {"parts": "model=model, optimizer=optimizer", "target": "x", "weight": "1"}
DEFAULTS |= {"batches": "run.batches(loader)", "result": "None"}
DEFAULTS |= dict.fromkeys(["before", "between", "first", "top", "each", "last"], "pass")
RATES = {"top": "rates.append(optimizer.param_groups[0]['lr'])", "result": "rates"}
_numbers = itertools.count()


class Killed(Exception):
    pass


def may_die(*place):
    if str(place) == os.environ["DIES_AT"]:  # a variable would be a setting of the loop's
        raise Killed


def make_cell(in_a_function=False, **lines):
    """The training cell, with these lines in its gaps."""
    lines, filled = DEFAULTS | lines, []
    for line in CELL.splitlines():
        if (gap := line.strip().strip("{}")) in lines:
            code = textwrap.dedent(lines[gap]).strip("\n")
            filled.append(textwrap.indent(code, line[: line.index("{")]))
        else:
            filled.append(line.format(**lines))
    cell = "\n".join(filled)
    if in_a_function:
        return f"def train():{textwrap.indent(cell, '    ')}\n    return answer\nanswer = train()"
    return cell


def new_kernel():
    resumption._left_behind.clear()
    main = types.ModuleType("__main__")
    exec(IMPORTS, vars(main))
    return main


def run_cell(cell, kernel=None, dies_at=None, **settings):
    """Returns the cell's `answer`, as plain data."""
    kernel, filename = kernel or new_kernel(), f"<cell {next(_numbers)}>"
    vars(kernel).update({"FOLDER": "ckpt", "EPOCHS": 4, "LR": 0.1, "ACCEPT": ()}, **settings)
    kernel.may_die = may_die
    linecache.cache[filename] = len(cell), None, cell.splitlines(keepends=True), filename
    checkpoint._unsupervised.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIES_AT", str(dies_at))
        patch.setitem(sys.modules, "__main__", kernel)
        exec(compile(cell, filename, "exec"), vars(kernel))
    return plain(getattr(kernel, "answer", None))


def kill(cell, dies_at=(2, 2), **settings):
    with pytest.raises(Killed):
        run_cell(cell, dies_at=dies_at, **settings)


def unbroken(cell, **settings):
    return run_cell(cell, FOLDER=f"unbroken{next(_numbers)}", **settings)


def assert_resumes_exactly(cell):
    """After two kills, when it is finished, and when it is given more epochs."""
    kill(cell, (1, 2))
    kill(cell, (3, 1))
    expected = unbroken(cell)
    assert run_cell(cell) == expected
    assert run_cell(cell) == expected
    run_cell(cell, FOLDER="short", EPOCHS=2)
    assert run_cell(cell, FOLDER="short") == expected


def plain(value):
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return str(value.dtype), value.tolist()
    if type(value).__name__ == "DataFrame":
        return [*map(str, value.dtypes)], value.to_dict("tight")
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return [*map(plain, value)] if isinstance(value, list | tuple) else value
