"""Run the user's loops only for the passes that can show something new."""

import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from xla_magics.base.figures import plural
from xla_magics.fit.trace.batch_shapes import BatchShapes
from xla_magics.fit.trace.loaders import Loaders
from xla_magics.fit.trace.places import Places
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.source.loop_rewriting import Branch, Rewriter, Site

_SKIM_SECONDS = 2
_SPREAD = 8  # passes from all over a loop whose item may decide a shape
_NOTHING: Any = object()

Test = Callable[[Any], Any]


class _Loop:
    def __init__(self, site: Site, tests: tuple[Test, ...], pace: LoopActivity) -> None:
        self.site, self.pace = site, pace
        self.foreseen = [(*pair, test) for pair, test in zip(site.foreseen, tests, strict=True)]
        self.met: set[Branch] = set()
        self.periodic: set[Branch] = set()
        self.traced = self.skipped = 0
        self.is_whole = False  # every item was at least looked at

    def wants(self, item: Any) -> bool:
        """Whether this item leads into a branch that has not run. Each gets one chance."""
        for entry in self.foreseen:
            branch, _, test = entry
            try:
                is_wanted = bool(branch.unseen) and bool(test(item)) in branch.unseen
            except Exception:
                self.foreseen.remove(entry)
                return False
            if is_wanted:
                self.foreseen.remove(entry)
                return True
        return False


class Loops:
    """The rewritten code calls `run`, `decide` and `is_due`."""

    def __init__(
        self,
        progress: TraceProgress,
        loaders: Loaders,
        places: Places,
        on_turn: Callable[[bool], None],
        on_cut: Callable[[], None],
    ) -> None:
        self.rewriter = Rewriter()
        self._progress, self._loaders, self._places = progress, loaders, places
        self._on_turn, self._on_cut = on_turn, on_cut
        self._thread = threading.get_ident()
        self._running: list[_Loop] = []
        self._forced: set[Branch] = set()
        self.explores = True
        self.forget()

    def forget(self) -> None:
        self._cut_with: dict[Site, int] = {}  # how many optimizers there were by then
        self._coverage: dict[Site, str] = {}
        self._gaps: list[str] = []
        self.found_more = False  # by passes from all over a loop
        for branch in self.rewriter.branches:
            branch.is_doubted = False

    def run(self, number: int, items: Any, *tests: Test) -> Iterable[Any]:
        if threading.get_ident() != self._thread:
            return itertools.repeat(None) if items is ... else items
        return self._run(self.rewriter.sites[number], items, tests)

    def decide(self, number: int, test: Any) -> bool:
        outcome, branch = bool(test), self.rewriter.branches[number]
        branch.unseen.discard(outcome)
        for loop in self._running if branch.unseen else ():
            loop.met.add(branch)
        return outcome

    def is_due(self, number: int, test: Any) -> Any:
        branch = self.rewriter.branches[number]
        for loop in self._running if True in branch.unseen else ():
            loop.periodic.add(branch)
        return branch in self._forced or test

    @property
    def coverage(self) -> Iterator[str]:
        if self._coverage:
            yield (
                "Loops were cut short, and so is whatever the cell builds from their results. "
                f"Passes traced: {'; '.join(self._coverage.values())}."
            )

    @property
    def not_reached(self) -> Iterator[str]:
        yield from self._gaps
        for branch in self.rewriter.branches:
            if branch.is_doubted and branch.unseen:
                what = "The branch" if True in branch.unseen else "The `else` of"
                place = self._places.name(branch.file, branch.line)
                yield f"{what} `if {branch.text[:80]}` ({place})."

    def _run(self, site: Site, items: Any, tests: tuple[Test, ...]) -> Iterator[Any]:
        progress = self._progress
        is_familiar = self._cut_with.get(site) == progress.optimizers
        loop, outer_turn = _Loop(site, tests, LoopActivity(progress, is_familiar)), progress.turn
        iterator = itertools.repeat(None) if items is ... else iter(items)
        self._running.append(loop)
        try:
            while True:
                batches, progress.turn = progress.now.batches, object()
                # The item comes first, since a device loader ends the last step when it is asked.
                if (item := next(iterator, _NOTHING)) is _NOTHING:
                    loop.is_whole = True
                    return
                if loop.pace.has_shown_enough():
                    break
                self._on_turn(loop.pace.has_worked)
                loop.traced += 1
                yield item
                del item
            is_fed = progress.now.batches > batches
            rest = itertools.chain([item], iterator)
            del item
            for item in self._finish(loop, rest, items, is_fed):
                self._on_turn(loop.pace.has_worked)
                progress.turn = object()
                loop.traced += 1
                yield item
        finally:
            progress.turn = outer_turn
            self._running.remove(loop)
            if loop.met:
                self._doubt(loop)

    def _finish(self, loop: _Loop, rest: Iterator[Any], items: Any, is_fed: bool) -> Iterator[Any]:
        """The passes that are still worth running, once the loop only repeats itself."""
        progress, site, pace = self._progress, loop.site, loop.pace
        latest, pile, is_outer = progress.latest, pace.pile, pace.is_outer
        is_new = site not in self._cut_with or pace.has_met_novelty
        self._on_cut()
        foreseen = {branch for each in self._running for branch, _ in each.site.foreseen}
        if forced := {each for each in loop.periodic - foreseen if True in each.unseen}:
            self._forced = forced
            try:
                yield from itertools.islice(rest, 1)
            finally:
                self._forced = set()
        length = 0 if items is ... else operator.length_hint(items)
        if items is not ...:
            explores = self.explores and site.uses_item and not is_fed and is_new
            picks = _spread(length, is_outer) if explores else set()
            if explores or loop.foreseen or not length:
                yield from self._skim(loop, rest, picks, BatchShapes() if explores else None)
        self._cut_with[site] = progress.optimizers
        progress.now.cuts += 1
        left = loop.skipped if loop.is_whole else max(0, length - loop.traced)
        place = self._places.name(site.file, site.line)
        if left or not loop.is_whole:
            total = f" of {loop.traced + left:,}" if left else ""
            self._coverage.setdefault(site, f"{loop.traced}{total} at {place}")
        if pile and latest and not is_outer:
            latest.pile_up(pile * left)
            if not left and not loop.is_whole:
                self._gaps.append(f"The end of the loop at {place}, which keeps more each pass.")
        if pace.is_restless and not (site.uses_item and loop.is_whole):
            self._gaps.append(
                f"The later passes of the loop at {place}: after "
                f"{plural(loop.traced, 'time')} round, each still made a new graph."
            )
        if pace.lacks_update:
            self._gaps.append(f"An optimizer step in the loop at {place}.")

    def _skim(
        self, loop: _Loop, rest: Iterator[Any], picks: set[int], survey: BatchShapes | None
    ) -> Iterator[Any]:
        progress, seconds = self._progress, 0.0
        for index in itertools.count(loop.traced):
            if seconds > _SKIM_SECONDS:
                break
            started, before, progress.is_skimming = time.monotonic(), replace(progress.now), True
            try:
                item = next(rest, _NOTHING)
            finally:
                progress.is_skimming = False
            if item is _NOTHING:
                loop.is_whole = True
                break
            if survey is not None and progress.now == before:
                survey.add(item)
            is_wanted = loop.wants(item)
            seconds += time.monotonic() - started
            if is_wanted or index in picks:
                yield item
                self.found_more |= not is_wanted and progress.now.novelties > before.novelties
            else:
                loop.skipped += 1
        if survey is not None and survey.varies:  # a list of batches
            survey.is_whole, self.found_more = loop.is_whole, True
            survey.count += index - survey.count if loop.is_whole else 0
            self._loaders.note(survey, self._places.name(loop.site.file, loop.site.line))
            yield from survey.worst

    def _doubt(self, loop: _Loop) -> None:
        if loop.is_whole:
            for branch, is_exact, _ in loop.foreseen:
                if is_exact:  # no item leads there
                    branch.is_doubted = False
                    for outer in self._running:
                        outer.met.discard(branch)
                    loop.met.discard(branch)
        if loop.pace.has_worked and (loop.skipped or not loop.is_whole):
            for branch in loop.met:
                branch.is_doubted = True


def _spread(length: int, is_outer: bool) -> set[int]:
    """Of a long loop of single steps, only the last."""
    if length > _SPREAD and not is_outer:
        return {length - 1}
    return {round((length - 1) * part / (_SPREAD - 1)) for part in range(_SPREAD)}
