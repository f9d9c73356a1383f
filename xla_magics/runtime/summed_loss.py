"""Whether a loss grows with its batch, read from autograd's graph without running anything."""

import math
from collections.abc import Collection
from typing import Any

import torch

_TERMS = ("AddBackward", "SubBackward", "RsubBackward", "NegBackward", "StackBackward", "ToCopy")
_FACTORS = ("MulBackward", "DivBackward")
_SUM = torch.nn._reduction.get_enum("sum")
_HALF_AND_CORES = 2 * 8  # a mean may also be divided by these


def is_summed(node: Any, rows: Collection[int], divisors: tuple[float, ...] = ()) -> bool:
    """`rows` are the leading sizes in the batch, if a loader gave it."""
    name = type(node).__name__
    if name.startswith(_TERMS):
        return any(is_summed(term, rows, divisors) for term in _operands(node))
    if name.startswith(_FACTORS):
        divisor = _divisor(node)
        return divisor is not None and is_summed(_operands(node)[0], rows, (*divisors, divisor))
    is_loss_function = getattr(node, "_saved_reduction", None) == _SUM
    if not (is_loss_function or name == "SumBackward0"):
        return False
    operand, place = next(edge for edge in node.next_functions if edge[0] is not None)
    shape = _shape(operand, place)
    if type(operand).__name__.startswith("StackBackward") and len(shape) == 1:
        return is_summed(operand, rows, divisors)
    return (
        bool(shape)
        and (is_loss_function or _is_whole_batches(shape[0], rows))
        and not _has_no_samples(operand, shape, rows)
        and not any(_makes_a_mean(divisor, shape, rows) for divisor in divisors)
    )


def _operands(node: Any) -> list[Any]:
    return [operand for operand, _ in node.next_functions if operand is not None]


def _shape(node: Any, result: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[result].shape)


def _divisor(node: Any) -> float | None:
    """None for a factor on the device, as a count of tokens is: reading it would run the step."""
    is_product = type(node).__name__.startswith("Mul")
    is_first = node.next_functions[0][0] is not None
    if len(_operands(node)) != 1 or not (is_first or is_product):
        return None
    factor = node._saved_other if is_first else node._saved_self
    if torch.is_tensor(factor) and (factor.is_xla or factor.dim()):
        return None
    size = abs(float(factor))
    return 1 / size if is_product and size else size


def _is_whole_batches(size: int, rows: Collection[int]) -> bool:
    """The samples' tokens or pixels may have been flattened with them."""
    return not rows or any(count and size % count == 0 for count in rows)


def _has_no_samples(node: Any, shape: tuple[int, ...], rows: Collection[int]) -> bool:
    """It is a penalty on a weight, or its samples were reduced earlier, as for a router's load."""
    while not hasattr(node, "variable"):
        if type(node).__name__.startswith(("MeanBackward", "SumBackward")):
            is_over_rows = 0 in getattr(node, "_saved_dim", ())
            if is_over_rows and _is_whole_batches(node._saved_self_sym_sizes[0], rows):
                return True
        if type(node).__name__.startswith("CatBackward"):
            parts = [edge for edge in node.next_functions if edge[0] is not None]
            return all(_has_no_samples(part[0], _shape(*part), rows) for part in parts)
        operands = set(_operands(node))
        if len(operands) != 1:
            return False
        (node,) = operands
    return shape[0] in (node.variable.numel(), *node.variable.shape[:1])


def _makes_a_mean(divisor: float, shape: tuple[int, ...], rows: Collection[int]) -> bool:
    """It counts the samples, with some of their elements or none. 1000 or 0.5 is only a weight."""
    count = round(divisor) if math.isfinite(divisor) else 0
    return (
        count > 0
        and math.isclose(divisor, count, rel_tol=1e-6)
        and _is_whole_batches(count, {*rows, shape[0]})
        and _HALF_AND_CORES * math.prod(shape) % count == 0
    )
