"""timm: a trace builds its models without their pretrained weights."""

from types import ModuleType
from typing import TYPE_CHECKING

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import replace
from xla_magics.integrations.interface import Integration, TraceControls

if TYPE_CHECKING:
    from torch import nn


class Timm(Integration):
    """Skips timm's downloads in a trace, and knows its switch for gradient checkpointing."""

    packages = ("timm",)
    is_preloaded = True

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import(
            "timm.models._builder",
            _skip_pretrained_weights,
            "timm's `pretrained=True` will need the real weights on the disk in `%%tpu_fit`.",
        )

    def checkpointing_call(self, model: "nn.Module") -> str | None:
        return "set_grad_checkpointing()" if hasattr(model, "set_grad_checkpointing") else None


def _skip_pretrained_weights(module: ModuleType) -> None:
    """Make `pretrained=True` load nothing. timm 1.0 has no switch for that outside the call."""
    replace(module, load_pretrained=lambda *args, **kwargs: None)
