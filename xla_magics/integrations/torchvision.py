"""torchvision: a trace builds its models without their pretrained weights."""

from types import ModuleType
from typing import Any

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import Original, replace, wrap
from xla_magics.integrations.interface import Integration, TraceControls


class Torchvision(Integration):
    """Skips torchvision's downloads in a trace."""

    packages = ("torchvision",)
    is_preloaded = True

    def patch_for_trace(self, trace: TraceControls) -> None:
        on_import(
            "torchvision.models._api",
            _skip_pretrained_weights,
            "torchvision's `weights=` will need the real weights on the disk in `%%tpu_fit`.",
        )


class _NotLoaded(dict[str, Any]):
    """An empty state that takes the place of pretrained weights."""


def _skip_pretrained_weights(module: ModuleType) -> None:
    """Make `weights=` load nothing.

    In torchvision 0.23, each model's builder downloads a state and passes it to `load_state_dict`,
    which would refuse an empty one.
    """
    import torch

    replace(module.WeightsEnum, get_state_dict=lambda *args, **kwargs: _NotLoaded())

    @wrap(torch.nn.Module, "load_state_dict")
    def load(
        original: Original, model: torch.nn.Module, state_dict: object, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(state_dict, _NotLoaded):
            return original(model, {}, strict=False)
        return original(model, state_dict, *args, **kwargs)
