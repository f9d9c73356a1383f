"""What a traceback says beside its last line: the framework, the phase, an earlier error."""

import re

from xla_magics.diagnose.model import Dialect, Report
from xla_magics.diagnose.patterns import pattern
from xla_magics.integrations.registry import FRAMEWORKS

# First match wins. PyTorch/XLA's old runtime logged from TensorFlow's source files.
_DIALECT_SIGNS: tuple[tuple[Dialect, str], ...] = (
    *((each.name, each.traceback_pattern) for each in FRAMEWORKS.values()),
    ("torch_xla", r"torch_xla|xla_client/|xrt(?:compile|execute)|aten__|statusor access"),
    (
        "jax",
        r"jaxlib|/jax/|[xj][la][ax]runtimeerror|unfilteredstacktrace|op_name=\"p?(?:jit|map)\(",
    ),
    (
        "tensorflow",
        r"resourceexhaustederror|__inference_|tensorflow(?:_core)?/python|/job:(?:worker|localhost)"
        r"|oom when allocating tensor with",
    ),
)
_FUNCTION = re.compile(r"(?:line \d+,|\.py(?::\d+,|\]\([^)\s]*\))?|[\w-]>) in (?:[\w<>]+\.)*(\w+)")
_EVALUATES = re.compile(
    r"(?:^|_)(?:eval|evaluate|evaluation|val|valid|validate|validation|predict|prediction"
    r"|inference|infer|generate)(?:_|$)|^_?test(?:_(?:step|fn|loop|epoch|model|one_epoch))?$"
)
_TRAINS = re.compile(r"backward|train|optimizer_step")
_LONGEST_QUOTE = 300  # characters of an earlier error
# The functions in which a Trainer joins an evaluation's predictions.
_GATHERS = {"nested_concat", "torch_pad_and_concatenate"}
_NAMED_ERROR = re.compile(
    r"^[ \t]*((?:[\w.]{0,80}(?:Error|Exception)): [^\n]+|[^\n]{0,200}Check failed: [^\n]+)",
    re.MULTILINE,
)
# Each only says that another process is gone.
_TEARDOWN = re.compile(
    r"EOFError|Connection\w+Error|BrokenPipeError|FileNotFoundError: \[Errno 2\][^:]*$"
    r"|terminated abruptly|exited unexpectedly|BrokenProcessPool|[Kk]ernel (?:died|appears)"
)


def dialect_of(report: Report, folded: str) -> Dialect:
    """Return the library in whose terms to give advice, by its traces in the compact text."""
    found = next((name for name, signs in _DIALECT_SIGNS if pattern(signs).search(folded)), None)
    if report.kind != "gpu":
        return found or "torch_xla"
    if report.form == "torch" and found in (None, "torch_xla", "jax", "tensorflow"):
        return "torch"
    return "torch" if found in (None, "torch_xla") else found


def phase_of(lines: str) -> tuple[bool, bool]:
    """Whether the last traceback is in an evaluation, and whether it gathers its predictions."""
    functions = _functions_in_last_traceback(lines)
    evaluates = False
    for name in functions:  # the innermost decides: training calls validation
        if _TRAINS.search(name):
            evaluates = False
        elif _EVALUATES.search(name):
            evaluates = True
    gathers = not _GATHERS.isdisjoint(functions)
    return evaluates or gathers, gathers


def _functions_in_last_traceback(lines: str) -> list[str]:
    """Return the names of the functions in the last traceback that has any, outermost first."""
    for traceback in reversed(lines.split("Traceback (most recent call last)")):
        if functions := _FUNCTION.findall(traceback):
            return functions
    return []


def earlier_error(lines: str) -> str | None:
    """Return the error nearest above a pool's or a worker's death, which is only its effect."""
    deaths = re.finditer(r"terminated abruptly|exited unexpectedly|BrokenProcessPool", lines)
    end = max((death.start() for death in deaths), default=0)
    named = [match[1] for match in _NAMED_ERROR.finditer(lines) if match.end() <= end]
    for line in reversed(named):
        if not _TEARDOWN.search(line):
            return line[:_LONGEST_QUOTE]
    return None
