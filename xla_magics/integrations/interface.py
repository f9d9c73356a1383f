"""What the product asks about a library, and what a library's patches may ask in return.

A library's file subclasses one of these classes and overrides what applies. It imports neither
its library nor torch until it is called, because the kernel and `explain` load every such file.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor, nn

Framework = Literal["torch_xla", "lightning", "transformers", "accelerate"]


class Runtime(Protocol):
    """The XLA runtime of a core or a trace, for patches that may not import torch_xla."""

    def device_count(self) -> int:
        """How many devices train together. That is 1 under `--independent` and `--spmd`."""

    def rank(self) -> int:
        """This core's number among those that train together."""

    def is_spmd(self) -> bool:
        """Whether one program runs over all the cores."""

    def is_cell_thread(self) -> bool:
        """Whether the caller is on the thread that runs a core's cell."""

    def shard_model(self, model: "nn.Module") -> None:
        """Move a model to the cores, with each matrix split over them."""

    def split_rows(self, tensor: "Tensor") -> None:
        """Split a device tensor over the cores along its first axis."""

    def inside_fsdp_wrapper(self, module: "nn.Module") -> "nn.Module | None":
        """The module that an FSDPv2 wrapper holds, or None for any other module."""

    def keeping_optimizer_step(self) -> AbstractContextManager[None]:
        """A context that puts back `xm.optimizer_step`, if a library replaces it meanwhile."""


class TraceControls(NamedTuple):
    """What a library's patches may ask of the trace that `%%tpu_fit` is recording."""

    has_shown_enough: Callable[[Any], bool]  # for this object's loop; ask once a step
    is_empty_weight: Callable[["Tensor"], bool]  # whether a tensor has a shape and no values
    bytes_of: Callable[["Tensor"], bytes]  # the elements of a tensor that has values
    note_saving: Callable[[], None]  # to call before empty weights are saved


class NativeFileCall(NamedTuple):
    """A function that opens a file from native code, where Python's `open` cannot see it."""

    owner: Any
    name: str
    position: int  # of the path among its arguments
    keyword: str
    writes: bool


class Integration:
    """All that we know about one library. By default, a library needs nothing."""

    packages: tuple[str, ...] = ()
    # For a package that is slow to import, and known to start no thread and take no device.
    is_preloaded = False
    # The module and the name of the base class of its models, if `register_model_class` has work.
    model_base: tuple[str, str] | None = None
    # The fields that it sets on a model for one process. They never come home from the cores.
    process_fields: tuple[str, ...] = ()
    # Its marks on a model, which stay on the cores even if the model was made there.
    process_marks: tuple[str, ...] = ()
    # Whether its hooks on a model belong with attributes that do come home.
    are_hooks_part_of_the_model = False

    def patch_for_xla(self, runtime: Runtime) -> None:
        """Make it work on an XLA device, in a process that has started. For cores and traces."""

    def patch_file_writers(self, note_written: Callable[[Any], None]) -> None:
        """Make it save device tensors, and report each path. The launcher calls this once."""

    def patch_for_trace(self, trace: TraceControls) -> None:
        """Make it skip what a trace has no use for: weights, and further steps."""

    def observe_generation(self, generating: Callable[[], AbstractContextManager[None]]) -> None:
        """Make it generate text inside the context that `generating` returns."""

    def redirect_progress_bars(self, send: Callable[[int, str | None], bool]) -> None:
        """Make it hand each bar's key and text to `send`, which answers whether it took them."""

    def native_file_calls(self) -> Iterable[NativeFileCall]:
        """Its functions that a trace must redirect. There are none if it is not installed."""
        return ()

    def cache_folders(self) -> list[str]:
        """The folders for its downloads that the user has moved out of the usual cache."""
        return []

    def go_offline(self) -> None:
        """Make it use only its cache, since a trace is about to refuse all connections."""

    def register_model_class(self, kind: type) -> None:
        """Do what a model's constructor does for its class. Unpickling calls no constructor."""

    def has_put_under_autocast(self, model: "nn.Module") -> bool:
        """Whether it has wrapped this model's forward pass in autocast."""
        return False

    def checkpointing_call(self, model: "nn.Module") -> str | None:
        """The call that switches on gradient checkpointing, if the model is one of its own."""
        return None


class TrainingFramework(Integration):
    """A library that drives the training, so that advice must be written in its terms."""

    is_preloaded = True
    name: Framework
    driver: str  # the class that the user creates to train
    settings_class: str  # the class that takes the settings below
    runs_the_loop: bool  # or else the user writes the loop
    traceback_pattern: str  # matches the paths of its files in a traceback
    accumulation_keyword: str
    workers_keyword: str | None = None
    half_weights_setting: str | None = None
    lighter_optimizer_setting: str | None = None
    predictions_to_host_setting: str | None = None

    def settings_code(self, *settings: str) -> str:
        """Code to paste that passes these `name=value` settings."""
        raise NotImplementedError

    def precision_setting(self, on_gpu: bool) -> str:
        """The setting for mixed precision. The GPUs of Kaggle and Colab have no bfloat16."""
        raise NotImplementedError

    def batch_keyword(self, trains: bool) -> str | None:
        """The setting for the batch size, or None where the user's loader has it."""
        return None

    def accumulation_code(self, batch: int | None, steps: int) -> str:
        """Code to paste that accumulates gradients over this many steps."""
        return self.settings_code(f"{self.accumulation_keyword}={steps}")


class AugmentationLibrary(Integration):
    """A library whose pipelines carry a random generator of their own."""

    def is_pipeline_class(self, kind: type) -> bool:
        """Whether this class of the library's, or subclass of one, has such a generator."""
        raise NotImplementedError

    def seed(self, pipeline: Any, numpy_generator: Any, python_generator: Any) -> None:
        """Make a pipeline draw from these generators."""
        raise NotImplementedError


class TableLibrary(Integration):
    """A library of tables, such as data frames. A table may also be a single column."""

    table_base: tuple[str, str]  # the module and the name of the base class of its tables

    def join(self, tables: Sequence[Any]) -> Any:
        """The tables end to end."""
        raise NotImplementedError

    def join_in_order(self, tables: Sequence[Any], order: Sequence[int]) -> Any:
        """The tables end to end, and then only these rows, in this order."""
        raise NotImplementedError

    def columns(self, table: Any) -> list[tuple[Any, Any]]:
        """Each column with its name."""
        raise NotImplementedError

    def build(
        self,
        columns: Sequence[tuple[Any, str, Any]],
        labels: Any,
        label_names: list[Any],
        is_one_column: bool,
    ) -> Any:
        """A table from each column's name, type and values, and from the labels of its rows."""
        raise NotImplementedError

    def overwrite(self, table: Any, other: Any) -> None:
        """Give a table the contents of another, in place."""
        raise NotImplementedError

    def hash_rows(self, table: Any, stride: int) -> Any:
        """A NumPy array with a hash of one row in every `stride`."""
        raise NotImplementedError
