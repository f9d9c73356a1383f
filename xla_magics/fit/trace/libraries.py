"""Have other libraries skip what a trace has no use for: their weights, and further steps.

The patches themselves are in `integrations/`. This gives them what they may ask of the trace.
"""

from collections.abc import Callable

from xla_magics.base.frames import frames, package_of
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.integrations.interface import TraceControls
from xla_magics.integrations.registry import INTEGRATIONS, frameworks_among
from xla_magics.sharing.values import arrays, empty_weights

_ACTIVITY = "_tpu_fit_activity"  # the attribute under which a trainer's object holds its activity


def is_in_trainer() -> bool:
    """Whether the caller runs inside a loop that a framework drives."""
    return any(each.runs_the_loop for each in frameworks_among(map(package_of, frames())))


def install(
    progress: TraceProgress, on_cut: Callable[[], None], on_saving: Callable[[], None]
) -> None:
    """Have each integration patch its library for a trace.

    `on_cut` is called when a library's loop is to stop, and `on_saving` before it saves empty
    weights.
    """

    def has_shown_enough(loop_owner: object) -> bool:
        attributes = vars(loop_owner)
        activity = attributes.setdefault(_ACTIVITY, LoopActivity(progress))
        if not activity.has_shown_enough():
            return False
        del attributes[_ACTIVITY]  # the owner may run its loop again
        on_cut()
        return True

    controls = TraceControls(
        has_shown_enough=has_shown_enough,
        is_empty_weight=empty_weights.is_empty,
        bytes_of=lambda tensor: arrays.raw(tensor).tobytes(),
        note_saving=on_saving,
    )
    for library in INTEGRATIONS:
        library.patch_for_trace(controls)
