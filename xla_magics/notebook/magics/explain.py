"""The `%tpu_explain` magic, and the diagnosis that appears under a cell that failed."""

import sys
from collections.abc import Callable, Sequence

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

from xla_magics.advice.explain import explain, revise
from xla_magics.base.debug_log import log_suppressed
from xla_magics.diagnose.facts import CompiledCandidate
from xla_magics.diagnose.input_text import UnreadableInput
from xla_magics.diagnose.model import Diagnosis
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.magics.arguments import parse_line, unquoted
from xla_magics.watch.timeline import Event


@magics_class
class ExplainMagics(Magics):
    """The magic that explains an error, and the memory of the last diagnosis."""

    # Kept in place of the exception, whose frames would keep the failed step's tensors alive.
    last_diagnosis: Diagnosis | None = None

    def __init__(
        self, shell: InteractiveShell, mark: Callable[[Event], None] = lambda _: None
    ) -> None:
        super().__init__(shell)
        self._mark = mark  # puts an event on the watch's timeline

    @no_var_expand
    @magic_arguments()
    @argument("variable", nargs="?", help="a variable that holds an exception or a message")
    @argument("--batch", metavar="N", help="the per-core batch that failed: a number or a variable")
    @argument("--label", metavar="TEXT", help="a remark to show above the diagnosis")
    @line_cell_magic
    def tpu_explain(self, line: str, cell: str | None = None) -> None:
        """Explain an out-of-memory error: its cause, and what to change.

        The last error, or one in a variable::

            %tpu_explain
            %tpu_explain --batch 64 error

        A pasted message::

            %%tpu_explain --batch 64
            Ran out of memory in memory space hbm. Used 20.74G of 15.75G hbm.
        """
        args = parse_line(self.tpu_explain, line, expand=False)
        if cell is not None and args.variable:
            raise UsageError("Give a variable or paste a message below the first line, not both.")
        batch = self._batch(args.batch) if args.batch else None
        label = unquoted(args.label) if args.label else None
        source = cell if cell is not None else self._source(args.variable)
        try:
            known = source if isinstance(source, Diagnosis) else _diagnosis_of(source)
            self.last_diagnosis = revise(known, batch=batch, label=label)
        except UnreadableInput as error:
            raise UsageError(str(error)) from None
        display(self.last_diagnosis)

    def after_cell(self, result: ExecutionResult | None) -> None:
        """Remember a cell's error, and explain it if we know it. This is a `post_run_cell` hook."""
        error = result.error_in_exec if result else None
        # A mistyped flag must not displace the error that the user is asking about.
        if not isinstance(error, Exception) or isinstance(error, UsageError):
            return
        try:
            self.last_diagnosis = _diagnosis_of(error)
        except UnreadableInput:
            log_suppressed("reading a cell's error for a diagnosis")
            self.last_diagnosis = None
            return
        if self.last_diagnosis.kind == "none" or isinstance(error, XlaMagicsError):
            return
        if self.last_diagnosis.is_oom:
            self._mark("oom")
        display(self.last_diagnosis)

    def add_compiled(self, candidates: Sequence[CompiledCandidate]) -> None:
        """Let the last diagnosis show a fit's figures in place of its own."""
        if self.last_diagnosis and self.last_diagnosis.kind.startswith("hbm"):
            self.last_diagnosis = revise(self.last_diagnosis, compiled=candidates)

    def _source(self, variable: str | None) -> str | bytes | BaseException | Diagnosis:
        """Return what to explain: the value of this variable, or else the last error."""
        if variable is None:
            # sys.last_value covers an error from before the extension was loaded.
            last = self.last_diagnosis or getattr(sys, "last_value", None)
            if last is None or isinstance(last, UsageError):
                raise UsageError("There is no error to explain. Paste one below %%tpu_explain.")
            return last
        value = self._evaluate(variable)
        if not isinstance(value, str | bytes | BaseException | Diagnosis):
            kind = type(value).__name__
            raise UsageError(f"`{variable}` is of type {kind}, not an exception or a message.")
        return value

    def _batch(self, expression: str) -> int:
        """Return the value of `--batch`, which may be written `64`, `N`, `$N` or `{N}`."""
        value = self._evaluate(expression.removeprefix("$").strip("{}"))
        if not hasattr(value, "__index__"):
            raise UsageError(f"--batch takes a whole number, not {value!r}.")
        return int(value.__index__())

    def _evaluate(self, expression: str) -> object:
        assert self.shell is not None
        try:
            return self.shell.ev(expression)
        except Exception as error:
            raise UsageError(f"Cannot read `{expression}`: {error}.") from None


def _diagnosis_of(source: str | bytes | BaseException) -> Diagnosis:
    """Return the diagnosis that one of our own errors carries, or else a new one.

    The one that is carried is better, since it was made with the run's facts.
    """
    carried = getattr(source, "diagnosis", None)
    return carried if isinstance(carried, Diagnosis) else explain(source)
