"""The rules that tell why a device ran out of memory.

Each rule returns its cause, or None where the evidence for it is lacking.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from xla_magics.base.figures import GIB, format_bytes
from xla_magics.diagnose import batch_memory
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.model import Allocation, Cause
from xla_magics.diagnose.shapes import Shape, shape_of

# For messages that state no capacity: a core of Kaggle's v3 or v5e.
_USUAL_CAPACITY = 16 * GIB
# The first steps add the optimizer's state and fill the prefetch queue, which is not growth.
_WARM_UP_STEPS = 2
_FEWEST_READINGS = 4  # that can show growth


class PaddedTensor(NamedTuple):
    """A tensor that loses memory to padding, with the axis that is padded most."""

    allocation: Allocation
    shape: Shape
    axis: int


def device_cause(case: Case) -> Cause:
    """Return why a TPU's HBM or a GPU ran out, by the most specific rule that applies."""
    rules = (
        _predictions,
        _sparse_core,
        _weights_alone,
        _many_steps,
        _growth,
        _large_outputs,
        _other_process,
        _fragmentation,
        _padding,
        _one_tensor,
        _mostly_weights,
        _attention,
        _many_small_tensors,
        _full_before_the_step,
    )
    for rule in rules:
        if cause := rule(case):
            return cause
    return _activations(case)


def on_chip_cause(case: Case) -> Cause:
    """Return why vmem or smem ran out: one operation needs more than the chip has."""
    report = case.report
    operation = f"One operation, `{report.operation}`," if report.operation else "One operation"
    return Cause(
        "on_chip",
        f"{operation} needs more {report.space or 'vmem'} than the chip has. This is a small "
        "scratch memory, separate from HBM, so a smaller batch is usually not the cure.",
    )


def most_padded(allocations: Sequence[Allocation]) -> PaddedTensor | None:
    """Return the tensor that loses most to padding, among those whose layout shows where."""
    for allocation in sorted(allocations, key=lambda each: each.padding_bytes, reverse=True):
        shape = shape_of(allocation)
        if allocation.padding_bytes and shape and shape.most_padded_axis is not None:
            return PaddedTensor(allocation, shape, shape.most_padded_axis)
    return None


def attention_scores(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Return the tensors whose shapes look like attention scores."""
    return [a for a in allocations if (shape := shape_of(a)) and shape.attention_length]


def _total_bytes(allocations: Sequence[Allocation]) -> int:
    return sum(allocation.size_bytes for allocation in allocations)


def _describe_largest_group(allocations: Sequence[Allocation]) -> str:
    """Return words such as "12 tensors of `f32[64,512]` take 9 GiB", for the costliest shape."""
    sizes: Counter[str | None] = Counter()
    for allocation in allocations:
        sizes[allocation.shape] += allocation.size_bytes
    shape, size = sizes.most_common(1)[0]
    count = sum(allocation.shape == shape for allocation in allocations)
    of_shape = f" of `{shape}`" if shape else ""
    subject = f"{count} tensors{of_shape} take" if count > 1 else f"A tensor{of_shape} takes"
    return f"{subject} {format_bytes(size)}"


def _predictions(case: Case) -> Cause | None:
    if not case.report.gathers_predictions:
        return None
    return Cause(
        "predictions",
        "Predictions pile up. The Trainer keeps every batch's logits on the device until the "
        "evaluation ends, so a smaller batch does not help.",
    )


def _sparse_core(case: Case) -> Cause | None:
    size = case.report.sparse_core_bytes
    if size is None or size < (case.report.program_bytes or 0):
        return None
    return Cause(
        "embeddings",
        f"Embeddings. The SparseCore, which holds embedding tables and their look-ups, needs "
        f"{format_bytes(size)} of the HBM that it shares with the rest of the step.",
    )


def _describe_fixed_part(case: Case) -> str:
    """Return a clause on the memory that the step holds at any batch."""
    facts = case.facts
    if not facts.parameter_bytes:
        size = format_bytes(case.report.argument_bytes or 0)
        return f"The step's arguments (weights, optimizer state and inputs) take {size}"
    weights = f"The weights take {format_bytes(facts.parameter_bytes)}"
    if not facts.optimizer_bytes:
        return weights
    owner = facts.optimizer_name or "the optimizer"
    return f"{weights} and {owner}'s state {format_bytes(facts.optimizer_bytes)}"


def _weights_alone(case: Case) -> Cause | None:
    """Blame weights and optimizer state that fill the core by themselves."""
    if not batch_memory.no_batch_fits(case.report, case.facts):
        return None
    return Cause(
        "weights",
        f"Weights and optimizer state. {_describe_fixed_part(case)} before any activation "
        "is stored, so no batch will fit.",
    )


def _mostly_weights(case: Case) -> Cause | None:
    """Blame weights, optimizer state and gradients that take most of the core."""
    fixed = batch_memory.fixed_bytes(case.report, case.facts)
    gradients = case.facts.parameter_bytes or 0  # training adds one for each weight
    capacity = case.report.capacity_bytes or _USUAL_CAPACITY
    if not fixed or fixed + gradients < 0.7 * capacity:
        return None
    return Cause(
        "weights",
        f"Weights and optimizer state. {_describe_fixed_part(case)}, and gradients come on top. "
        "That leaves little for activations, so a smaller batch may not be enough.",
    )


def _many_steps(case: Case) -> Cause | None:
    """Blame a missing sync, where the run counted several passes in one graph."""
    passes = case.facts.iterations_in_graph or 0
    # Two passes in a step are ordinary: a GAN, a siamese network.
    accumulates = (case.facts.accumulation or 1) > 1
    if passes < (2 if accumulates else 3):
        return None
    return Cause(
        "many_steps",
        f"Many steps in one graph. {passes:,} forward passes were traced with no "
        "`torch_xla.sync()` between them, so XLA tried to run them all as one program.",
    )


def _many_small_tensors(case: Case) -> Cause | None:
    """Suspect a missing sync, where the program is far larger than its largest tensor."""
    report = case.report
    program = report.program_bytes or 0
    if report.kind != "hbm_compile" or report.ambiguous or not report.allocations:
        return None
    largest = max(allocation.size_bytes for allocation in report.allocations)
    if case.facts.iterations_in_graph or not case.uses_torch or program < 1000 * largest:
        return None
    return Cause(
        "many_steps",
        f"Probably many steps in one graph. No tensor is over {format_bytes(largest)}, yet the "
        f"program needs {format_bytes(program)}: that is what a loop with no "
        "`torch_xla.sync()` looks like.",
    )


def _growth(case: Case) -> Cause | None:
    """Blame tensors that pile up, where memory rose in most steps and by a large amount."""
    readings = [(step, used) for step, used in case.facts.memory_by_step if step > _WARM_UP_STEPS]
    if len(readings) < _FEWEST_READINGS:
        return None
    first_step, first = readings[0]
    last_step, last = readings[-1]
    rises = sum(after > before for (_, before), (_, after) in itertools.pairwise(readings))
    is_steady = rises >= 0.7 * (len(readings) - 1)
    is_large = last - first >= max(0.25 * first, 0.1 * (case.report.capacity_bytes or 0))
    if not (is_steady and is_large):
        return None
    source = f" ({case.facts.memory_source})" if case.facts.memory_source else ""
    first_step += case.facts.resumed_steps
    last_step += case.facts.resumed_steps
    return Cause(
        "growth",
        f"Memory grows from step to step: {format_bytes(first)} at step {first_step:,}, "
        f"{format_bytes(last)} at step {last_step:,}{source}. Something keeps each step's "
        "tensors on the device, often a list of losses or predictions.",
    )


def _large_outputs(case: Case) -> Cause | None:
    """Blame the step's results, where they exceed the core and dwarf the step's arguments."""
    report = case.report
    outputs = report.output_bytes or 0
    capacity = report.capacity_bytes or _USUAL_CAPACITY
    if outputs < capacity or outputs < 2 * (report.argument_bytes or 0):
        return None
    return Cause(
        "outputs",
        f"The step's results. It returns {format_bytes(outputs)}: every tensor that a variable "
        "still holds at the sync is kept, including new optimizer state.",
    )


def _other_process(case: Case) -> Cause | None:
    """Blame another user of the GPU, where much of it is neither PyTorch's nor free."""
    report = case.report
    capacity, allocated = report.capacity_bytes, report.torch_allocated_bytes
    if not capacity or allocated is None or report.free_bytes is None:
        return None
    ours = allocated + (report.torch_cached_bytes or 0)
    if capacity - ours - report.free_bytes < 0.4 * capacity:
        return None
    return Cause(
        "other_process",
        f"Something else holds the GPU. PyTorch has only {format_bytes(ours)} of its "
        f"{format_bytes(capacity)}; the rest belongs to another process, or to TensorFlow or JAX "
        "in this one.",
    )


def _fragmentation(case: Case) -> Cause | None:
    report = case.report
    requested, free = report.requested_bytes, report.free_bytes
    cached = report.torch_cached_bytes or 0
    lost = report.fragmentation_bytes or 0
    if requested and cached > max(requested, 0.15 * (report.capacity_bytes or 0)):
        detail = f"PyTorch holds {format_bytes(cached)} unused, but in pieces that are too small"
    elif requested and free and free >= requested and not case.on_gpu:
        detail = f"{format_bytes(free)} is free, but not in one piece"
        if report.contiguous_bytes is not None:
            detail += f": the largest is {format_bytes(report.contiguous_bytes)}"
    elif report.program_bytes and lost > 0.25 * report.program_bytes:
        detail = f"{format_bytes(lost)} is lost in gaps between the program's tensors"
    else:
        return None
    return Cause("fragmentation", f"Fragmentation. {detail}. This happens close to the limit.")


def _padding(case: Case) -> Cause | None:
    report = case.report
    whole = report.program_bytes or report.used_bytes or _total_bytes(report.allocations)
    wasted = report.padding_bytes or sum(each.padding_bytes for each in report.allocations)
    if not wasted or wasted < 0.3 * whole:
        return None
    text = f"Padding. {format_bytes(wasted)} holds no data: a TPU stores tensors in 8 x 128 tiles."
    if worst := most_padded(report.allocations):
        allocation, shape, axis = worst
        text += (
            f" In `{allocation.shape}`, dimension {axis} is padded from {shape.dims[axis]} to "
            f"{shape.padded_dims[axis]}, so {format_bytes(allocation.unpadded_bytes or 0)} "
            f"takes {format_bytes(allocation.size_bytes)}."
        )
    return Cause("padding", text)


def _one_tensor(case: Case) -> Cause | None:
    """Blame a single tensor that takes half of the core or more."""
    report = case.report
    largest = max(report.allocations, key=lambda a: a.size_bytes, default=None)
    size = largest.size_bytes if largest else 0
    if report.form != "program":
        size = max(size, report.requested_bytes or 0)
    if size < 0.5 * (report.capacity_bytes or _USUAL_CAPACITY):
        return None
    name = f"`{largest.shape}`" if largest and largest.shape else "It"
    text = f"One huge tensor. {name} takes {format_bytes(size)} by itself."
    if largest and attention_scores([largest]):
        text += " It looks like attention scores, which grow with the square of the length."
    return Cause("one_tensor", text)


def _attention(case: Case) -> Cause | None:
    scores = attention_scores(case.report.allocations)
    if not scores or _total_bytes(scores) < 0.5 * _total_bytes(case.report.allocations):
        return None
    return Cause(
        "attention",
        f"Activations. {_describe_largest_group(scores)}: by their shape attention scores, "
        "which grow with the batch and with the square of the sequence length.",
    )


def _full_before_the_step(case: Case) -> Cause | None:
    """Blame what the core already held, where a buffer was refused at run time."""
    report = case.report
    if report.kind != "hbm_runtime" or report.form == "program":
        return None
    if case.facts.parameter_bytes:
        return Cause(
            "kept_tensors",
            f"Tensors kept on the device. {_describe_fixed_part(case)}; the rest is prefetched "
            "batches, the step's results and whatever other variables hold.",
        )
    return Cause(
        "resident",
        "The core was already full, and the message does not say of what: weights, optimizer "
        "state or prefetched batches. If this came while loading the first model or in its first "
        "step, the model is too large, and no batch will fit.",
    )


def _activations(case: Case) -> Cause:
    """Blame the activations, which is what remains when no other rule applies."""
    report = case.report
    scaling = "Activations are the results inside a step, and grow with the batch and input size."
    if report.form == "program":
        text = (
            "Activations. The step compiled, but its working memory does not fit beside the "
            "weights, optimizer state and batches that are already on the core."
        )
    elif report.allocations and report.program_bytes:
        text = f"Activations. {_describe_largest_group(report.allocations)}. {scaling}"
    elif report.program_bytes or case.facts.parameter_bytes:
        text = f"Activations. The step's working memory is too large. {scaling}"
    else:
        text = f"Probably activations: the message does not say what fills the memory. {scaling}"
    return Cause("activations", text)
