"""Word the ways in which a real run can differ from what was traced."""

import linecache
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from xla_magics.base.figures import format_bytes, join_names
from xla_magics.base.frames import frames, is_users_file
from xla_magics.fit.trace_records import Graph

Shape = tuple[int, ...]

# torch_xla 2.8 lowers these in one way for a TPU, and in another for the CPU device.
_LOWERED_DIFFERENTLY = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_CONDITION_KEYWORDS = ("if", "elif", "while")
_MOST_LISTED = 3


def about_stand_in(tensor: torch.Tensor, fallback: bool, cell_file: str) -> Iterator[str]:
    """Yield a caveat if a stand-in for this tensor feeds a CPU operation, or decides a branch."""
    place, line = _users_place_and_line(cell_file)
    words = line.split()
    is_condition = bool(words) and words[0] in _CONDITION_KEYWORDS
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


def _users_place_and_line(cell_file: str) -> tuple[str, str]:
    """Return where the user's innermost frame stands, in words, and the text of its line."""
    for frame in frames():
        code = frame.f_code
        if not is_users_file(code.co_filename):
            continue
        line = linecache.getline(code.co_filename, frame.f_lineno).strip()
        if code.co_filename == cell_file:
            return f"at cell line {frame.f_lineno}", line
        quote = f" (`{line}`)" if line else ""
        return f"in `{code.co_name}`{quote}", line
    return "in a library", ""


def about_steps(graphs: Iterable[Graph], trains: bool) -> Iterator[str]:
    """Yield caveats for operations that a TPU lowers otherwise, and for a lack of training."""
    operators = {origin.operator for graph in graphs for origin in graph.origins}
    names = sorted(name for name in _LOWERED_DIFFERENTLY if f"aten__{name}" in operators)
    if names:
        yield (
            f"torch_xla lowers {join_names(names)} differently for a TPU than it did here, on the "
            "CPU. The memory of those operations can differ."
        )
    if not trains:
        yield "The cell ran no backward pass, so this judges inference, not training."


def about_unsharded(weights: Mapping[str, int], inputs: Sequence[Shape]) -> Iterator[str]:
    """Yield caveats for the weights and inputs that SPMD leaves whole on every core.

    `weights` has the size of each such weight, by its name.
    """
    if weights:
        names = sorted(weights, key=lambda name: -weights[name])
        listed = ", ".join(
            f"`{name}` ({format_bytes(weights[name])})" for name in names[:_MOST_LISTED]
        )
        more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
        yield (
            f"Not sharded, so whole on every core: {listed}{more}. "
            "`xs.mark_sharding` or FSDPv2 would split them."
        )
    if inputs:
        shapes = ", ".join(str(list(shape)) for shape in inputs[:_MOST_LISTED])
        yield (
            f"Inputs that are not sharded: {shapes}. "
            "Each core may then compute the whole batch. Give `MpDeviceLoader` an "
            "`input_sharding`, or use `xs.mark_sharding`."
        )
