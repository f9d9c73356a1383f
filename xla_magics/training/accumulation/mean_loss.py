"""Whether a loss is a mean over its batch, read from autograd's graph without running anything.

Only then is the mean of the small batches' gradients that of the large batch.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import torch

Kind = Literal["mean", "sum", "unknown"]

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Stack", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"}
_REDUCTIONS = {"Mean": "mean", "Sum": "sum"}
_LOSS_REDUCTIONS = {torch.nn._reduction.get_enum(name): name for name in _REDUCTIONS.values()}
_RESHAPES_WEIGHTS = {*_REDUCTIONS, "Norm", "LinalgVectorNorm", "Cat", "Stack", "Select", "Slice"}
_SMOOTHING = ("Div", "Sum", "MaskedFill", "Neg", "Sum")  # cross_entropy's second term
_HALF_AND_CORES = 2 * 8  # a mean may also be divided by these


class Term(NamedTuple):
    """One term of a loss: how it reduces the batch's samples, and its node in autograd's graph."""

    kind: Kind
    node: Any


def terms_of(node: Any, rows: Collection[int], divisors: tuple[float, ...] = ()) -> Iterator[Term]:
    """Yield the terms of a loss that depend on the samples.

    `rows` are the batch's leading sizes, if a loader gave it. `divisors` are the numbers that this
    part of the loss is divided by further on.
    """
    name, operands = _name(node), _operands(node)
    if _depends_only_on_weights(node) or _is_smoothing(node):
        return
    if name in ("Mul", "Div") and (divisor := _divisor(node)) is not None:
        yield from terms_of(operands[0][0], rows, (*divisors, divisor))
    elif (
        name == "Mul"
        and len(operands) > 1
        and any(_depends_only_on_weights(each) for each, _ in operands)
    ):
        yield from (term for each, _ in operands for term in terms_of(each, rows, divisors))
    elif _reduces_samples(node, rows):
        is_mean = _reduction(node) == "mean"
        is_mean |= any(_makes_a_mean(each, operands[0][1], rows) for each in divisors)
        yield Term("mean" if is_mean else "sum", node)
    elif name in _LINEAR or name in _REDUCTIONS:
        yield from (term for each, _ in operands for term in terms_of(each, rows, divisors))
    else:
        yield Term("unknown", node)


def counted_targets(terms: list[Term]) -> tuple[torch.Tensor, int] | None:
    """Return what a lone cross entropy divides by, and how many targets it has in all.

    The two differ by its ignored targets and its classes' weights. For any other loss, None.
    """
    node: Any = terms[0].node if len(terms) == 1 else None
    if not _name(node).startswith("NllLoss") or _reduction(node) != "mean":
        return None
    targets, weights = node._saved_target, node._saved_weight
    counts = targets != _signed(node._saved_ignore_index)
    counts = counts if weights is None else weights[targets * counts] * counts
    return counts.float().sum(), targets.numel()


def _name(node: Any) -> str:
    """Return the operation of an autograd node, as "Mul" for `MulBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def _operands(node: Any) -> list[tuple[Any, tuple[int, ...]]]:
    """Return the nodes of a node's operands that need a gradient, each with its shape."""
    edges = (edge for edge in getattr(node, "next_functions", ()) if edge[0] is not None)
    return [(operand, tuple(operand._input_metadata[place].shape)) for operand, place in edges]


def _signed(saved: int) -> int:
    """Return a number that autograd has saved as an unsigned one, with its sign."""
    return saved - 2**64 if saved >= 2**63 else saved


def _upstream(node: Any, follows: Callable[[tuple[int, ...]], bool]) -> Iterator[Any]:
    """Yield a node and those it is computed from, through the shapes that `follows` accepts."""
    seen, waiting = {node}, [node]
    while waiting:
        yield (node := waiting.pop())
        new = {each for each, shape in _operands(node) if each not in seen and follows(shape)}
        seen |= new
        waiting += new


def _depends_only_on_weights(node: Any) -> bool:
    """Whether this term depends only on the weights, as a penalty does.

    The data has no node, and shows only where it gives a result its shape.
    """
    for each in _upstream(node, lambda shape: True):
        operands = _operands(each)
        if not operands or _name(each) in _RESHAPES_WEIGHTS:
            continue
        is_matrix_product = _name(each).lower().endswith(("mm", "mv", "dot"))
        if is_matrix_product:
            if len(operands) < len(each.next_functions):  # the one without a node is data
                return False
        else:
            sizes = {math.prod(result.shape) for result in each._input_metadata}
            if not sizes <= {1, math.prod(operands[0][1])}:
                return False
    return True


def _is_smoothing(node: Any) -> bool:
    """Whether this is cross entropy's term for label smoothing, which has the other's divisor."""
    for name in _SMOOTHING:
        if _name(node) != name:
            return False
        node = _operands(node)[0][0]
    return "LogSoftmax" in map(_name, (node, *(each for each, _ in _operands(node))))


def _reduction(node: Any) -> str | None:
    """Return "mean" or "sum" for a node that reduces, or for a loss function's, and else None."""
    return _REDUCTIONS.get(_name(node)) or _LOSS_REDUCTIONS.get(
        getattr(node, "_saved_reduction", None)
    )


def _reduces_samples(node: Any, rows: Collection[int]) -> bool:
    """Whether a node is the one that reduces the samples' own losses.

    It is not if it reduces a list of losses, or figures of the whole batch, such as each class's
    Dice score.
    """
    if not _is_over_rows(node, rows):
        return False
    operand, shape = _operands(node)[0]
    alike = _upstream(operand, lambda other: other in (shape, ()))
    is_list = _name(operand) == "Stack" and len(shape) == 1
    return not is_list and not any(
        _is_over_rows(each, rows) and not _depends_only_on_weights(each) for each in alike
    )


def _is_over_rows(node: Any, rows: Collection[int]) -> bool:
    """Whether a node reduces over the batch's rows."""
    if not _reduction(node):
        return False
    shape = _operands(node)[0][1]
    if not shape:
        return False
    dimensions = [_signed(each) % len(shape) for each in getattr(node, "_saved_dim", None) or ()]
    if dimensions or _name(node) == "Sum":
        return 0 in (dimensions or [0]) and _is_whole_batches(shape[0], rows)
    return True


def _divisor(node: Any) -> float | None:
    """Return the plain number that a product or a quotient divides by, or None.

    It is None for a factor on the device, as a count of tokens is: to read it would run the step.
    """
    is_product = _name(node) == "Mul"
    is_first = node.next_functions[0][0] is not None
    if len(_operands(node)) != 1 or not (is_first or is_product):
        return None
    factor = node._saved_other if is_first else node._saved_self
    if torch.is_tensor(factor) and (factor.is_xla or factor.dim()):
        return None
    size = abs(float(factor))
    return 1 / size if is_product and size else size


def _is_whole_batches(size: int, rows: Collection[int]) -> bool:
    """Whether a size is a multiple of the batch's, as when tokens or pixels were flattened in."""
    return not rows or any(count and size % count == 0 for count in rows)


def _makes_a_mean(divisor: float, shape: tuple[int, ...], rows: Collection[int]) -> bool:
    """Whether dividing a sum of this shape by `divisor` makes it a mean over the samples.

    It does if that counts the samples, with some of their elements or none. A divisor such as 1000
    or 0.5 only weights the term.
    """
    count = round(divisor) if math.isfinite(divisor) else 0
    return (
        count > 0
        and math.isclose(divisor, count, rel_tol=1e-6)
        and _is_whole_batches(count, {*rows, shape[0]})
        and _HALF_AND_CORES * math.prod(shape) % count == 0
    )
