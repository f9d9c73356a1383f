"""The step that turns bytes, text or an exception into the text that is worth reading."""

import json
import re
import traceback
from collections.abc import Iterator
from typing import Any

from xla_magics.base.figures import KIB, MIB, format_bytes
from xla_magics.diagnose.signatures import Strength, strongest_in

MAX_BYTES = 256 * MIB

# Wide enough for eight interleaved copies of a full report, with log prefixes.
_WINDOW = 256 * KIB
_OVERLAP = KIB  # between windows, so that no phrase is cut in two
_LOWER_CASE = bytes(range(256)).lower()
_BINARY = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


class UnreadableInput(ValueError):
    """The input is not something that can be diagnosed."""


def check_size(size: int) -> None:
    """Raise UnreadableInput if an input of this many bytes is too large to read."""
    if size > MAX_BYTES:
        raise UnreadableInput(
            f"The input is over the limit of {format_bytes(MAX_BYTES)}. "
            "Pass the end of the log instead: tail -c 50000000 FILE"
        )


def relevant_text(source: str | bytes) -> str:
    """Return all of a short message; of a long log, the part around its last and clearest error."""
    check_size(len(source))
    text = source if isinstance(source, str) else _decode(source)
    text = text.lstrip("\ufeff")
    if not text or text.isspace():
        raise UnreadableInput("The input is empty. Pass an error message or a log.")
    text = _saved_output(text)
    return _excerpt(text) if len(text) > 2 * _WINDOW else text


def exception_text(error: BaseException) -> str:
    """Return the messages along an exception's chain, earliest first.

    Source lines are left out: `if "out of memory" in str(e)` in a frame proves nothing.
    """
    lines = []
    for link in reversed(list(_exception_chain(error))):
        lines += traceback.format_exception_only(type(link), link)
    return "".join(lines)


def exception_frames(error: BaseException) -> str:
    """Return the files and functions that an exception passed through, without their source."""
    return "\n".join(
        f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for link in _exception_chain(error)
        for frame, line in traceback.walk_tb(link.__traceback__)
    )


def _saved_output(text: str) -> str:
    """Return what a saved notebook or a Kaggle log has printed, or any other text as it is."""
    try:
        document = json.loads(text)
        if isinstance(document, list):
            return "".join(entry["data"] for entry in document) or text
        outputs = [each for cell in document["cells"] for each in cell.get("outputs", ())]
        return "".join(map(_output_text, outputs))
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return text  # it is not JSON, or not of either kind


def _output_text(output: dict[str, Any]) -> str:
    """Return the text of one output of a saved notebook's cell."""
    if "evalue" in output:
        lines = output.get("traceback") or [f"{output.get('ename')}: {output['evalue']}"]
        return "\n".join(["", *lines, ""])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def _exception_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, then those that led to it and the members of any group, each once."""
    seen: set[int] = set()
    waiting: list[object] = [error]
    while waiting:
        link = waiting.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting.append(link.__cause__ if link.__suppress_context__ else link.__context__)
            if isinstance(members := getattr(link, "exceptions", None), tuple):
                waiting += members


def _decode(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")
    head = text[: 4 * KIB]
    if len(_BINARY.findall(head)) > 0.05 * len(head):
        raise UnreadableInput(
            "The input is binary data, not a message or a log. If it is compressed, unpack it."
        )
    return text


def _excerpt(text: str) -> str:
    """Return the part of a long log that surrounds its strongest sign of an error.

    It takes one pass from the end, which stops at the first proof of an OOM.
    """
    best, best_end = Strength.NOTHING, len(text)
    for end in range(len(text), 0, -_WINDOW):
        block = text[max(0, end - _WINDOW - _OVERLAP) : end].encode(errors="replace")
        compact = block.translate(_LOWER_CASE, b" \t\r\n*`\\")
        strength = strongest_in(compact.decode("latin-1"), block.decode("latin-1"), above=best)
        if strength > best:
            best, best_end = strength, end
        if best is Strength.PROOF:
            break
    return text[max(0, best_end - 2 * _WINDOW) : best_end + _WINDOW]
