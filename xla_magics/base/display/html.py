"""Templates that escape by default, and results that show as HTML or as text."""

import functools
import re
from dataclasses import dataclass

import jinja2
from markupsafe import Markup, escape

from xla_magics.base.figures import format_bytes, format_seconds

_LONGEST_UNBROKEN = 48  # characters of code that are kept on one line


@dataclass(frozen=True)
class Rendered:
    """One display with both forms: a notebook picks the HTML, a terminal the text."""

    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def render(template: str, **values: object) -> str:
    """Return the HTML of a template, which is named by its path inside the package."""
    return _environment().get_template(template).render(**values)


def _with_code_spans(sentence: str) -> Markup:
    """Escape a sentence, then set its `backticked` parts as code."""
    return Markup(re.sub(r"`([^`\n]+)`", _as_code, str(escape(sentence))))


def _as_code(span: re.Match[str]) -> str:
    """Return one backticked part as a `code` element.

    A short one, such as a shape or a name, is kept on one line. JupyterLab's own style would break
    it.
    """
    style = ' style="white-space:nowrap"' if len(span[1]) <= _LONGEST_UNBROKEN else ""
    return f"<code{style}>{span[1]}</code>"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("xla_magics", package_path=""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(bytes=format_bytes, seconds=format_seconds, prose=_with_code_spans)
    return environment
