"""Keeps a cell that its budget cuts short from passing off an earlier run's results as its own."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from xla_magics.base.frames import CallingLine
from xla_magics.cluster.messages import BudgetCut, Finished, Run
from xla_magics.sharing.kernel.assignments import MARKER, AssignmentMarker
from xla_magics.sharing.values.identity import is_code
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.training.budget.skipped_code import WHOLE, SkippedCode
from xla_magics.training.budget.stopped_state import TrainedWeights, untrained_models
from xla_magics.training.events import Activity


class BudgetedRun:
    """One run under `--budget`, which remembers what was there before. Make it before the cell."""

    def __init__(self, run: Run, namespace: dict[str, Any]) -> None:
        self._cell = run.cell
        self._out = run.out
        self._namespace = namespace
        # The names that the cell has assigned, even if to the object that they had before.
        self.assigned: set[str] = set()
        self.marking = AssignmentMarker(namespace.keys())
        namespace[MARKER] = self._assigns
        changes = SkippedCode(run.cell, 0, namespace).changes if run.out else {}
        # Each part of an `--out` value that the cell may change, with its digest.
        self._before = {
            (name, key): (part, digest_of([part]))
            for name in changes.keys() & namespace.keys() & set(run.out)
            for key, part in _parts(namespace[name], changes[name] | {WHOLE})
        }
        # By name, the keys of the parts that still hold an earlier run's values.
        self._earlier: dict[str, set[Any]] = {}

    def cut_short(
        self,
        report: Finished,
        line: int | None,
        statement: int,
        assigned: set[str],
        weights: TrainedWeights | None,
    ) -> Finished:
        """Unset the results of the lines that were skipped, and return the report with the cut.

        `line` is where the cell stopped, and `statement` the line of its own code that led there.
        `weights` is given if the stop has kept a model.
        """
        inventory = report.inventory
        if inventory is None:
            return report
        trained = {name for name, holding in inventory.holdings.items() if holding.updated}
        skipped = SkippedCode(self._cell, statement, self._namespace)
        cut = self._cut(line, skipped, assigned | trained, report.activity)
        if weights:
            cut = self._supersede(cut, untrained_models(skipped.awaited, self._namespace, weights))
        holdings = {
            name: each for name, each in inventory.holdings.items() if name not in cut.unset
        }
        return replace(report, inventory=replace(inventory, holdings=holdings), cut=cut)

    def _cut(
        self, line: int | None, skipped: SkippedCode, made: set[str], done: Activity
    ) -> BudgetCut:
        """Unset what the skipped lines would have assigned, unless the run has `made` it."""
        namespace = self._namespace
        unset = skipped.results.difference(made)
        for name in unset:
            namespace.pop(name, None)
        names = sorted((skipped.changes.keys() & namespace.keys()).difference(made))
        names = [name for name in names if not is_code(namespace[name])]
        left_out = []
        for name in names:
            for key, part in _parts(namespace[name], skipped.changes[name]):
                if self._is_as_before(name, key, part):
                    self._earlier.setdefault(name, set()).add(key)
                    left_out.append(name if key is WHOLE else f"{name}[{key!r}]")
        saves = (call for file, call in skipped.saves if not self._has_written(file, call, done))
        return BudgetCut(
            line,
            unset=frozenset(unset),
            left_out=tuple(sorted(left_out)),
            unfinished=tuple(name for name in names if name not in self._earlier),
            skipped_saves=tuple(dict.fromkeys(ast.unparse(call) for call in saves)),
        )

    def _is_as_before(self, name: str, key: object, part: object) -> bool:
        """Whether a part is the very object that was there before the run, and unchanged."""
        if (name, key) not in self._before:
            return False
        earlier_part, earlier_digest = self._before[name, key]
        return earlier_part is part and earlier_digest == digest_of([part])

    def _supersede(self, cut: BudgetCut, names: set[str]) -> BudgetCut:
        """Leave these untrained models out of `--out`. They stay for a rerun to start from."""
        self._earlier |= {name: {WHOLE} for name in names}
        left_out = sorted({*cut.left_out, *names.intersection(self._out)})
        return replace(cut, superseded=frozenset(names), left_out=tuple(left_out))

    def results(self) -> dict[str, Any]:
        """Return the namespace without what earlier runs left in it, for `--out`. Call it last."""
        self._namespace.pop(MARKER, None)
        results = dict(self._namespace)
        for name, keys in self._earlier.items():
            value = results.pop(name)
            if WHOLE not in keys:
                results[name] = copy.copy(value)
                for key in keys:
                    del results[name][key]
        return results

    def _assigns(self, value: Any, *names: str, **_: object) -> Any:
        """Record an assignment. The cell's rewritten code passes each value through this."""
        self.assigned.update(names)
        return value

    def _has_written(self, file: str, call: ast.Call, done: Activity) -> bool:
        """Whether this call, which saves something, has written a file in this run."""
        lines = [line for line in done.written.values() if line]
        numbers = [
            line.number for line in lines if isinstance(line, CallingLine) and line.file == file
        ]
        if file == self._cell.filename:
            numbers += lines
        return any(call.lineno <= number <= (call.end_lineno or 0) for number in numbers)


def _parts(value: Any, keys: set[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield a dict's items under these keys, and the value itself under the key `WHOLE`."""
    if isinstance(value, dict):
        yield from ((key, value[key]) for key in keys if key in value)
    if WHOLE in keys or not isinstance(value, dict):
        yield WHOLE, value
