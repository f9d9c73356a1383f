"""A core's exception as text, with the user's frames and none of ours."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

from xla_magics.advice.explain import read_error
from xla_magics.base.frames import OUR_FOLDER
from xla_magics.cluster.messages import Raised
from xla_magics.cluster.worker.failed_frame import variables_at
from xla_magics.integrations.interface import Framework
from xla_magics.integrations.registry import FRAMEWORKS

_NATIVE_STACK = re.compile(r"\*\*\* Begin stack trace \*\*\*.*?\*\*\* End stack trace \*\*\*", re.S)
_PLUMBING = ("_wrapped_call_impl", "_call_impl", "inner", "__enter__", "__exit__")


def describe(
    error: BaseException, filename: str, labels: Mapping[str, str], namespace: dict[str, Any]
) -> Raised:
    """Return an error as a record for the kernel. `labels` has the name to show for each cell."""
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
    exit_code = None
    if isinstance(error, SystemExit):
        exit_code = error.code if isinstance(error.code, int) else None
        message = f"the cell called sys.exit({message})"
        text += "sys.exit() ends the cell with an error. The cores keep running.\n"
    report = read_error(error)[0]
    return Raised(
        kind=type(error).__name__,
        message=_NATIVE_STACK.sub("", message).strip(),
        traceback=text.replace(", in <module>", "").rstrip(),
        place=tuple((frame.filename, frame.lineno) for frame in summary.stack),
        line=in_cell[-1] if in_cell else None,
        report=report,
        framework=_framework_in(namespace),
        variables=() if report.is_xla_oom else variables_at(error),
        exit_code=exit_code,
    )


def _is_worth_showing(frame: traceback.FrameSummary, labels: Mapping[str, str]) -> bool:
    return frame.filename in labels or not (
        frame.filename.startswith(OUR_FOLDER) or frame.name in _PLUMBING
    )


def _framework_in(namespace: dict[str, Any]) -> Framework | None:
    """Return the framework whose trainer one of the cell's names holds."""
    classes = {
        (str(cls.__module__).partition(".")[0], cls.__name__)
        for value in list(namespace.values())
        for cls in type(value).__mro__
    }
    for framework in FRAMEWORKS.values():
        if any((package, framework.driver) in classes for package in framework.packages):
            return framework.name
    return None
