"""The `%%tpu_fit` and `%tpu_fit` magics."""

import keyword
from argparse import Namespace
from dataclasses import replace

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.utils.text import DollarFormatter

from xla_magics.advice.explain import diagnose
from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import GIB
from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import attached_tpu
from xla_magics.base.installation import has_libtpu
from xla_magics.base.magic_line import StepLine
from xla_magics.base.targets import TARGETS
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.conclusions import compiled_candidates
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import DEFAULT_MARGIN, Request, Trial, choose_target
from xla_magics.fit.result import FitResult
from xla_magics.fit.run import run
from xla_magics.fit.views.progress import ProgressDisplay
from xla_magics.notebook.magics.arguments import (
    parse_line,
    positive_count,
    positive_number,
    read_run_flags,
    unquoted,
)
from xla_magics.notebook.magics.explain import ExplainMagics
from xla_magics.notebook.session import Session
from xla_magics.notebook.step.facts import in_users_names
from xla_magics.source.cell import Cell
from xla_magics.source.named_variable import Variable

_MARGIN_HELP = "the share of the core that a recommended batch leaves free (default: %(default)g)"
_CONFLICT = "--spmd runs one program on all cores, so it cannot be --independent."


@magics_class
class FitMagics(Magics):
    """The magic that turns its flags into a `Request`, runs the fit and shows the result."""

    def __init__(self, shell: InteractiveShell, session: Session, explainer: ExplainMagics) -> None:
        super().__init__(shell)
        self._session = session
        self._explainer = explainer

    @no_var_expand
    @magic_arguments()
    @argument("--tpu", metavar="NAME", help=f"{', '.join(TARGETS)}; default: attached, else v5e-8")
    @argument(
        "--batch", metavar="NAME", help="the variable with the per-core batch, to search over"
    )
    @argument(
        "--try", action="append", metavar="NAME=A,B", help="values to compare; may be repeated"
    )
    @argument(
        "--margin", type=float, default=100 * DEFAULT_MARGIN, metavar="PERCENT", help=_MARGIN_HELP
    )
    @argument("--no-autocast", action="store_true", help="search only in the cell's own precision")
    @argument("--time", action="store_true", help="also forecast a step's time, roughly")
    @argument("--out", metavar="NAME", help="store the result in this variable")
    @argument("--cores", type=positive_count, metavar="N", help="as for tpu_step: 1, or else all")
    @argument("--spmd", action="store_true", help="as for tpu_step: one program over all cores")
    @argument("--independent", action="store_true", help="as for tpu_step: no collectives")
    @argument("--accumulate", type=positive_count, metavar="N", help="as for tpu_step")
    @argument("--bf16", action="store_true", help="as for tpu_step")
    @argument("--no-compile", action="store_true", help="keep the estimate, even with libtpu")
    @argument(
        "--finish", action="store_true", help="finish each compile: minutes, but checks vmem too"
    )
    @argument("--jobs", type=positive_count, metavar="N", help="the most compiles to run at once")
    @argument(
        "--max-ram", type=positive_number, metavar="GIB", help="host RAM for a trace or a compile"
    )
    @line_cell_magic
    def tpu_fit(self, line: str, cell: str | None = None) -> None:
        """Tell whether a training cell fits a TPU. Needs no TPU, and runs no step.

        The last ``%%tpu_step`` cell, with a search for the largest batch::

            %tpu_fit --batch BATCH

        Any cell that ``%%tpu_step`` takes::

            %%tpu_fit --tpu v3-8 --batch CFG.batch_size --try CFG.size=768,1024 --out fit
            model = Net().to(device)
            optimizer = torch.optim.AdamW(model.parameters())
            for x, y in pl.MpDeviceLoader(make_loader(CFG), device):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                xm.optimizer_step(optimizer)
        """
        assert self.shell is not None
        args = parse_line(self.tpu_fit, line)
        _check_arguments(args)
        request = self._request(args, cell)
        ram_limit = round(args.max_ram * GIB) if args.max_ram else None
        limits = ProcessLimits(ram_limit, args.jobs)
        display = ProgressDisplay(updates_in_place=hasattr(self.shell, "kernel"))
        result = None
        try:
            result = run(self.shell, request, limits, display.show, self._session.on_cores())
            result = self._in_users_names(result, request, is_last_step=cell is None)
        except KeyboardInterrupt:
            pass
        finally:
            display.close(result)
        if result is None:
            raise XlaMagicsError("Stopped.")
        if args.out:
            self.shell.user_ns[args.out] = result
        self._update_last_diagnosis(result, request.source)

    def _request(self, args: Namespace, cell: str | None) -> Request:
        """Return what to fit: this cell, or else the last step's cell with that step's flags."""
        tpu = unquoted(args.tpu) if args.tpu else None
        inherited = None
        if cell is None:
            if self._session.last_cell is None:
                raise UsageError(
                    "No %%tpu_step cell has run yet. Put %%tpu_fit above your training cell's code."
                )
            cell, last_options = self._session.last_cell
            inherited = last_options.flags
            if not tpu and not attached_tpu():
                tpu = last_options.tpu
        flags = read_run_flags(args, on_conflict=_CONFLICT, inherited=inherited)
        return Request(
            source=cell,
            target=choose_target(tpu),
            batch=Variable.parse(unquoted(args.batch)) if args.batch else None,
            trials=tuple(Trial.parse(unquoted(text)) for text in vars(args)["try"] or ()),
            margin=args.margin / 100,
            flags=_on_one_core_or_all(flags),
            other_precision=not args.no_autocast,
            compiles=not args.no_compile,
            finish=args.finish,
            times=args.time,
        )

    def _in_users_names(self, result: FitResult, request: Request, is_last_step: bool) -> FitResult:
        """Return the result with its advice reworded for the user's own variables and line."""
        diagnosis = result.diagnosis
        if diagnosis is None or diagnosis.facts is None:
            return result
        line = self._step_line(request.flags, is_last_step)
        facts = replace(
            diagnosis.facts, batch=diagnosis.batch, step_line=str(line), flags=request.flags
        )
        cell, _ = Cell.parse(request.source)
        facts = in_users_names(facts, self._session.shell, cell)
        return replace(result, diagnosis=diagnose(diagnosis.report, diagnosis.message, facts=facts))

    def _step_line(self, flags: RunFlags, is_last_step: bool) -> StepLine:
        """Return the `%%tpu_step` line that runs the cell with the flags that it was fitted for."""
        line, line_flags = StepLine(), RunFlags()
        if is_last_step and self._session.last_cell:
            _, options = self._session.last_cell
            line, line_flags = StepLine.parse(options.line), _on_one_core_or_all(options.flags)
        return line.with_run_flags(line_flags, flags, self._expand)

    def _expand(self, word: str) -> str:
        """Return a word with the notebook's variables filled in, or as it is if that fails."""
        try:
            return DollarFormatter().vformat(word, (), self._session.shell.user_ns)
        except Exception:  # an `{expression}` is the user's code
            log_suppressed("expanding a variable in the last step's line")
            return word

    def _update_last_diagnosis(self, result: FitResult, source: str) -> None:
        """Give `%tpu_explain` the fit's own diagnosis, or else its figures for the last step."""
        if result.diagnosis is not None:
            self._explainer.last_diagnosis = result.diagnosis
        elif self._session.last_cell is not None:
            last_source, _ = self._session.last_cell
            if last_source.strip() == source.strip():
                self._explainer.add_compiled(compiled_candidates(result.candidates))


def _check_arguments(args: Namespace) -> None:
    """Raise a UsageError for values that the parser accepts and a fit cannot use."""
    if not 0 <= args.margin < 100:
        raise UsageError(f"--margin is a percentage from 0 to below 100, not {args.margin:g}.")
    if args.out is not None and (not args.out.isidentifier() or keyword.iskeyword(args.out)):
        raise UsageError(f"--out takes the name of a variable, not `{args.out}`.")
    if args.finish and (args.no_compile or not has_libtpu()):
        raise UsageError(
            '--finish is for a compile: it needs libtpu (`%pip install "torch_xla[tpu]"`), '
            "and cannot go with --no-compile."
        )


def _on_one_core_or_all(flags: RunFlags) -> RunFlags:
    """Return the flags as a fit reads them: any number of cores but 1 means all of them."""
    return flags if flags.cores == 1 else replace(flags, cores=None)
