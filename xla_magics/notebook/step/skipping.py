"""A budget that ends a cell which no core runs. No earlier run's results may pass for its own."""

import ast
from collections.abc import Collection

from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.closing import after_steps, describe_skipped
from xla_magics.results import RunResult
from xla_magics.transfer.cell import Cell
from xla_magics.transfer.skipped import Skipped


def skip(session: Session, source: str, options: Options) -> None:
    """No time is left, and no core is started to find that out."""
    made = set[str]() if options.cores == 0 else None
    unset = skip_from(session, Cell.parse(source)[0], 0, options.out, made, 0)
    session.last_run = RunResult.of_no_run("budget", unset)


def skip_from(
    session: Session, cell: Cell, line: int, out: Collection[str], made: set[str] | None, steps: int
) -> tuple[str, ...]:
    """Says so, and returns the names that it unset. `made` is None for a cell of the cores."""
    ledger, names = session.ledger, session.shell.user_ns
    skipped, copies = Skipped(cell, line, names), ledger.copies()
    unset = sorted(skipped.results - (made or set()))
    for name in unset:
        ledger.record_unset(name, name in out or made is not None, name in copies)
    saves = [*dict.fromkeys(ast.unparse(call) for _, call in skipped.saves)]
    unfinished = sorted(skipped.changes.keys() & names.keys())
    headline = f"The budget ended the cell {after_steps(steps)}."
    print(describe_skipped(headline, saves, unset, [], unfinished))
    return tuple(unset)
