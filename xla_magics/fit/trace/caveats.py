"""Where a real run can differ from what was traced."""

import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from xla_magics.base.figures import format_bytes, join_names
from xla_magics.base.frames import frames, is_users_file
from xla_magics.fit.trace_records import Graph

Shape = tuple[int, ...]

_LOWERED_DIFFERENTLY = {"gather", "scatter", "scatter_add", "scatter_reduce"}


def about_stand_in(tensor: torch.Tensor, fallback: bool, cell_file: str) -> Iterator[str]:
    place, line = "in a library", ""
    if frame := next((f for f in frames() if is_users_file(f.f_code.co_filename)), None):
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        place = f"in `{frame.f_code.co_name}`" + (f" (`{line}`)" if line else "")
        if frame.f_code.co_filename == cell_file:
            place = f"at cell line {frame.f_lineno}"
    is_condition = line.split(None, 1)[:1] in (["if"], ["elif"], ["while"])
    if fallback:
        yield (
            f"An operation {place} runs on the CPU and needs values. It got stand-ins, so the "
            "shapes after it can differ, and on a TPU it splits the step in two."
        )
    elif tensor.numel() == 1 and (tensor.dtype == torch.bool or is_condition):
        yield (
            f"A tensor's value decides what runs {place}. It got a stand-in, "
            "so only one branch was judged."
        )


def about_steps(graphs: Iterable[Graph], trains: bool) -> Iterator[str]:
    operators = {origin.operator for graph in graphs for origin in graph.origins}
    if names := sorted(name for name in _LOWERED_DIFFERENTLY if f"aten__{name}" in operators):
        yield (
            f"torch_xla lowers {join_names(names)} differently for a TPU than it did here, on the "
            "CPU. The memory of those operations can differ."
        )
    if not trains:
        yield "The cell ran no backward pass, so this judges inference, not training."


def about_unsharded(weights: Mapping[str, int], inputs: Sequence[Shape]) -> Iterator[str]:
    """Under SPMD. `weights` has the size of each large one that is whole on every core."""
    if weights:
        names = sorted(weights, key=lambda name: -weights[name])
        listed = ", ".join(f"`{name}` ({format_bytes(weights[name])})" for name in names[:3])
        more = f" and {len(names) - 3:,} more" if names[3:] else ""
        yield (
            f"Not sharded, so whole on every core: {listed}{more}. "
            "`xs.mark_sharding` or FSDPv2 would split them."
        )
    if inputs:
        yield (
            f"Inputs that are not sharded: {', '.join(str(list(shape)) for shape in inputs[:3])}. "
            "Each core may then compute the whole batch. Give `MpDeviceLoader` an "
            "`input_sharding`, or use `xs.mark_sharding`."
        )
