"""The settings that a cell gives the listed parts, which restoring those parts would hide."""

from collections.abc import Mapping
from typing import Any

from xla_magics.sharing.values.arrays import is_optimizer, is_torch_module
from xla_magics.training.checkpoint.resuming.settings import (
    Settings,
    are_equal,
    settings_of,
    write_settings,
)

ByPart = dict[str, Settings]


class GivenSettings:
    """The settings that the parts were built with, or assigned before the loop.

    Make it before the parts are restored.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {name: part for name, part in parts.items() if not is_torch_module(part)}
        self._built = self._restored = self._read()
        self._assigned: ByPart = {name: {} for name in self._parts}
        self._unrestored: set[str] = set()  # the optimizers that have kept their settings

    def before_restoring(self) -> None:
        """Note what the cell has assigned since the parts were built, or last restored."""
        for name, settings in self._read().items():
            restored = self._restored[name]
            for key, value in settings.items():
                if key not in restored or not are_equal(value, restored[key]):
                    self._assigned[name][key] = value

    def after_restoring(self, keeps_rates: bool) -> None:
        """Note the restored settings, so that later assignments can be told from them.

        With `keeps_rates`, an optimizer without a scheduler keeps the cell's own settings until the
        loop begins. The cell may yet make a scheduler, which would take a restored rate for the
        first one.
        """
        scheduled = [getattr(part, "optimizer", None) for part in self._parts.values()]
        for name, part in self._parts.items():
            if keeps_rates and is_optimizer(part) and not any(part is each for each in scheduled):
                for group in part.param_groups:
                    group.pop("initial_lr", None)
                write_settings(part, self._built[name] | self._assigned[name])
                self._unrestored.add(name)
        self._restored = self._read()

    def at_the_loop(self, saved: Mapping[str, ByPart]) -> ByPart:
        """The settings that the loop is given. `saved` is an earlier run's `record`.

        To assign the value that a part was just restored to leaves no trace. So an earlier run's
        assignment holds, unless the part is now built with another value.
        """
        self.before_restoring()
        assigned_then = saved.get("assigned", {}).keys() - self._unrestored
        for name in self._parts.keys() & assigned_then:
            for key, value in saved["assigned"][name].items():
                if are_equal(saved["built"][name].get(key), self._built[name].get(key)):
                    self._assigned[name].setdefault(key, value)
        return {name: self._built[name] | self._assigned[name] for name in self._parts}

    def record(self) -> dict[str, ByPart]:
        """What a save keeps of these settings."""
        return {"built": self._built, "assigned": self._assigned}

    def _read(self) -> ByPart:
        return {name: settings_of(part) for name, part in self._parts.items()}
