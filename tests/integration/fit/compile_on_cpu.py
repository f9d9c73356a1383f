"""Compile a graph with torch_xla's CPU compiler, for its dumps. XLA writes them as libtpu does."""

import sys
from pathlib import Path

import torch
import torch_xla
from torch_xla import _XLAC

from xla_magics.base import wire

PROGRAM_SHAPE, PARAMETER, ELEMENT_TYPE, DIMENSIONS = 4, 1, 2, 3
DTYPES = {1: torch.bool, 4: torch.int32, 5: torch.int64, 11: torch.float32, 12: torch.float64}

hlo = Path(sys.argv[1]).read_bytes()
arguments = []
for number, shape, _ in wire.fields(wire.last_values(hlo)[PROGRAM_SHAPE]):
    if number == PARAMETER:
        values = wire.last_values(shape)
        sizes = list(wire.unpack(values.get(DIMENSIONS, b"")))
        arguments.append(torch.rand(sizes).to(DTYPES[values[ELEMENT_TYPE]]).to(torch_xla.device()))
computation = _XLAC._xla_op_computation_from_module_proto("step", hlo)
results = _XLAC._xla_user_computation("xla::step", arguments, computation)
_XLAC._xla_warm_up_cache(results, [])
