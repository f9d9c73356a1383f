"""Replacing an operator's kernel is a patch like any other."""

import pytest
import torch

from xla_magics.base import patching
from xla_magics.base.operator_kernels import replace_kernels
from xla_magics.errors import XlaMagicsError


def test_each_replaced_operator_is_recorded(monkeypatch):
    monkeypatch.setattr(patching, "targets", set())
    library = torch.library.Library("made_up", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.define("shift.up(Tensor x) -> Tensor")
    kernels = {"twice": lambda x: x * 2, "shift.up": lambda x: x + 1}
    replace_kernels("CPU", namespace="made_up", **kernels)
    assert torch.ops.made_up.twice(torch.tensor(3)) == 6
    assert torch.ops.made_up.shift.up(torch.tensor(3)) == 4
    assert patching.targets == {"torch.ops.made_up.twice", "torch.ops.made_up.shift"}


def test_an_operator_that_has_gone_fails_by_name():
    with pytest.raises(XlaMagicsError, match=r"torch\.ops\.aten\.no_such_operator"):
        replace_kernels("CPU", no_such_operator=lambda x: x)
