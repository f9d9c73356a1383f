"""`display`, figures and progress bars on a core, which has no IPython shell."""

import base64
import builtins
import io
import os
import pprint
import sys
import uuid
from collections.abc import Callable
from typing import Any

import wrapt

Publish = Callable[[dict[str, Any] | None, str | None, bool], None]

_REPRESENTATIONS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_publishers: list[Publish] = []


def install(publish: Publish) -> None:
    _publishers.append(publish)
    builtins.display = display  # type: ignore[attr-defined]
    os.environ["MPLBACKEND"] = "module://xla_magics.cores.matplotlib_backend"
    if "matplotlib" in sys.modules:
        sys.modules["matplotlib"].use(os.environ["MPLBACKEND"])
    for module in ("IPython.display", "IPython.core.display_functions", "IPython.core.display"):
        wrapt.register_post_import_hook(_redirect_ipython, module)
    wrapt.register_post_import_hook(_use_text_bars, "tqdm.notebook")


def display(*values: Any, display_id: Any = None, update: bool = False, **options: Any) -> Any:
    display_id = uuid.uuid4().hex if display_id is True else display_id
    for value in values:
        _publishers[-1](value if options.get("raw") else bundle(value), display_id, update)
    if display_id and not update:
        from IPython.display import DisplayHandle

        return DisplayHandle(display_id)
    return None


def clear_output(wait: bool = False) -> None:
    _publishers[-1](None, None, False)


def bundle(value: Any) -> dict[str, Any]:
    data = {"text/plain": pprint.pformat(value, compact=True, sort_dicts=False)}
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        return data | {"image/png": base64.b64encode(image.getvalue()).decode()}
    for kind, method in _REPRESENTATIONS.items():
        content = getattr(value, method)() if hasattr(type(value), method) else None
        content = content[0] if isinstance(content, tuple) else content
        if content is not None:
            data[kind] = base64.b64encode(content).decode() if type(content) is bytes else content
    return data


def show(*_: Any, **__: Any) -> None:
    """pyplot's `show`: display each open figure and close it."""
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for number in pyplot.get_fignums():
            display(pyplot.figure(number))
        pyplot.close("all")


def _redirect_ipython(module: Any) -> None:
    vars(module).update(display=display, clear_output=clear_output)


def _use_text_bars(module: Any) -> None:
    """A widget made on a core would reach no browser."""
    import tqdm

    vars(module).update(
        tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange, tnrange=tqdm.trange
    )
