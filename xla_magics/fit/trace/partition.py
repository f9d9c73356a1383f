"""Have the CPU's compiler partition a traced SPMD graph, whose arguments have no data."""

import torch
import torch_xla.runtime as xr
from torch_xla import _XLAC

from xla_magics.fit.hlo import module, traced_module
from xla_magics.fit.trace import placeholders
from xla_magics.xla import sharding

# torch's type for each of HLO's.
_DTYPES = {
    "pred": torch.bool,
    "bf16": torch.bfloat16,
    **{f"s{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": getattr(torch, f"complex{bits}") for bits in (64, 128)},
}


def compile_sharded(graph: bytes) -> None:
    """Compile an HLO module without running it, so that XLA dumps its partitioned form."""
    xr.use_spmd()
    arguments = []
    for array, spec in traced_module.parameters(graph):
        argument = placeholders.make(array.dims, _DTYPES[array.dtype])
        if spec and array.dims:
            placeholders.shard(argument, sharding.parse(spec))
        arguments.append(argument)
    # The compile numbers the arguments anew, so torch_xla must be the one to list the donors.
    _XLAC._xla_set_enable_alias_with_buffer_donor_config(True, "")
    for number in module.donors_of(graph):
        _XLAC._set_buffer_donation(arguments[number], True)
    computation = _XLAC._xla_op_computation_from_module_proto("step", graph)
    results = _XLAC._xla_user_computation("xla::step", arguments, computation)
    _XLAC._xla_warm_up_cache(results, [])
