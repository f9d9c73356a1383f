"""IPython magics for PyTorch on TPUs. Load them with ``%load_ext xla_magics``."""

from typing import TYPE_CHECKING, Any, TypeVar

from xla_magics.base.installation import __version__ as __version__
from xla_magics.diagnose import Diagnosis, explain
from xla_magics.errors import XlaMagicsError
from xla_magics.gathering import gather

if TYPE_CHECKING:
    from xla_magics.results import RunResult
    from xla_magics.watch.timeline import Sample

__all__ = ["Diagnosis", "XlaMagicsError", "explain", "gather", "last_run", "shard", "timeline"]
_Model = TypeVar("_Model")

# The extension is imported on demand: the cores and `explain` have no use for IPython.


def last_run() -> "RunResult | None":
    """The closing line of the latest ``%%tpu_step`` as an object, with its findings."""
    from xla_magics.notebook.extension import current_session

    return current_session().last_run


def timeline() -> "list[Sample]":
    """The samples that ``%hbm_watch`` has taken, oldest first."""
    from xla_magics.notebook.extension import current_session

    return current_session().monitor.timeline.samples()


def shard(model: _Model) -> _Model:
    """Under ``%%tpu_step --spmd``, move a model to the cores with each matrix split over them.

    Its optimizer's state follows, and from then on `MpDeviceLoader` splits each batch.
    """
    from xla_magics import runtime

    if not hasattr(model, "named_parameters"):
        raise XlaMagicsError(f"shard takes a torch.nn.Module, not a {type(model).__name__}.")
    if (said := runtime.shard(model)) is None:
        raise XlaMagicsError("shard works only in a cell that starts with `%%tpu_step --spmd`.")
    print(said)
    return model


def load_ipython_extension(shell: Any) -> None:
    from xla_magics.notebook.extension import Extension

    unload_ipython_extension(shell)
    Extension(shell).load()


def unload_ipython_extension(shell: Any) -> None:
    if "xla_magics" in shell.meta:
        shell.meta["xla_magics"].unload()
