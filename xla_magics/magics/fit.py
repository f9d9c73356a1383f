"""`%%tpu_fit` and `%tpu_fit`."""

import keyword
from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from xla_magics.errors import XlaMagicsError
from xla_magics.figures import GIB
from xla_magics.fit.conclusions import compiled_candidates
from xla_magics.fit.host import Host
from xla_magics.fit.request import DEFAULT_MARGIN, Request, Trial, choose_target
from xla_magics.fit.result import FitResult
from xla_magics.fit.run import run
from xla_magics.fit.targets import TARGETS
from xla_magics.fit.variables import Variable
from xla_magics.magics.arguments import unquoted
from xla_magics.magics.explain import ExplainMagics
from xla_magics.session import Session
from xla_magics.views.fit_progress import ProgressDisplay


@magics_class
class FitMagics(Magics):
    def __init__(self, shell: Any, session: Session, explainer: ExplainMagics) -> None:
        super().__init__(shell)
        self._session, self._explainer = session, explainer

    @magic_arguments()
    @argument(
        "--tpu",
        metavar="NAME",
        help=f"{', '.join(TARGETS)}; the default is the attached TPU, else v5e-8",
    )
    @argument(
        "--batch", metavar="NAME", help="the variable with the per-core batch, to search over"
    )
    @argument(
        "--try",
        dest="trials",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="compare these values of a variable; may be repeated",
    )
    @argument(
        "--margin",
        type=float,
        default=DEFAULT_MARGIN * 100,
        metavar="PERCENT",
        help="the share of the core that a recommended batch leaves free (default: %(default)g)",
    )
    @argument("--no-autocast", action="store_true", help="search only in the cell's own precision")
    @argument("--out", metavar="NAME", help="store the result in this variable")
    @argument("--cores", type=int, metavar="N", help="as for tpu_step: 1, or else all")
    @argument("--spmd", action="store_true", help="as for tpu_step: one program over all cores")
    @argument(
        "--jobs", type=int, metavar="N", help="compiles at once (default: what the host holds)"
    )
    @argument(
        "--max-ram", type=float, metavar="GIB", help="stop a compile that takes more host RAM"
    )
    @line_cell_magic
    def tpu_fit(self, line: str, cell: str | None = None) -> None:
        """Ask the TPU compiler whether a training cell fits. Needs no TPU, and runs no step.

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
        args = parse_argstring(self.tpu_fit, line)
        _check_ranges(args)
        request = self._request(args, cell)
        host = Host(args.max_ram and round(args.max_ram * GIB), args.jobs)
        display = ProgressDisplay(updates_in_place=hasattr(self.shell, "kernel"))
        result = None
        try:
            result = run(self.shell, request, self._session.core_only_names(), host, display.show)
        except KeyboardInterrupt:
            pass
        finally:
            display.close(result)
        if result is None:
            raise XlaMagicsError(
                "Stopped. What was compiled is cached, so asking again goes on from there."
            )
        if args.out:
            self.shell.user_ns[args.out] = result
        self._share(result, request.source)

    def _request(self, args: Namespace, cell: str | None) -> Request:
        cores, spmd = args.cores, args.spmd
        if cell is None:
            last = self._session.last_cell
            if last is None:
                raise UsageError(
                    "No %%tpu_step cell has run yet. Put %%tpu_fit above your training cell's code."
                )
            cell, cores, spmd = last.source, cores or last.cores, spmd or last.spmd
        return Request(
            source=cell,
            target=choose_target(args.tpu and unquoted(args.tpu)),
            batch=Variable.parse(unquoted(args.batch)) if args.batch else None,
            trials=tuple(Trial.parse(unquoted(text)) for text in args.trials),
            margin=args.margin / 100,
            single_core=cores == 1,
            spmd=spmd,
            other_precision=not args.no_autocast,
        )

    def _share(self, result: FitResult, source: str) -> None:
        """Give the compiler's figures to the watch and to the last diagnosis."""
        if result.fits and result.split and result.split.temporaries is not None:
            self._session.set_temporaries(result.split.temporaries, f"compiled for {result.target}")
        last = self._session.last_cell
        if result.diagnosis is not None:
            self._explainer.last_diagnosis = result.diagnosis
        elif last is not None and last.source.strip() == source.strip():
            self._explainer.add_compiled(compiled_candidates(result.candidates))


def _check_ranges(args: Namespace) -> None:
    if not 0 <= args.margin < 100:
        raise UsageError(f"--margin is a percentage from 0 to below 100, not {args.margin:g}.")
    for flag in ("cores", "jobs", "max_ram"):
        value = getattr(args, flag)
        if value is not None and not 0 < value < float("inf"):
            raise UsageError(f"--{flag.replace('_', '-')} must be above 0, not {value:g}.")
    if args.out is not None and (not args.out.isidentifier() or keyword.iskeyword(args.out)):
        raise UsageError(f"--out takes the name of a variable, not `{args.out}`.")
