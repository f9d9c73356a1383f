"""Has other libraries skip what a trace has no use for: their weights, and further steps."""

from collections.abc import Callable
from typing import Any

from xla_magics.base.frames import frames, package_of
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.integrations.interface import TraceControls
from xla_magics.integrations.registry import INTEGRATIONS, frameworks_among
from xla_magics.sharing.values import arrays, empty_weights


def is_in_trainer() -> bool:
    """Whether the caller runs inside a loop that a framework drives."""
    return any(each.runs_the_loop for each in frameworks_among(map(package_of, frames())))


def install(
    progress: TraceProgress, on_cut: Callable[[], None], on_saving: Callable[[], None]
) -> None:
    def has_shown_enough(holder: Any) -> bool:
        activity = vars(holder).setdefault("_tpu_fit_pace", LoopActivity(progress))
        if not activity.has_shown_enough():
            return False
        del holder._tpu_fit_pace
        on_cut()
        return True

    controls = TraceControls(
        has_shown_enough=has_shown_enough,
        is_empty_weight=empty_weights.is_blank,
        bytes_of=lambda tensor: arrays.raw(tensor).tobytes(),
        note_saving=on_saving,
    )
    for library in INTEGRATIONS:
        library.patch_for_trace(controls)
