"""Makes `torch.inference_mode` act as `no_grad`, which gives the same values.

With torch_xla 2.8, taking a view of an XLA tensor fails in inference mode.
"""

import torch

from xla_magics.base.patching import replace


def install() -> None:
    def enter(context: torch.inference_mode) -> None:
        context._grad_mode = torch.set_grad_enabled(not context.mode)

    def leave(context: torch.inference_mode, *error: object) -> None:
        context._grad_mode.__exit__(*error)

    replace(torch.inference_mode, __enter__=enter, __exit__=leave)
