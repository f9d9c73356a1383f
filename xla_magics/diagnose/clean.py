"""The cleaning of a message: it undoes what terminals, loggers, forums and `repr` do to one."""

import html
import re

_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|\ufffd|\u241b)\[[0-9;?]{0,40}[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
_ESCAPED_BREAK = re.compile(r"\\{1,4}[nrt]|<br ?/?>")
_ESCAPED_ASCII = re.compile(r"\\u00([2-7][0-9a-fA-F])")
_ENTITY = re.compile(r"&(?:[a-z]{2,4}|#\d{2,3}|#x[0-9a-fA-F]{2});")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")

# These are distinct enough to be removed anywhere, since a forum may have joined the lines.
_LOG_STAMP = re.compile(
    r"""
      \d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d[.,\d]{0,10}:\ [IWEF]\ [ \d]{0,12}[\w/.-]{1,200}:\d+\]
    | [IWEF]\d{4}\ \d\d:\d\d:[\d.]{2,20}\ [ \d]{1,24}[\w/.-]{1,200}:\d+\]    # glog
    | "\}\s{0,4},?\{"stream_name":"\w+","time":[\d.]+,"data":"               # Kaggle's log file
    | \[(?:rank|default)\ ?\d+\]:?
    """,
    re.VERBOSE,
)
_LINE_PREFIX = re.compile(
    r"""^(?:[ \t]{0,16}(?:
      \d{1,7}\.\ds[ \t]+\d{1,9}(?=\s)                                        # Kaggle's log page
    | \[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d[.,\d]{0,10}Z?\]?:?
    | (?:ERROR|WARNING|INFO)\ [\d-]{5}\ [\d:]{8}\ \[?[\w/.]{1,200}:\d+\]
    | \([\w =.,]{0,60}pid=\d+[\w =.,]{0,60}\)
    | \[\d{1,4}\]:? | \d{1,3}:(?=\ ) | [>|\#](?=\ ) | E(?=\ {3})
    )){1,4}""",
    re.VERBOSE | re.MULTILINE,
)
# Without white space, an entry's number would join a digit that ends the line before it.
_BEFORE_ENTRY_NUMBER = re.compile(r"(?<=\d)\s+(?=\d{1,3}\\?\.\s+Size:)")
# Python quotes one line under each frame. IPython quotes several, with their numbers.
_QUOTED_SOURCE = re.compile(
    r"""(^[ \t]*File\ "[^\n]{1,500}",\ line\ \d+[^\n]{0,200}\n)[ \t]{3,}(?!File\ ")\S[^\n]*
      | (^(?:Cell\ In|Input\ In|File\ |[\[<]?<?ipython-input|\[?[/~])[^\n]{0,500}\n)
        (?:(?:-{0,6}>\ {1,6}|\ {1,8})(?:\d{1,6}(?=\s)|\(\.\.\.\))[^\n]*\n)+""",
    re.VERBOSE | re.MULTILINE,
)
_NOISE = re.compile(r"[\s*`\\\u2500-\u257f]+")


def printable(text: str) -> str:
    """Return the text as it looked on screen, with no colour codes or control characters."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL.sub("", _COLOUR.sub("", text))


def plain_lines(text: str) -> str:
    """Return the message's own lines, without escapes or log prefixes."""
    text = _ESCAPED_BREAK.sub("\n", printable(text))
    text = _ESCAPED_ASCII.sub(lambda match: chr(int(match[1], 16)), text)
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), text)
    text = text.translate(_STRAIGHT_QUOTES).replace('\\"', '"')
    return _LINE_PREFIX.sub("", _LOG_STAMP.sub("", text))


def without_source(lines: str) -> str:
    """Return the lines without the source code that a traceback quotes.

    A quoted comment, or `if "out of memory" in str(e)`, proves nothing.
    """
    return _QUOTED_SOURCE.sub(lambda match: match[1] or match[2], lines)


def compact(text: str) -> str:
    """Drop all white space and Markdown marks.

    Patterns match this form, so it cannot matter where lines were broken or joined.
    """
    return _NOISE.sub("", _BEFORE_ENTRY_NUMBER.sub(";", text))


def fold_case(text: str) -> str:
    """Return the text in lower case with every offset kept, which `str.lower` does not promise."""
    return text.encode("ascii", errors="replace").decode().lower()
