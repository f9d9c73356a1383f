"""Turn bytes, text or an exception into the text that is worth reading."""

import codecs
import traceback
from collections.abc import Iterator

from xla_magics.diagnose.signatures import Strength, strongest_in
from xla_magics.figures import KIB, MIB, format_bytes

MAX_BYTES = 256 * MIB

# Wide enough for eight interleaved copies of a full report, with log prefixes.
_WINDOW = 256 * KIB
_OVERLAP = KIB
_LOWER_CASE = bytes(range(256)).lower()
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARCHIVE_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class UnreadableInput(ValueError):
    """The input is not something that can be diagnosed."""


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnreadableInput(
            f"The input is over the limit of {format_bytes(MAX_BYTES)}. "
            "Pass the end of the log instead: tail -c 50000000 FILE"
        )


def relevant_text(source: str | bytes) -> str:
    """All of a short message; of a long log, the part around its last and clearest error."""
    check_size(len(source))
    data = source.encode(errors="replace") if isinstance(source, str) else _as_utf8(source)
    if len(data) > 2 * _WINDOW:
        data = _excerpt(data)
    text = data.decode(errors="replace").lstrip("\ufeff")
    if not text.strip():
        raise UnreadableInput("The input is empty. Pass an error message or a log.")
    return text


def exception_text(error: BaseException) -> str:
    """The messages along an exception's chain, earliest first.

    Source lines are left out: `if "out of memory" in str(e)` in a frame proves nothing.
    """
    messages = (traceback.format_exception_only(type(link), link) for link in _chain(error))
    return "".join("".join(lines) for lines in reversed(list(messages)))


def exception_files(error: BaseException) -> str:
    """The files that an exception passed through, which name the framework in use."""
    return "\n".join(
        frame.f_code.co_filename
        for link in _chain(error)
        for frame, _ in traceback.walk_tb(link.__traceback__)
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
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


def _as_utf8(data: bytes) -> bytes:
    if data.startswith(_ARCHIVE_MARKS):
        raise UnreadableInput("The input is a compressed file. Unpack it first.")
    if encoding := _wide_encoding(data):
        data = data.decode(encoding, errors="replace").encode()
    head = data[: 4 * KIB]
    if len(head.translate(None, bytes([*range(7), *range(14, 27)]))) < 0.95 * len(head):
        raise UnreadableInput("The input is binary data, not text. Pass an error message or a log.")
    return data


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a zero in every other byte.
    head = data[: 4 * KIB]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _excerpt(data: bytes) -> bytes:
    """One pass from the end, which stops at the first proof of an OOM."""
    best, best_end = Strength.NOTHING, len(data)
    for end in range(len(data), 0, -_WINDOW):
        block = data[max(0, end - _WINDOW - _OVERLAP) : end]
        compact = block.translate(_LOWER_CASE, b" \t\r\n*`\\")
        strength = strongest_in(compact.decode("latin-1"), block.decode("latin-1"), above=best)
        if strength > best:
            best, best_end = strength, end
        if best is Strength.PROOF:
            break
    return data[max(0, best_end - 2 * _WINDOW) : best_end + _WINDOW]
