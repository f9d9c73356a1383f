"""A core's exception as text, with the user's frames and none of ours."""

import os
import re
import traceback
from collections.abc import Mapping

import xla_magics
from xla_magics.cores.messages import Raised
from xla_magics.runtime.rehearsal import PeerLostError

_OURS = os.path.dirname(xla_magics.__file__) + os.sep
_NATIVE_STACK = re.compile(r"\*\*\* Begin stack trace \*\*\*.*?\*\*\* End stack trace \*\*\*", re.S)
_PLUMBING = ("_wrapped_call_impl", "_call_impl", "inner", "__enter__", "__exit__")


def describe(error: BaseException, filename: str, labels: Mapping[str, str]) -> Raised:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link:
        link.stack[:] = [frame for frame in link.stack if _is_worth_showing(frame, labels)]
        link = link.__cause__ or link.__context__
    text = _NATIVE_STACK.sub("", "".join(summary.format())).replace("xla_magics.errors.", "")
    for name, label in labels.items():
        text = text.replace(f'File "{name}"', label)
    in_cell = [frame.lineno for frame in summary.stack if frame.filename == filename]
    message = str(summary)
    if isinstance(error, SystemExit):
        message = f"the cell called sys.exit({message})"
        text += "sys.exit() ends the cell with an error. The cores keep running.\n"
    return Raised(
        kind=type(error).__name__,
        message=_NATIVE_STACK.sub("", message).strip(),
        traceback=text.replace(", in <module>", "").rstrip(),
        place=tuple((frame.filename, frame.lineno) for frame in summary.stack),
        line=in_cell[-1] if in_cell else None,
        is_effect=isinstance(error, PeerLostError),
    )


def _is_worth_showing(frame: traceback.FrameSummary, labels: Mapping[str, str]) -> bool:
    return frame.filename in labels or not (
        frame.filename.startswith(_OURS) or frame.name in _PLUMBING
    )
