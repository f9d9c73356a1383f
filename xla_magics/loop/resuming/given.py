"""The settings that a cell gives the listed parts, which restoring those parts would hide."""

from collections.abc import Mapping
from typing import Any

from xla_magics.loop.resuming.settings import Settings, are_equal, settings_of, write_settings
from xla_magics.transfer.arrays import is_optimizer, is_torch_module


class GivenSettings:
    """Make it before the parts are restored."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {name: part for name, part in parts.items() if not is_torch_module(part)}
        self._given = self._restored = self._read()

    def now(self) -> dict[str, Settings]:
        """The settings of each part, with what the cell has assigned since it was restored."""
        given = {name: dict(settings) for name, settings in self._given.items()}
        for name, settings in self._read().items():
            restored = self._restored[name]
            for key, value in settings.items():
                if key not in restored or not are_equal(value, restored[key]):
                    given[name][key] = value
        return given

    def before_restoring(self) -> None:
        self._given = self.now()

    def after_restoring(self, keeps_rates: bool) -> None:
        """With `keeps_rates`, an optimizer keeps the cell's own until the loop begins.

        The cell may yet make a scheduler, which would take a restored rate for the first one.
        """
        scheduled = [getattr(part, "optimizer", None) for part in self._parts.values()]
        for name, part in self._parts.items():
            if keeps_rates and is_optimizer(part) and not any(part is each for each in scheduled):
                for group in part.param_groups:
                    group.pop("initial_lr", None)
                write_settings(part, self._given[name])
        self._restored = self._read()

    def _read(self) -> dict[str, Settings]:
        return {name: settings_of(part) for name, part in self._parts.items()}
