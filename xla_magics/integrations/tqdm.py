"""tqdm on a core. A notebook cannot move its cursor up, so each bar is sent as a record."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import Original, replace, wrap
from xla_magics.integrations.interface import Integration


class Tqdm(Integration):
    """tqdm's text bars and notebook bars."""

    packages = ("tqdm",)

    def redirect_progress_bars(self, send: Callable[[int, str | None], bool]) -> None:
        on_import(
            "tqdm.std",
            functools.partial(_send_text_bars, send),
            "A progress bar on the cores may print a new line each time that it moves.",
        )
        on_import(
            "tqdm.notebook",
            _use_text_bars,
            "The bars of `tqdm.notebook` will not show from the cores. Import `tqdm` from `tqdm`.",
        )


def _send_text_bars(send: Callable[[int, str | None], bool], module: ModuleType) -> None:
    """Hand each bar's text to `send`. tqdm 4 draws nested bars by moving the cursor up."""

    @wrap(module.tqdm, "display")
    def display(
        original: Original, bar: Any, msg: str | None = None, pos: int | None = None
    ) -> Any:
        text = str(bar) if msg is None else msg
        is_closing = bar.disable  # `close` disables a bar before it draws it for the last time
        is_sent = _is_on_screen(bar) and send(id(bar), None if is_closing else text)
        if not is_sent:
            return original(bar, msg, pos)
        if is_closing:
            bar.fp.write(text)  # for a bar that stays, tqdm then ends the line
        return False

    @wrap(module.tqdm, "clear")
    def clear(original: Original, bar: Any, *args: Any, **kwargs: Any) -> None:
        if not bar.disable and not _is_on_screen(bar):
            original(bar, *args, **kwargs)


def _is_on_screen(bar: Any) -> bool:
    return bar.fp in (sys.stdout, sys.stderr)


def _use_text_bars(module: ModuleType) -> None:
    """Make `tqdm.notebook` give text bars. In tqdm 4 it makes widgets, which reach no browser."""
    import tqdm

    replace(
        module, tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange, tnrange=tqdm.trange
    )
