"""What a cell that its budget cuts short leaves behind: no earlier run's results."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from xla_magics.base.frames import Line
from xla_magics.cluster.messages import BudgetCut, Finished, Run
from xla_magics.sharing.kernel.assignments import MARKER, Marking
from xla_magics.sharing.values.identity import is_code
from xla_magics.sharing.values.pickling import digest_of
from xla_magics.training.budget.skipped_code import WHOLE, Skipped
from xla_magics.training.budget.stopped_state import TrainedWeights, untrained_models
from xla_magics.training.events import Activity


class BudgetedRun:
    """One run under `--budget`. Make it before the cell starts."""

    def __init__(self, run: Run, namespace: dict[str, Any]) -> None:
        self._cell, self._out, self._namespace = run.cell, run.out, namespace
        self.assigned: set[str] = set()  # even if to the object that the name had before
        self.marking = Marking(namespace.keys())
        namespace[MARKER] = self._assigns
        changes = Skipped(run.cell, 0, namespace).changes if run.out else {}
        self._before = {
            (name, key): (part, digest_of([part]))
            for name in changes.keys() & namespace.keys() & set(run.out)
            for key, part in _parts(namespace[name], changes[name] | {WHOLE})
        }
        self._earlier: dict[str, set[Any]] = {}  # the keys of what this run has not replaced

    def cut_short(
        self,
        report: Finished,
        line: int | None,
        statement: int,
        assigned: set[str],
        weights: TrainedWeights | None,
    ) -> Finished:
        """Unsets the skipped lines' results. `weights` is given if the stop has kept a model."""
        if (inventory := report.inventory) is None:
            return report
        trained = {name for name, holding in inventory.holdings.items() if holding.updated}
        skipped = Skipped(self._cell, statement, self._namespace)
        cut = self._cut(line, skipped, assigned | trained, report.activity)
        if weights:
            cut = self._supersede(cut, untrained_models(skipped.awaited, self._namespace, weights))
        holdings = {
            name: each for name, each in inventory.holdings.items() if name not in cut.unset
        }
        return replace(report, inventory=replace(inventory, holdings=holdings), cut=cut)

    def _cut(self, line: int | None, skipped: Skipped, made: set[str], done: Activity) -> BudgetCut:
        namespace = self._namespace
        unset = skipped.results.difference(made)
        for name in unset:
            namespace.pop(name, None)
        names = sorted((skipped.changes.keys() & namespace.keys()).difference(made))
        names = [name for name in names if not is_code(namespace[name])]
        left_out = []
        for name in names:
            for key, part in _parts(namespace[name], skipped.changes[name]):
                before = self._before.get((name, key))
                if before and before[0] is part and before[1] == digest_of([part]):
                    self._earlier.setdefault(name, set()).add(key)
                    left_out.append(name if key is WHOLE else f"{name}[{key!r}]")
        saves = (call for file, call in skipped.saves if not self._has_written(file, call, done))
        return BudgetCut(
            line,
            frozenset(unset),
            tuple(sorted(left_out)),
            tuple(name for name in names if name not in self._earlier),
            tuple(dict.fromkeys(ast.unparse(call) for call in saves)),
        )

    def _supersede(self, cut: BudgetCut, names: set[str]) -> BudgetCut:
        """These models stay for a rerun to start from, but `--out` does not bring them."""
        self._earlier |= {name: {WHOLE} for name in names}
        left_out = sorted({*cut.left_out, *names.intersection(self._out)})
        return replace(cut, superseded=frozenset(names), left_out=tuple(left_out))

    def results(self) -> dict[str, Any]:
        """The namespace as `--out` may see it. This is the last call."""
        self._namespace.pop(MARKER, None)
        results = dict(self._namespace)
        for name, keys in self._earlier.items():
            value = results.pop(name)
            if WHOLE not in keys:
                results[name] = copy.copy(value)
                for key in keys:
                    del results[name][key]
        return results

    def _assigns(self, value: Any, *names: str, **_: Any) -> Any:
        self.assigned.update(names)
        return value

    def _has_written(self, file: str, call: ast.Call, done: Activity) -> bool:
        lines = [*filter(None, done.written.values())]
        numbers = [line.number for line in lines if isinstance(line, Line) and line.file == file]
        numbers += lines if file == self._cell.filename else []
        return any(call.lineno <= number <= (call.end_lineno or 0) for number in numbers)


def _parts(value: Any, keys: set[Any]) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from ((key, value[key]) for key in keys if key in value)
    if WHOLE in keys or not isinstance(value, dict):
        yield WHOLE, value
