"""`%%tpu_fit` and `%tpu_fit`."""

import keyword
from argparse import Namespace
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments

from xla_magics.advice.explain import diagnose
from xla_magics.advice.snippets import step_line
from xla_magics.base.figures import GIB
from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import attached_tpu
from xla_magics.base.installation import has_libtpu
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
    unquoted,
)
from xla_magics.notebook.magics.explain import ExplainMagics
from xla_magics.notebook.session import Session
from xla_magics.notebook.step.facts import in_users_names
from xla_magics.source.cell import Cell
from xla_magics.source.named_variable import Variable

_MARGIN = "the share of the core that a recommended batch leaves free (default: %(default)g)"


@magics_class
class FitMagics(Magics):
    def __init__(self, shell: Any, session: Session, explainer: ExplainMagics) -> None:
        super().__init__(shell)
        self._session, self._explainer = session, explainer

    @no_var_expand
    @magic_arguments()
    @argument("--tpu", metavar="NAME", help=f"{', '.join(TARGETS)}; default: attached, else v5e-8")
    @argument(
        "--batch", metavar="NAME", help="the variable with the per-core batch, to search over"
    )
    @argument(
        "--try", action="append", metavar="NAME=A,B", help="values to compare; may be repeated"
    )
    @argument("--margin", type=float, default=100 * DEFAULT_MARGIN, metavar="PERCENT", help=_MARGIN)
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
        if not 0 <= args.margin < 100:
            raise UsageError(f"--margin is a percentage from 0 to below 100, not {args.margin:g}.")
        if args.out is not None and (not args.out.isidentifier() or keyword.iskeyword(args.out)):
            raise UsageError(f"--out takes the name of a variable, not `{args.out}`.")
        if args.finish and (args.no_compile or not has_libtpu()):
            raise UsageError(
                '--finish is for a compile: it needs libtpu (`%pip install "torch_xla[tpu]"`), '
                "and cannot go with --no-compile."
            )
        request = self._request(args, cell)
        budget = ProcessLimits(args.max_ram and round(args.max_ram * GIB), args.jobs)
        display = ProgressDisplay(updates_in_place=hasattr(self.shell, "kernel"))
        result = None
        try:
            result = run(self.shell, request, budget, display.show, self._session.on_cores())
            result = self._in_users_names(result, request, is_last_step=cell is None)
        except KeyboardInterrupt:
            pass
        finally:
            display.close(result)
        if result is None:
            raise XlaMagicsError("Stopped.")
        if args.out:
            self.shell.user_ns[args.out] = result
        self._share(result, request.source)

    def _request(self, args: Namespace, cell: str | None) -> Request:
        cores, spmd, independent = args.cores, args.spmd, args.independent
        accumulate, bf16 = args.accumulate, args.bf16
        tpu = args.tpu and unquoted(args.tpu)
        if cell is None:
            if self._session.last_cell is None:
                raise UsageError(
                    "No %%tpu_step cell has run yet. Put %%tpu_fit above your training cell's code."
                )
            cell, last = self._session.last_cell
            cores, spmd = cores or last.flags.cores, spmd or last.flags.spmd
            accumulate, bf16 = accumulate or last.flags.accumulate, bf16 or last.flags.bf16
            tpu = tpu or (None if attached_tpu() else last.tpu)
            independent = (independent or last.flags.independent) and not args.spmd
        if spmd and independent:
            raise UsageError("--spmd runs one program on all cores, so it cannot be --independent.")
        return Request(
            source=cell,
            target=choose_target(tpu),
            batch=Variable.parse(unquoted(args.batch)) if args.batch else None,
            trials=tuple(Trial.parse(unquoted(text)) for text in vars(args)["try"] or ()),
            margin=args.margin / 100,
            flags=RunFlags(1 if cores == 1 else None, spmd, independent, accumulate or 1, bf16),
            other_precision=not args.no_autocast,
            compiles=not args.no_compile,
            finish=args.finish,
            times=args.time,
        )

    def _in_users_names(self, result: FitResult, request: Request, is_last_step: bool) -> FitResult:
        if not ((found := result.diagnosis) and found.facts):
            return result
        last = self._session.last_cell
        line = last[1].line if last and is_last_step else ""
        flags = {
            "--cores 1": request.flags.cores == 1,
            "--spmd": request.flags.spmd,
            "--independent": request.flags.independent,
            f"--accumulate {request.flags.accumulate}": request.flags.accumulate > 1,
            "--bf16": request.flags.bf16,
        }
        for flag in (flag for flag, is_given in flags.items() if is_given):
            line = step_line(line, flag)
        facts = replace(found.facts, batch=found.batch, step_line=line)
        facts = in_users_names(facts, self.shell, Cell.parse(request.source)[0])
        return replace(result, diagnosis=diagnose(found.report, found.message, facts=facts))

    def _share(self, result: FitResult, source: str) -> None:
        """Give the figures to the last diagnosis."""
        last = self._session.last_cell
        if result.diagnosis is not None:
            self._explainer.last_diagnosis = result.diagnosis
        elif last is not None and last[0].strip() == source.strip():
            self._explainer.add_compiled(compiled_candidates(result.candidates))
