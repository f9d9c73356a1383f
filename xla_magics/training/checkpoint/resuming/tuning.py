"""Applies the user's edits to the optimizers, schedulers and other states that were restored.

A schedule is run again with the new settings, but only after the old ones have given the saved
rate, which shows that nothing else had a say in it.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from xla_magics.base.debug_log import log_suppressed
from xla_magics.sharing.changes.heap import held_by
from xla_magics.sharing.values.arrays import is_optimizer
from xla_magics.training.checkpoint.carried.fields import FieldPath
from xla_magics.training.checkpoint.optimizers import have_the_same_groups
from xla_magics.training.checkpoint.resuming.refusals import Refusal, for_a_changed_setting
from xla_magics.training.checkpoint.resuming.settings import (
    Edit,
    Settings,
    are_equal,
    differences,
    have_one_shape,
    is_number,
    settings_of,
    write_settings,
)

# What a scheduler computes from its optimizer's rates.
_RATE_KEYS = ("lr", "initial_lr", "base_lrs", "_last_lr")


@dataclass
class Tunable:
    """An object with a state, and the settings that the cell gave it then and gives it now."""

    value: Any
    text: str
    old: Settings
    new: Settings

    @property
    def edited(self) -> list[FieldPath]:
        """The keys of the settings that the cell gives differently than it did."""
        return [key for key, new in self.new.items() if not are_equal(self.old.get(key, new), new)]

    def edits(self) -> Iterator[Edit]:
        """The edits as the user made them, without those that follow from a new rate."""
        for key in self.edited:
            if is_optimizer(self.value):
                *group, name = key
                if name == "lr" and (*group, "initial_lr") in self.new:
                    continue
                shown = "lr" if name == "initial_lr" else name
                yield Edit(self.spell((*group, shown)), self.old[key], self.new[key])
            elif not (_is_scheduler(self.value) and key[0] in _RATE_KEYS):
                for edit in differences(self.spell(key), self.old[key], self.new[key]):
                    if not edit.text.endswith(tuple(f"[{name!r}]" for name in _RATE_KEYS)):
                        yield edit

    def spell(self, key: FieldPath) -> str:
        """How the user would write one of its settings."""
        if is_optimizer(self.value):
            return f"{self.text}.param_groups[{key[1]}][{key[2]!r}]"
        return f"{self.text}[{key[0]!r}]" if type(self.value) is dict else f"{self.text}.{key[0]}"


def apply_edits(tunables: Sequence[Tunable]) -> list[Refusal]:
    """Apply the edits to objects that have their saved states. Returns those that cannot be."""
    refusals: list[Refusal] = []
    optimizers = [each for each in tunables if is_optimizer(each.value)]
    others = [each for each in tunables if not is_optimizer(each.value)]
    for optimizer in optimizers:
        schedulers = [each for each in others if _sets_rates_of(each.value, optimizer.value)]
        others = [each for each in others if not any(each is own for own in schedulers)]
        if any(each.edited for each in (optimizer, *schedulers)):
            refusals += _retune(optimizer, schedulers)
    for each in others:
        refusals += _merge_edits(each, each.edited)
    return refusals


def rates_by_formula(scheduler: object) -> list[float] | None:
    """The rates that a `LambdaLR`'s functions give for its step, or None for another value.

    Its state does not hold those functions, so an edit to one shows only here.
    """
    if not isinstance(scheduler, LambdaLR):
        return None
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    return [float(base * factor(scheduler.last_epoch)) for base, factor in pairs]


def set_rates(scheduler: LRScheduler, rates: Sequence[float]) -> None:
    """Give a scheduler's optimizer these rates, one for each group."""
    keys = (("param_groups", number, "lr") for number in range(len(rates)))
    write_settings(scheduler.optimizer, dict(zip(keys, rates, strict=True)))
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def _retune(optimizer: Tunable, schedulers: list[Tunable]) -> list[Refusal]:
    """Apply the edits to an optimizer and its schedulers. Returns those that cannot be.

    The schedule is run again with the new settings. Failing that, the rates are scaled.
    """
    replayed = _replay(optimizer, schedulers)
    if replayed is not None:
        return _merge_edits(optimizer, [key for key in optimizer.edited if key not in replayed])
    _scale_rates(optimizer)
    refusals = _merge_edits(optimizer, [key for key in optimizer.edited if key[-1] != "lr"])
    for scheduler in schedulers:
        if _follows_its_steps(scheduler.value):
            refusals += map(_for_a_schedule, scheduler.edits())
            _merge_edits(scheduler, [("base_lrs",)] if ("base_lrs",) in scheduler.edited else [])
        else:
            refusals += _merge_edits(
                scheduler, [key for key in scheduler.edited if key != ("_last_lr",)]
            )
        if hasattr(scheduler.value, "_last_lr"):
            scheduler.value._last_lr = [group["lr"] for group in optimizer.value.param_groups]
    return refusals


def _replay(optimizer: Tunable, schedulers: list[Tunable]) -> set[FieldPath] | None:
    """Step a scheduler from its new start to where it stood, and return the keys that it set.

    Returns None, and changes nothing, unless the same steps from the old start give the saved
    rates: only then is it known that nothing else had a say in them.
    """
    inner = {id(part) for each in schedulers for part in _schedulers_in(each.value)}
    outermost = [each for each in schedulers if id(each.value) not in inner]
    has_tensors = any(torch.is_tensor(group["lr"]) for group in optimizer.value.param_groups)
    if len(outermost) != 1 or has_tensors or not _follows_its_steps(outermost[0].value):
        return None
    driver = outermost[0]
    everyone = [optimizer, *schedulers]
    saved = [settings_of(each.value) for each in everyone]
    saved_optimizer = saved[0]
    steps = _steps_of(settings_of(driver.value)) - _steps_of(driver.old)

    def run(starts: list[Settings]) -> Settings:
        for each, start in zip(everyone, starts, strict=True):
            write_settings(each.value, start)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(steps):
                driver.value.step()
        return settings_of(optimizer.value)

    try:
        from_old_start = run([each.old for each in everyone])
        is_formula = isinstance(driver.value, LambdaLR)  # whose function may have been edited
        reproduced = {
            key
            for key, value in from_old_start.items()
            if _are_close(value, saved_optimizer.get(key))
        }
        rates = {key for key in from_old_start if key[-1] == "lr"}
        if is_formula or rates <= reproduced:
            run([each.new for each in everyone])
            set_by_the_loop = saved_optimizer.keys() - reproduced - rates
            write_settings(optimizer.value, {key: saved_optimizer[key] for key in set_by_the_loop})
            return reproduced | rates
    except (ValueError, TypeError, LookupError):  # such as a schedule that is now too short
        log_suppressed("running a schedule again up to the saved step")
    for each, settings in zip(everyone, saved, strict=True):
        write_settings(each.value, settings)
    return None


def _steps_of(settings: Settings) -> int:
    """How many times a scheduler with these settings has stepped."""
    if inner := settings.get(("_schedulers",)):  # a ChainedScheduler does not count for itself
        return int(settings.get(("last_epoch",), inner[0].get("last_epoch", 0)))
    return int(settings.get(("last_epoch",), 0))


def _schedulers_in(scheduler: Any) -> list[Any]:
    """The schedulers inside one, as in a `SequentialLR`."""
    own = [part for name, part in vars(scheduler).items() if name != "optimizer"]
    return [part for part in held_by(own) if part is not scheduler and _is_scheduler(part)]


def _sets_rates_of(scheduler: Any, optimizer: Any) -> bool:
    return have_the_same_groups(getattr(scheduler, "optimizer", None), optimizer)


def _is_scheduler(value: Any) -> bool:
    return is_optimizer(getattr(value, "__dict__", {}).get("optimizer"))


def _follows_its_steps(scheduler: Any) -> bool:
    """Whether a scheduler's rates follow from its count of steps, and from no metric."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _are_close(one: Any, other: Any) -> bool:
    if is_number(one) and is_number(other):
        return math.isclose(one, other, rel_tol=1e-6)
    return are_equal(one, other)


def _scale_rates(optimizer: Tunable) -> None:
    """Scale each saved rate by as much as the user has scaled the one that the cell gives.

    So a rate that the loop has halved stays at half of the given one.
    """
    saved = settings_of(optimizer.value)
    scaled = Settings()
    for key, rate in saved.items():
        if key[-1] != "lr":
            continue
        initial_key = (*key[:-1], "initial_lr")
        source = initial_key if initial_key in optimizer.edited else key
        if source in optimizer.edited:
            old, new = optimizer.old[source], optimizer.new[source]
            scaled[key] = new if rate == old or not old else rate * new / old
    write_settings(optimizer.value, scaled)


def _merge_edits(tunable: Tunable, keys: Sequence[FieldPath]) -> list[Refusal]:
    """Apply the edits under these keys. Returns a refusal for each that the loop changed too."""
    saved = settings_of(tunable.value)
    merged = Settings()
    refusals: list[Refusal] = []
    for key in keys:
        if key in saved:
            old, new = tunable.old[key], tunable.new[key]
            merged[key] = _merged(tunable.spell(key), old, new, saved[key], refusals)
    write_settings(tunable.value, merged)
    return refusals


def _merged(text: str, old: Any, new: Any, saved: Any, refusals: list[Refusal]) -> Any:
    """The user's value where only the user changed it, and else the saved one.

    A number that both the user and the loop have changed adds to `refusals`.
    """
    if are_equal(old, new):
        return saved
    if are_equal(saved, old) or are_equal(saved, new):
        return new
    if have_one_shape(old, new, saved):
        keys = old if type(old) is dict else range(len(old))
        parts = {
            key: _merged(f"{text}[{key!r}]", old[key], new[key], saved[key], refusals)
            for key in keys
        }
        return parts if type(old) is dict else [*parts.values()]
    if is_number(old) and is_number(new):
        refusals.append(for_a_changed_setting(Edit(text, old, new), saved))
    return saved


def _for_a_schedule(edit: Edit) -> Refusal:
    return Refusal(
        edit.text,
        f"{edit}, and the schedule cannot be run again with that up to the saved step. Give it "
        "the earlier value",
        "keep the saved schedule",
    )
