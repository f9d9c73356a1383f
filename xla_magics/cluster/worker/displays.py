"""`display` and figures on a core, which has no IPython shell."""

import builtins
import functools
import os
import sys
import uuid
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xla_magics.base.import_patches import on_import
from xla_magics.base.patching import add, replace

_WIDGET = "application/vnd.jupyter.widget-view+json"  # a core's widgets reach no browser
_publishers: list[Callable[..., None]] = []  # each takes a Display's fields, but for its rank


def install(publish: Callable[..., None]) -> None:
    """Send every display to `publish`, by whichever name the cell's code calls `display`.

    IPython adds `display` to the built-ins only with a shell, and without one its own just prints
    (IPython 7 to 9).
    """
    _publishers.append(publish)
    add(builtins, display=display)
    os.environ["MPLBACKEND"] = "module://xla_magics.cluster.worker.matplotlib_backend"
    if "matplotlib" in sys.modules:
        sys.modules["matplotlib"].use(os.environ["MPLBACKEND"])
    for module in ("IPython.display", "IPython.core.display_functions", "IPython.core.display"):
        on_import(module, _redirect_ipython)


def display(*values: Any, display_id: Any = None, update: bool = False, **options: Any) -> Any:
    """Show values in the notebook, as IPython's `display` does."""
    if display_id is True:
        display_id = uuid.uuid4().hex
    for value in values:
        data, metadata = (value, {}) if options.get("raw") else _formatter().format(value)
        data = {kind: content for kind, content in data.items() if kind != _WIDGET}
        if data:
            _publishers[-1](data, display_id, update, metadata)
    if display_id and not update:
        from IPython.display import DisplayHandle

        return DisplayHandle(display_id)
    return None


def clear_output(wait: bool = False) -> None:
    _publishers[-1](None)


@functools.cache
def _formatter() -> Any:
    """Return IPython's formatter, taught to draw matplotlib's figures as PNG."""
    from IPython.core.formatters import DisplayFormatter
    from IPython.core.pylabtools import print_figure

    formatter: Any = DisplayFormatter()
    draw = functools.partial(print_figure, base64=True)
    formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", draw)
    return formatter


def show_result(result: object) -> None:
    """Show a cell's last expression, and then the figures that it left open."""
    if result is not None:
        display(result)
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot and isinstance(result, pyplot.Figure):
        pyplot.close(result)
    show()


def show(*_: object, **__: object) -> None:
    """Display each open figure and close it. This is pyplot's `show` on a core."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for number in pyplot.get_fignums():
            display(pyplot.figure(number))
    close_figures()


def close_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def _redirect_ipython(module: ModuleType) -> None:
    if "display" in vars(module):  # each version of IPython has it in two of the three
        replace(module, display=display, clear_output=clear_output)
