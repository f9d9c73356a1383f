"""The `%%tpu_step` magic, and the magics that look after its cores."""

import inspect
import time
from argparse import Namespace
from types import FrameType
from typing import Any

import psutil
import traitlets
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import (
    Magics,
    cell_magic,
    line_magic,
    magics_class,
    no_var_expand,
)
from IPython.core.magic_arguments import argument, magic_arguments

from xla_magics.base.figures import GIB, join_names
from xla_magics.base.frames import frames, function_locals
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.magics.arguments import (
    NAME_LIST,
    count,
    duration,
    parse_line,
    positive_count,
    positive_number,
    read_run_flags,
    split_names,
    unquoted,
)
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.status import describe_status
from xla_magics.notebook.step.in_kernel import InKernel
from xla_magics.notebook.step.run import Step
from xla_magics.notebook.step.skipping import skip
from xla_magics.watch.findings import KINDS

# The flags that mean nothing under `--cores 0`.
_FOR_THE_CORES = ("spmd", "bf16", "fresh", "tpu", "tpu_only")
_CONFLICT = "--independent runs a copy on each core, --spmd one over all: choose."


@magics_class
class StepMagics(Magics):
    """The magics that run a cell on the cores and manage them, with their `%config` settings."""

    ignore = traitlets.List(
        traitlets.Enum(KINDS), help="Kinds of finding that are never reported."
    ).tag(config=True)
    home_gib = traitlets.Float(
        8, min=0, help="The most, in GiB of changed tensors, that comes home when a cell ends."
    ).tag(config=True)
    sizing_seconds = traitlets.Float(
        90, min=0, help="The longest that the advice after an OOM is sized for. 0 switches it off."
    ).tag(config=True)
    tpu_only = traitlets.Bool(False, help="Fail where a cell would rehearse.").tag(config=True)

    def __init__(self, shell: InteractiveShell, session: Session) -> None:
        super().__init__(shell)
        self.session = session

    @no_var_expand
    @magic_arguments()
    @argument("--cores", type=count, metavar="N", help="1, or all by default; 0 runs in the kernel")
    @argument("--out", **NAME_LIST, metavar="NAME", help="bring these back, each as a list by rank")
    @argument("--fresh", action="store_true", help="start new processes, which hold nothing")
    @argument("--show", choices=("0", "all"), default="0", help="whose output to print")
    @argument(
        "--timeout", type=positive_number, metavar="SECONDS", help="stop the cell after this long"
    )
    @argument("--budget", type=duration, metavar="8h30m", help="end the cell then, with no error")
    @argument("--until", type=duration, metavar="8h30m", help="a budget from the kernel's start")
    @argument("--watch", action="store_true", help="show %%hbm_watch under this cell")
    @argument("--independent", action="store_true", help="a fold or a setting on each core")
    @argument("--spmd", action="store_true", help="run once over all cores, with a `mesh`")
    @argument(
        "--accumulate", type=positive_count, default=1, metavar="N", help="update once in N batches"
    )
    @argument("--bf16", action="store_true", help="run each model under bfloat16 autocast")
    @argument("--tpu", metavar="NAME", help="the TPU that a rehearsal is sized for: v5e-8")
    @argument("--tpu-only", action="store_true", help="fail at once where there is no TPU")
    @argument("--ignore", **NAME_LIST, metavar="KIND", help=f"do not report: {', '.join(KINDS)}")
    @cell_magic
    def tpu_step(self, line: str, cell: str) -> None:
        """Run the cell on every TPU core, or rehearse it on the CPU where there is no TPU.

        The cell gets `device`, `rank` and `world_size`, and sees the notebook's names. What it
        assigns comes home when an ordinary cell reads it. Example::

            %%tpu_step --cores 8 --out total
            total = xm.all_reduce("sum", torch.ones(1, device=device) * rank)
        """
        __tracebackhide__ = True
        caller = _calling_function()
        with self.session.recording_a_failure():
            options = self._options(line)
            callers_locals = dict(function_locals(caller)) if caller else {}
            self._run(options, cell, callers_locals)
        self.session.go_on_after_a_step()

    def _options(self, line: str) -> Options:
        """Return what a line and the configuration ask of a run, or raise a UsageError."""
        args = parse_line(self.tpu_step, line)
        flags = read_run_flags(args, on_conflict=_CONFLICT)
        out, ignored = split_names(args.out), split_names(args.ignore)
        if wrong := [name for name in out if not name.isidentifier()]:
            raise UsageError(f"--out takes variable names, not {join_names(wrong)}.")
        if wrong := [kind for kind in ignored if kind not in KINDS]:
            raise UsageError(f"--ignore takes {', '.join(KINDS)}; not {join_names(wrong)}.")
        if flags.cores == 0:
            _refuse_flags_for_the_cores(args)
        return Options(
            flags=flags,
            out=out,
            fresh=args.fresh,
            show_all=args.show == "all",
            timeout=args.timeout,
            budget=_seconds_left(args.budget, args.until),
            ignore=frozenset((*ignored, *self.ignore)),
            home_bytes=self.home_gib * GIB,
            watch=args.watch,
            tpu=unquoted(args.tpu) if args.tpu else None,
            tpu_only=args.tpu_only or self.tpu_only,
            sizing_seconds=self.sizing_seconds,
            line=line,
        )

    def _run(self, options: Options, cell: str, callers_locals: dict[str, Any]) -> None:
        """Run the cell on the cores or in the kernel, or skip it if its time is already up."""
        __tracebackhide__ = True
        session = self.session
        if options.has_no_time and (options.flags.cores == 0 or session.pool.layout is None):
            return skip(session, cell, options)
        if options.flags.cores == 0:
            return InKernel(session, cell, options, callers_locals).run()
        step = Step(session, cell, options, callers_locals)
        try:
            step.show_watch()
            step.run()
        except KeyboardInterrupt:  # only outside the run itself, which counts presses instead
            raise XlaMagicsError("Stopped.", interrupted=True) from None

    @no_var_expand
    @magic_arguments()
    @argument("names", nargs="+", metavar="NAME")
    @argument("--rank", type=int, default=0, help="the core to pull from; the default is 0")
    @line_magic
    def tpu_pull(self, line: str) -> None:
        """Copy a variable from one core to the notebook, with its tensors on the CPU.

        Example::

            %tpu_pull model
        """
        args = parse_line(self.tpu_pull, line)
        for name in split_names(args.names):
            self.session.pull(name, args.rank)

    @no_var_expand
    @magic_arguments()
    @line_magic
    def tpu_status(self, line: str) -> None:
        """Show the hardware, the versions, the processes and what the cores hold.

        Example::

            %tpu_status
        """
        parse_line(self.tpu_status, line)
        print(describe_status(self.session.pool, self.session.shared_state))

    @no_var_expand
    @magic_arguments()
    @line_magic
    def tpu_reset(self, line: str) -> None:
        """Stop the cores and free the TPU. What only they held is lost.

        Example::

            %tpu_reset
        """
        parse_line(self.tpu_reset, line)
        message = "The cores are stopped." if self.session.pool.layout else "No cores were running."
        lost = self.session.pool.close(rewinds=True)
        print(message + (f" Lost with them: {join_names(lost)}." if lost else ""))
        if any(node.rewinds for node in self.session.shared_state.heap.nodes.values()):
            print("The notebook keeps what came home, but the next step starts without it.")


def _refuse_flags_for_the_cores(args: Namespace) -> None:
    """Raise if a line with `--cores 0` has a flag that only the cores can obey."""
    given = [name.replace("_", "-") for name in _FOR_THE_CORES if getattr(args, name)]
    if args.accumulate > 1:
        given.append("accumulate")
    if given:
        raise UsageError(f"--{given[0]} is for the cores, and --cores 0 has none.")


def _seconds_left(budget: float | None, until: float | None) -> float | None:
    """Return the time that `--budget` and `--until` leave a cell, or None if neither is given."""
    if until is None:
        return budget
    kernel_age = time.time() - psutil.Process().create_time()
    left = until - kernel_age
    return left if budget is None else min(budget, left)


def _calling_function() -> FrameType | None:
    """Return the frame of the function that called the cell magic, or None at the top level.

    IPython's `needs_local_scope` gives a cell magic only the globals.
    """
    caller = None
    for frame in frames():  # a shell's subclass may wrap `run_cell_magic` in its own
        if frame.f_code.co_name == "run_cell_magic":
            caller = frame.f_back
        elif frame is caller:
            break
    is_function = caller is not None and caller.f_code.co_flags & inspect.CO_OPTIMIZED
    return caller if is_function else None
