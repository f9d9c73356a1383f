"""A diagnosis as text and as HTML: the verdict, the cause, then what to type."""

import textwrap
from dataclasses import dataclass

from xla_magics.base.display.text import join_blocks, section, wrap
from xla_magics.base.figures import format_bytes, format_gap, join_words
from xla_magics.diagnose.model import Allocation, Diagnosis

_BAR_CELLS = 20
_LONG_CODE_LINES = 6
_CHANGES_WITH_LONG_CODE = 2
_MOST_ORIGINS = 2  # that a row of tensors names
_TENSOR_ROWS_IN_TEXT = 3
_MESSAGE_LINES_IN_TEXT = 4


class DisplayableDiagnosis(Diagnosis):
    """A diagnosis that shows itself: as HTML in a notebook, and as text anywhere else.

    Every diagnosis is made as one of these, so that the model need not import its view.
    """

    def __repr__(self) -> str:
        return diagnosis_text(self)

    def _repr_html_(self) -> str:
        return diagnosis_html(self)


@dataclass(frozen=True)
class _TensorRow:
    """A row in the table of tensors: all the listed ones that have the same shape."""

    count: int
    shape: str
    size_bytes: int
    padding_bytes: int
    origin: str


def diagnosis_html(diagnosis: Diagnosis, is_brief: bool = False) -> str:
    """Return a diagnosis as a card of HTML.

    A brief one is a part of another card, and folds all that follows its first change.
    """
    # Imported here because it needs jinja2, and `explain` must work without it.
    from xla_magics.base.display.html import render

    return render(
        "diagnose/diagnosis.html",
        is_brief=is_brief,
        diagnosis=diagnosis,
        figures=_figures(diagnosis),
        share_that_fits=_share_that_fits(diagnosis),
        breakdown=_breakdown(diagnosis),
        tensors=_tensor_rows(diagnosis.allocations),
    )


def diagnosis_text(diagnosis: Diagnosis) -> str:
    """Return a diagnosis as text for a terminal."""
    lines = [f"[{diagnosis.label}]"] if diagnosis.label else []
    lines.append(diagnosis.headline)
    if figures := _figures(diagnosis):
        lines.append(f"  {figures}")
    if (share := _share_that_fits(diagnosis)) is not None:
        filled = min(_BAR_CELLS - 1, max(1, round(share * _BAR_CELLS)))
        lines.append(f"  {'█' * filled}{'▒' * (_BAR_CELLS - filled)}")
    sections = {
        "Why": wrap(diagnosis.cause),
        "Or": [line for each in diagnosis.other_causes for line in wrap(each, "- ", "  ")],
        "Try": _advice_lines(diagnosis),
        "Note": wrap("\n".join(diagnosis.notes)),
        "Held": _memory_lines(diagnosis),
        "From": _message_lines(diagnosis.message),
    }
    return join_blocks([lines, *(section(title, body) for title, body in sections.items())])


def _advice_lines(diagnosis: Diagnosis) -> list[str]:
    lines: list[str] = []
    for number, advice in enumerate(diagnosis.advice, start=1):
        lines += wrap(f"{advice.text} {advice.effect}", f"{number}. ", "   ")
        # Text cannot fold, so long code is shown only for the changes that come first.
        is_late = number > _CHANGES_WITH_LONG_CODE
        if advice.code and is_late and advice.code.count("\n") >= _LONG_CODE_LINES:
            lines.append(f"   (Code: `advice[{number - 1}].code`, from `explain()` or `--json`.)")
        elif advice.code:
            lines += [*textwrap.indent(advice.code, " " * 7).splitlines(), ""]
        if advice.step_line:
            lines += ["   Start the cell with:", " " * 7 + advice.step_line, ""]
    if diagnosis.check:
        lines += wrap(diagnosis.check)
    return lines[:-1] if lines and not lines[-1] else lines


def _memory_lines(diagnosis: Diagnosis) -> list[str]:
    lines = wrap(_breakdown(diagnosis))
    for row in _tensor_rows(diagnosis.allocations)[:_TENSOR_ROWS_IN_TEXT]:
        size = format_bytes(row.size_bytes)
        lines.append(f"{size:>9}  {row.count} x {row.shape}  {row.origin}".rstrip())
    return lines


def _message_lines(message: str) -> list[str]:
    """Return a short message whole; of a long one, the last lines about memory, or else its end."""
    stripped = (line.strip() for line in message.splitlines())
    lines = list(dict.fromkeys(line for line in stripped if line))  # each once, in order
    if len(lines) <= _MESSAGE_LINES_IN_TEXT:
        return [part for line in lines for part in wrap(line[:1000])]
    words = ("out of memory", "exhausted", "allocate", "error:", "exception:")
    telling = [line for line in lines if any(word in line.lower() for word in words)] or lines
    shown = [part for line in telling[-2:] for part in wrap(line[:400])]
    return [*shown, "(The whole text: `message`, from `explain()` or `--json`.)"]


def _figures(diagnosis: Diagnosis) -> str:
    """Return the line under the headline: what was needed, what there is, and the excess."""
    used, capacity = diagnosis.used_bytes, diagnosis.capacity_bytes
    per_core = " per core" if diagnosis.kind.startswith("hbm") else ""
    wordings = (
        (f"needs at least {{}}{per_core}", used),
        ("asked for {}", diagnosis.requested_bytes),
        ("{} free", diagnosis.free_bytes),
        ("has {}" if used else f"capacity {{}}{per_core}", capacity),
    )
    parts = [words.format(format_bytes(size)) for words, size in wordings if size is not None]
    if used and capacity and used > capacity:
        parts.append(f"{format_gap(used, capacity)} over")
    elif diagnosis.exceeded_bytes:
        parts.append(f"{format_bytes(diagnosis.exceeded_bytes)} over")
    text = ", ".join(parts)
    return f"{text[0].upper()}{text[1:]} ({diagnosis.figures_source})" if text else ""


def _share_that_fits(diagnosis: Diagnosis) -> float | None:
    """Return the share of the need that the capacity covers, or None if no excess is known."""
    needed = diagnosis.used_bytes or diagnosis.requested_bytes
    capacity = diagnosis.capacity_bytes
    return capacity / needed if needed and capacity and needed > capacity else None


def _breakdown(diagnosis: Diagnosis) -> str:
    """Return a sentence on the parts that the memory went to, or nothing if none is known."""
    report = diagnosis.report
    sizes = {
        "program": report.program_bytes,
        "of which padding": report.padding_bytes,
        "of which gaps": report.fragmentation_bytes,
        "SparseCore": report.sparse_core_bytes,
        "arguments": report.argument_bytes,
        "outputs": report.output_bytes,
        "reserved": report.reserved_bytes,
        "in PyTorch's tensors": report.torch_allocated_bytes,
        "in its cache": report.torch_cached_bytes,
    }
    parts = [f"{name} {format_bytes(size)}" for name, size in sizes.items() if size]
    if not parts:
        return ""
    source = "message" if diagnosis.message else diagnosis.figures_source
    text = f"By the {source}: {', '.join(parts)}."
    if report.argument_bytes == 0:
        text += " The weights and optimizer state are not in this total."
    return text


def _tensor_rows(allocations: tuple[Allocation, ...]) -> list[_TensorRow]:
    """Return the tensors grouped by shape, the largest group first."""
    groups: dict[str, list[Allocation]] = {}
    for allocation in allocations:
        groups.setdefault(allocation.shape or "shape not stated", []).append(allocation)
    rows = [
        _TensorRow(
            count=len(group),
            shape=shape,
            size_bytes=sum(allocation.size_bytes for allocation in group),
            padding_bytes=sum(allocation.padding_bytes for allocation in group),
            origin=_origins(group),
        )
        for shape, group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.size_bytes)


def _origins(group: list[Allocation]) -> str:
    """Return the first few places where these tensors were made, and a count of the rest."""
    origins = [origin for origin in dict.fromkeys(map(_origin, group)) if origin]
    if len(origins) > _MOST_ORIGINS:
        origins = [*origins[:_MOST_ORIGINS], f"{len(origins) - _MOST_ORIGINS} more"]
    return join_words(origins) if origins else ""


def _origin(allocation: Allocation) -> str:
    """Return words such as "block/attn at net.py:41", or as much of them as is known."""
    operator = "/".join((allocation.operator or "").split("/")[-2:])
    file = (allocation.source_file or "").rpartition("/")[2]
    if not file:
        return operator
    place = f"{file}:{allocation.source_line}"
    return f"{operator} at {place}" if operator else place
