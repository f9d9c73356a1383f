"""timm: a trace builds its models without their pretrained weights."""

from typing import Any

from xla_magics.base.patching import on_import, replace
from xla_magics.integrations.interface import Integration, TraceControls


class Timm(Integration):
    """Skips timm's downloads in a trace, and knows its switch for gradient checkpointing."""

    packages = ("timm",)
    is_preloaded = True

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import("timm.models._builder", _skip_pretrained_weights)

    def checkpointing_call(self, model: Any) -> str | None:
        return "set_grad_checkpointing()" if hasattr(model, "set_grad_checkpointing") else None


def _skip_pretrained_weights(module: Any) -> None:
    replace(module, load_pretrained=lambda *args, **kwargs: None)
