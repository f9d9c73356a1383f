"""tqdm on a core. A notebook cannot move its cursor up, so each bar is sent as a record."""

import sys
from collections.abc import Callable
from typing import Any

from xla_magics.base.patching import on_import, replace, wrap
from xla_magics.integrations.interface import Integration


class Tqdm(Integration):
    """tqdm's text bars and notebook bars."""

    packages = ("tqdm",)

    def redirect_progress_bars(self, send: Callable[[int, str | None], bool]) -> None:
        on_import("tqdm.std", lambda module: _redirect(module.tqdm, send))
        on_import("tqdm.notebook", _use_text_bars)


def _redirect(tqdm: Any, send: Callable[[int, str | None], bool]) -> None:
    @wrap(tqdm, "display")
    def display(original: Any, bar: Any, msg: str | None = None, pos: int | None = None) -> Any:
        text, is_closing = str(bar) if msg is None else msg, bar.disable
        if not (_is_on_screen(bar) and send(id(bar), None if is_closing else text)):
            return original(bar, msg, pos)
        if is_closing:
            bar.fp.write(text)  # for one that stays, tqdm then ends the line
        return False

    @wrap(tqdm, "clear")
    def clear(original: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
        if not bar.disable and not _is_on_screen(bar):
            original(bar, *args, **kwargs)


def _is_on_screen(bar: Any) -> bool:
    return bar.fp in (sys.stdout, sys.stderr)


def _use_text_bars(module: Any) -> None:
    """A widget made on a core would reach no browser."""
    import tqdm

    replace(
        module, tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange, tnrange=tqdm.trange
    )
