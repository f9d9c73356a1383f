"""Unsets what a budget kept a cell from assigning, so that no older value passes for its own."""

import ast
from collections.abc import Collection, Iterable, Sequence

from xla_magics.base.figures import join_names
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step import summary
from xla_magics.notebook.step.closing import after_step, describe_skipped
from xla_magics.notebook.step.model_files import SavedModel
from xla_magics.sharing.changes.following import GIVEN, IPYTHON_OWN
from xla_magics.source.cell import Cell
from xla_magics.source.loop_variables import loop_variables
from xla_magics.training.budget.skipped_code import SkippedCode


def skip(session: Session, source: str, options: Options) -> None:
    """Skips a cell for which no time is left. No core is started to find that out."""
    cell = Cell.parse(source)[0]
    skipped = SkippedCode(cell, 0, session.shell.user_ns)
    copies = session.shared_state.copies()
    if options.flags.cores == 0:
        unset = unset_in_the_kernel(session, cell, skipped.results, options.out)
    else:
        unset = sorted(skipped.results)
        for name in unset:
            session.shared_state.record_unset(name, name in options.out, name in copies)
    withhold(session, cell, unset, models=())
    print(describe_ending(session, skipped, unset, step=0))
    session.last_run = summary.of_no_run("budget", unset)


def unset_in_the_kernel(
    session: Session, cell: Cell, results: set[str], out: Collection[str]
) -> list[str]:
    """Removes the results of a `--cores 0` cell, whose names are the notebook's. Returns them."""
    unset = sorted(results - _not_results(cell).difference(out))
    for name in unset:
        session.shared_state.record_unset(name, is_awaited=True, was_copy=False)
    return unset


def withhold(
    session: Session, cell: Cell, names: Iterable[str], models: Sequence[SavedModel]
) -> None:
    """Makes a later read of these names fail, with a message about the models that were kept."""
    on_kept = ""
    if models:
        kept = join_names(each.model.name for each in models)
        opening = f"What the stopped function had trained by then was kept as {kept}."
        on_kept = "\n".join([opening, *map(str, models)])
    for name in set(names) - _not_results(cell):
        session.shared_state.withhold(name, cell.source, on_kept)


def describe_ending(session: Session, skipped: SkippedCode, unset: list[str], step: int) -> str:
    """Returns the note for a cell that the budget ended in the kernel, or before it began."""
    saves = [*dict.fromkeys(ast.unparse(call) for _, call in skipped.saves)]
    unfinished = sorted(skipped.changes.keys() & session.shell.user_ns.keys() - {*unset})
    headline = f"The budget ended the cell {after_step(step)}."
    return describe_skipped(headline, saves, unset, left_out=[], unfinished=unfinished)


def _not_results(cell: Cell) -> set[str]:
    """Returns the names whose value in the notebook nobody would take for this cell's result."""
    return {"_", *GIVEN, *IPYTHON_OWN, *loop_variables(ast.parse(cell.text))}
