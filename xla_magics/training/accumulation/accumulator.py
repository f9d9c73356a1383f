"""`--accumulate N`: the cell's own loop updates once in N batches, as one large batch would.

We take the gradients at each `optimizer.step()`, so we need not know how or where the loop clears
them. Any other write to one shows as a new mark, and is refused. What the loop asked for between
`backward()` and the step, such as clipping, is done at the update, in the same order.

A *group* is the batches of one update.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from xla_magics.advice.snippets import accumulating_loop
from xla_magics.base.figures import plural
from xla_magics.base.frames import frames, function_locals, package_of
from xla_magics.errors import XlaMagicsError
from xla_magics.integrations.registry import frameworks_among
from xla_magics.sharing.values.arrays import optimizer_weights
from xla_magics.training.accumulation.mean_loss import Kind, counted_targets, terms_of
from xla_magics.training.batches import tensors_in
from xla_magics.training.device import LoopDevice

_SEVERAL_PASSES = (
    "this loop runs several backward passes for one optimizer step, as a loop does that already "
    "accumulates, or that uses SAM, AWP or FGM"
)
_SEVERAL_OPTIMIZERS = "this loop steps several optimizers, or one twice for a backward pass"
_NOT_A_MEAN = (
    "this loss is not shown to be a mean over the batch. It has a term such as a sum divided by a "
    "tensor, a root of a mean, or a Dice score of the whole batch"
)


class Accumulator:
    """Sums a loop's gradients and holds back its updates, for one run of a cell on one core."""

    def __init__(
        self, batches: int, spmd: bool, device: LoopDevice, group: int | None = None
    ) -> None:
        """Update once in `batches`.

        A trace may set a shorter `group`, which has the same graphs.
        """
        self._batches = batches
        self._spmd = spmd
        self._device = device
        self._group = group or batches
        self._optimizer: Optimizer | None = None
        self._earlier_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_in_our_call = False  # whose own calls are none of the loop's
        self._unused_steps = 0
        self._targets_in_a_batch = 0
        # By iterator, which of a batch's tensors begin with the loader's batch size.
        self._batch_sized_places = weakref.WeakKeyDictionary[Any, list[int]]()
        # Since the last step:
        self._backward_passes = 0
        self._taken = weakref.WeakKeyDictionary[Any, list[float]]()  # each batch's share
        self._has_new_batch = False
        self._kinds: set[Kind] = set()  # of the loss's terms
        self._targets: torch.Tensor | None = None  # that it averages over, as a share of a batch's
        self._rows: set[int] = set()  # the leading sizes in the latest batch
        self._is_full = True
        self._deferred: list[Callable[[], Any]] = []
        self._clipped: set[torch.Tensor] = set()
        self._marks: list[object] = []  # of the gradients, after the backward pass
        # The one weight that was left a gradient of zeros, and that gradient's mark.
        self._uncleared: tuple[torch.Tensor, object] | None = None
        # Of the group:
        self._sums: dict[torch.Tensor, torch.Tensor] = {}
        self._shares: list[Any] = []  # numbers or device tensors: 1 for a full batch
        self._update_calls: list[Callable[[], Any]] = []
        self._training_batches: Callable[[], Any] = lambda: None

    def backward(self, run: Callable[[], None], losses: Iterable[torch.Tensor]) -> None:
        """Run a backward pass of the loop's, and check that it can be accumulated."""
        if self._is_in_our_call:
            return run()
        self._read_losses(losses)
        if self._optimizer is None:
            self._check_first_passes()
        elif self._has_new_batch and all(weight.grad is None for weight in self._weights()):
            # The loop threw a batch away, as after a NaN.
            self._backward_passes = 0
            self._deferred = []
        was_uncleared = self._is_uncleared()
        self._call_as_ours(run)
        if was_uncleared and not self._is_uncleared():  # the next fold's pass leaves it alone
            self._refuse("this loop does not call `zero_grad()` for each step")
        self._backward_passes += 1
        self._has_new_batch = False
        self._marks = [self._mark(weight.grad) for weight in self._weights()]

    def defer(self, call: Callable[[], Any], clipped: Iterable[torch.Tensor] = ()) -> bool:
        """Put a call off until the update. Return False if it is not for a step's gradients."""
        is_deferred = self._backward_passes > 0 and not self._is_in_our_call
        if is_deferred:
            self._deferred.append(call)
            self._clipped.update(weight for weight in clipped if weight.grad is not None)
        return is_deferred

    def step(self, optimizer: Optimizer, run: Callable[[], Any], has_closure: bool) -> Any:
        """Take the gradients of an `optimizer.step()`, and call `run` only if the group is full."""
        if self._is_in_our_call or not _trains_on_device(optimizer):
            return run()
        self._check_step(optimizer, has_closure)
        self._clipped.clear()
        self._add_batch()
        self._update_calls = [*self._deferred, run]
        self._deferred = []
        self._backward_passes = 0
        result = self._apply() if len(self._shares) == self._group else None
        self._take_gradients_away()
        return result

    def _check_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Refuse a step that would not give the large batch's update. Adopt a new optimizer."""
        weights = optimizer_weights(optimizer)
        if has_closure:
            self._refuse_framework()
            self._refuse("this loop passes a closure to `optimizer.step`")
        if self._backward_passes != 1:
            self._refuse(_SEVERAL_PASSES if self._backward_passes else _SEVERAL_OPTIMIZERS)
        if optimizer is not self._optimizer:
            self._adopt(optimizer)
        elif self._marks != [self._mark(weight.grad) for weight in weights]:
            self._refuse(
                "this loop changes the gradients between `backward()` and the step, other than "
                "by `clip_grad_norm_`, `clip_grad_value_` or `xm.reduce_gradients`"
            )
        if any(weight._backward_hooks for weight in weights):
            self._refuse("a hook on a weight may change each small batch's gradient")
        if "sum" in self._kinds:
            raise XlaMagicsError(
                "`--accumulate` takes the mean of the batches' gradients, and this loss is a sum "
                f"over its batch: each update would be {self._batches} times too small. Make it a "
                "mean, and multiply that by the large batch's size to keep its scale."
            )
        if "unknown" in self._kinds:
            self._refuse(_NOT_A_MEAN)
        if self._clipped.difference(weights):
            self._refuse("this loop clips gradients of weights that the optimizer does not hold")

    def take(self, batches: Iterator[Any], fetch: Callable[[], Any], full_size: int | None) -> Any:
        """Return a loader's next batch. When the training loader has none, apply a short group."""
        if self._is_in_our_call:
            return fetch()
        try:
            batch = self._call_as_ours(fetch)
        except StopIteration:
            self._taken.pop(batches, None)
            if batches is self._training_batches() and self._shares and not self._backward_passes:
                self._apply()
                self._take_gradients_away(expects_clearing=False)
                self._device.sync()
            raise
        share = self._share_of(batch, batches, full_size)
        self._taken.setdefault(batches, []).append(share)
        self._has_new_batch = True
        self._is_full = share == 1
        return batch

    def check_update(self, optimizer: Optimizer) -> None:
        """Refuse an update that begins without us, since we could not hold it back."""
        if not self._is_in_our_call and _trains_on_device(optimizer):
            self._refuse(f"the step of `{type(optimizer).__name__}` cannot be held back")

    def drop_group(self) -> None:
        """Throw away the gradients that no update has used."""
        self._unused_steps += len(self._shares)
        self._begin_group()
        if self._uncleared and self._is_uncleared():
            self._uncleared[0].grad = None

    def close(self) -> str | None:
        """End the run, and return what the user should know.

        A short group is dropped, since an update here would come after the cell's last line.
        """
        self.drop_group()
        if self._optimizer is None:
            return "`--accumulate` did nothing: no optimizer stepped weights on `device`."
        if not self._unused_steps:
            return None
        steps = plural(self._unused_steps, "step")
        return (
            f"The gradients of {steps} were not applied: the loop ended "
            f"within a group of {self._batches}, and not at the end of a loader."
        )

    def _read_losses(self, losses: Iterable[torch.Tensor]) -> None:
        """Find out whether the losses are means, and over how many targets."""
        terms = [term for loss in losses for term in terms_of(loss.grad_fn, self._rows)]
        # A short last batch may be divided by the full size, or match another size by chance.
        if self._is_full:
            self._kinds = {term.kind for term in terms} or {"unknown"}
        else:
            self._kinds = set()
        self._targets = None
        if counted := counted_targets(terms):
            divisor, all_targets = counted
            self._targets_in_a_batch = self._targets_in_a_batch or all_targets
            self._targets = divisor / self._targets_in_a_batch

    def _share_of(self, batch: Any, batches: Iterator[Any], full_size: int | None) -> float:
        """Return a batch's size as a share of a full one's.

        A short last batch counts for less, as its samples would in the large one.
        """
        sizes = [len(tensor) for tensor in tensors_in(batch) if tensor.dim()]
        self._rows = set(sizes)
        # Only tensors that have led with the loader's batch size can tell: others may be ragged.
        places = self._batch_sized_places.setdefault(
            batches, [place for place, size in enumerate(sizes) if size == full_size]
        )
        told = {sizes[place] for place in places if place < len(sizes)}
        return min(1.0, max(told) / full_size) if told and full_size else 1.0

    def _add_batch(self) -> None:
        """Add the gradients to the group's sums, weighted by their batch's share."""
        # The training loader has given one batch. One for validation, if left early, gave several.
        feeders = [(each, shares[0]) for each, shares in self._taken.items() if len(shares) == 1]
        feeder, share = feeders[0] if feeders else (None, 1.0)
        if feeder is not None:
            self._training_batches = weakref.ref(feeder)
        self._taken.clear()
        self._shares.append(share if self._targets is None else self._targets)
        for weight in self._weights():
            if weight.grad is not None:
                # A copy: the loop may clear its own in place.
                part = weight.grad.detach() * self._shares[-1]
                self._sums[weight] = self._sums[weight].add_(part) if weight in self._sums else part

    def _apply(self) -> Any:
        """Make the group's update with the mean of its gradients, and return the step's result."""
        whole = sum(self._shares)
        whole = whole + (whole == 0)  # 1 if every target was ignored; an `if` would read the device
        for weight in self._weights():
            total = self._sums.get(weight)
            weight.grad = None if total is None else total.div_(whole)
        calls = self._update_calls
        self._begin_group()
        result = None
        for call in calls:
            result = self._call_as_ours(call)
        return result

    def _begin_group(self) -> None:
        self._sums = {}
        self._shares = []
        self._update_calls = []

    def _take_gradients_away(self, expects_clearing: bool = True) -> None:
        """Drop the weights' gradients, which would be a second copy on the device.

        The smallest weight keeps one of zeros, by which we see whether the loop clears them.
        """
        weights = [weight for weight in self._weights() if weight.grad is not None]
        for weight in weights:
            weight.grad = None
        self._uncleared = None
        if weights and expects_clearing:
            smallest = min(weights, key=torch.numel)
            smallest.grad = torch.zeros_like(smallest)
            self._uncleared = smallest, self._mark(smallest.grad)

    def _is_uncleared(self) -> bool:
        """Whether the gradient of zeros that we left is still untouched."""
        return (
            self._uncleared is not None
            and self._mark(self._uncleared[0].grad) == self._uncleared[1]
        )

    def _adopt(self, optimizer: Optimizer) -> None:
        """Go on with a new optimizer, as that of the next fold or stage. Refuse a wrapped one."""
        if optimizer in self._earlier_optimizers:
            self._refuse(_SEVERAL_OPTIMIZERS)
        for frame in frames():
            if frame.f_code.co_name != "step" or package_of(frame) == "xla_magics":
                continue
            caller = dict(function_locals(frame)).get("self")
            if caller is not optimizer and hasattr(caller, "param_groups"):
                self._refuse_framework()
                self._refuse(f"`{type(caller).__name__}` wraps the optimizer, and counts its steps")
        self.drop_group()
        self._earlier_optimizers.add(optimizer)
        self._optimizer = optimizer

    def _check_first_passes(self) -> None:
        """Refuse a trainer, or a second backward pass, before any optimizer has stepped."""
        self._refuse_framework()
        if self._backward_passes:
            self._refuse(_SEVERAL_PASSES)

    def _refuse_framework(self) -> None:
        """Refuse if a framework's trainer runs the loop, since it has a setting of its own."""
        if frameworks := frameworks_among(map(package_of, frames())):
            outermost = frameworks[-1]
            raise XlaMagicsError(
                f"`{outermost.driver}` accumulates by itself. In place of `--accumulate`, pass "
                f"`{outermost.accumulation_keyword}={self._batches}` "
                f"to `{outermost.settings_class}`."
            )

    def _refuse(self, reason: str) -> NoReturn:
        raise XlaMagicsError(
            f"`--accumulate` cannot give the large batch's update: {reason}. Leave the flag out, "
            f"and accumulate in the loop:\n\n{accumulating_loop(self._batches, self._spmd)}"
        )

    def _weights(self) -> list[torch.Tensor]:
        return optimizer_weights(self._optimizer) if self._optimizer else []

    def _call_as_ours(self, call: Callable[[], Any]) -> Any:
        self._is_in_our_call = True
        try:
            return call()
        finally:
            self._is_in_our_call = False

    def _mark(self, gradient: torch.Tensor | None) -> object:
        """Return a value that differs after any write to a gradient."""
        if gradient is None:
            return None
        return self._device.mark(gradient) if gradient.is_xla else gradient._version


def _trains_on_device(optimizer: Optimizer) -> bool:
    return any(weight.is_xla for weight in optimizer_weights(optimizer))
