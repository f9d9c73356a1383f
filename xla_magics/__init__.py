"""IPython magics for PyTorch on TPUs. Load them with ``%load_ext xla_magics``."""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

from xla_magics.advice.explain import explain
from xla_magics.base.installation import __version__ as __version__
from xla_magics.diagnose.model import Diagnosis
from xla_magics.errors import XlaMagicsError
from xla_magics.training.gathering.gather import gather

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from xla_magics.notebook.step.result import RunResult
    from xla_magics.training.checkpoint.checkpoint import Checkpoint
    from xla_magics.watch.timeline import Sample

__all__ = [
    "Checkpoint",
    "Diagnosis",
    "XlaMagicsError",
    "explain",
    "gather",
    "last_run",
    "log",
    "shard",
    "time_is_up",
    "timeline",
]
_Model = TypeVar("_Model")

# The extension is imported on demand: the cores and `explain` have no use for IPython.


def last_run() -> "RunResult | None":
    """Return the closing line of the latest ``%%tpu_step`` as an object, with its findings."""
    from xla_magics.notebook.extension import current_session

    return current_session().last_run


def timeline() -> "list[Sample]":
    """Return the samples that ``%hbm_watch`` has taken, oldest first."""
    from xla_magics.notebook.extension import current_session

    return current_session().monitor.timeline.samples()


def log(*, step: int | None = None, **values: Any) -> None:
    """Record numbers or device scalars, with no wait for the device and no collective.

    `%hbm_watch` plots them, and `last_run().metrics` has them, averaged over the ranks that gave
    them. `step` is the number of updates so far, unless you give one.
    """
    from xla_magics.training import context, logged_values

    logged_values.check(values, step)
    here = context.nearest()
    if here and not here.is_trace:
        here.logged_values.add(values, step, may_wait=here is not context.current())


def time_is_up() -> bool:
    """Whether `--budget` or `--until` has run out.

    All cores see it turn True in the same step, so they leave the loop together.
    """
    from xla_magics.training.context import current

    context = current()
    if context is None:
        return False
    caller = sys._getframe(1)
    place = caller.f_code, caller.f_lasti
    return context.cues.time_is_up(place, context.activity.optimizer_steps)


def __getattr__(name: str) -> Any:
    """Import `Checkpoint` when it is first asked for."""
    if name != "Checkpoint":
        raise AttributeError(f"module 'xla_magics' has no attribute {name!r}")
    from xla_magics.training.checkpoint.checkpoint import Checkpoint  # which imports torch

    return Checkpoint


def shard(model: _Model) -> _Model:
    """Under ``%%tpu_step --spmd``, move a model to the cores with each matrix split over them.

    Its optimizer's state follows, and from then on `MpDeviceLoader` splits each batch.
    """
    from xla_magics import xla

    if not hasattr(model, "named_parameters"):
        raise XlaMagicsError(f"shard takes a torch.nn.Module, not a {type(model).__name__}.")
    summary = xla.shard(model)
    if summary is None:
        raise XlaMagicsError("shard works only in a cell that starts with `%%tpu_step --spmd`.")
    print(summary)
    return model


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from xla_magics.notebook.extension import Extension

    unload_ipython_extension(shell)
    Extension(shell).load()


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    if "xla_magics" in shell.meta:
        shell.meta["xla_magics"].unload()
