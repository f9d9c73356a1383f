"""Run the user's loops only for the passes that can show something new.

A trace rewrites the user's loops and branches (`source/loop_rewriting.py`), so that they call
`Loops`. A loop is cut once it only repeats itself, as when it calls the same model again, runs a
backward pass or takes a loader's batches. `LoopActivity` has all the cases. Cutting a loop over
layers would change the answer. The rest of a cut loop is *skimmed*: its items are looked at, and a
few of them are run.
"""

import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import plural
from xla_magics.fit.trace.batch_shapes import BatchShapes
from xla_magics.fit.trace.loaders import Loaders
from xla_magics.fit.trace.places import Places
from xla_magics.fit.trace.progress import LoopActivity, TraceProgress
from xla_magics.source.loop_rewriting import Branch, LoopRewriter, LoopSite

_SKIM_SECONDS = 2
_SPREAD = 8  # how many passes are run from all over a loop whose item may decide a shape
_LONGEST_QUOTE = 80  # characters of a branch's condition
_END = object()  # in place of an item, once a loop has no more
_WHILE = ...  # what a rewritten `while` loop has in place of items

ItemTest = Callable[[Any], object]  # a branch's condition, as a function of the loop's item


class _ItemBranch(NamedTuple):
    """A branch that the loop's item decides, so that an item can be tested without its pass."""

    branch: Branch
    is_exact: bool  # nothing but the item can turn it
    test: ItemTest


class _Loop:
    """One run of one of the user's loops."""

    def __init__(self, site: LoopSite, tests: tuple[ItemTest, ...], activity: LoopActivity) -> None:
        self.site = site
        self.activity = activity
        # Those of its branches for which no item has been found yet.
        self.item_branches = [
            _ItemBranch(branch, is_exact, test)
            for (branch, is_exact), test in zip(site.foreseen, tests, strict=True)
        ]
        self.met: set[Branch] = set()  # the branches that it reached, and that have an unseen side
        self.periodic: set[Branch] = set()  # those like `step % 500 == 0` that were not yet true
        self.traced = 0  # passes that were run
        self.skipped = 0  # items that were only looked at
        self.is_whole = False  # every item was at least looked at

    def wants(self, item: object) -> bool:
        """Whether this item leads into a branch that has not run. Each branch gets one chance."""
        for entry in self.item_branches:
            unseen = entry.branch.unseen
            try:
                is_wanted = bool(unseen) and bool(entry.test(item)) in unseen
            except Exception:
                log_suppressed("testing a branch's condition on an item of a traced loop")
                self.item_branches.remove(entry)
                return False
            if is_wanted:
                self.item_branches.remove(entry)
                return True
        return False


class Loops:
    """Steers the user's rewritten code, which calls `run`, `decide` and `is_due`."""

    def __init__(
        self,
        progress: TraceProgress,
        loaders: Loaders,
        places: Places,
        on_turn: Callable[[bool], None],
        on_cut: Callable[[], None],
    ) -> None:
        """`on_turn` is called before each pass, with whether its loop has run a step yet."""
        self.rewriter = LoopRewriter()
        self._progress = progress
        self._loaders = loaders
        self._places = places
        self._on_turn = on_turn
        self._on_cut = on_cut
        self._thread = threading.get_ident()
        self._running: list[_Loop] = []  # the outermost first
        self._forced: set[Branch] = set()  # periodic branches that are made true for one pass
        self.explores = True  # whether passes from all over a loop are run
        self.forget()

    def forget(self) -> None:
        """Start afresh, for the next cell."""
        self._optimizers_at_cut: dict[LoopSite, int] = {}  # for each loop that was cut
        self._coverage: dict[LoopSite, str] = {}
        self._gaps: list[str] = []
        self.found_more = False  # passes from all over a loop showed what its first did not
        for branch in self.rewriter.branches:
            branch.is_doubted = False

    def run(self, number: int, items: Any, *tests: ItemTest) -> Iterable[Any]:
        """Return what the loop with this number iterates over, in place of `items`."""
        if threading.get_ident() != self._thread:  # only the cell's own thread is steered
            return itertools.repeat(None) if items is _WHILE else items
        return self._steer(self.rewriter.sites[number], items, tests)

    def decide(self, number: int, test: object) -> bool:
        """Note which way the branch with this number goes, and return that."""
        outcome = bool(test)
        branch = self.rewriter.branches[number]
        branch.unseen.discard(outcome)
        if branch.unseen:
            for loop in self._running:
                loop.met.add(branch)
        return outcome

    def is_due(self, number: int, test: object) -> object:
        """Return the value of a test such as `step % 500 == 0`, or True while it is forced."""
        branch = self.rewriter.branches[number]
        if True in branch.unseen:
            for loop in self._running:
                loop.periodic.add(branch)
        return True if branch in self._forced else test

    @property
    def coverage(self) -> Iterator[str]:
        """A sentence on how many passes of each cut loop were traced, if any was cut."""
        if self._coverage:
            yield (
                "Loops were cut short, and so is whatever the cell builds from their results. "
                f"Passes traced: {'; '.join(self._coverage.values())}."
            )

    @property
    def not_reached(self) -> Iterator[str]:
        """A sentence for each thing that the skipped passes might have run."""
        yield from self._gaps
        for branch in self.rewriter.branches:
            if branch.is_doubted and branch.unseen:
                what = "The branch" if True in branch.unseen else "The `else` of"
                place = self._places.name(branch.file, branch.line)
                yield f"{what} `if {branch.text[:_LONGEST_QUOTE]}` ({place})."

    def _steer(self, site: LoopSite, items: Any, tests: tuple[ItemTest, ...]) -> Iterator[Any]:
        """Yield each item until the loop only repeats itself, and then those still worth a pass.

        `item` is deleted before the next is fetched, or its tensors would count as alive.
        """
        progress = self._progress
        is_familiar = self._optimizers_at_cut.get(site) == progress.optimizers
        loop = _Loop(site, tests, LoopActivity(progress, is_familiar))
        outer_pass = progress.current_pass
        iterator = itertools.repeat(None) if items is _WHILE else iter(items)
        self._running.append(loop)
        try:
            while True:
                batches_before = progress.now.batches
                progress.current_pass = object()
                # The item comes first, since a device loader ends the last step when it is asked.
                item = next(iterator, _END)
                if item is _END:
                    loop.is_whole = True
                    return
                if loop.activity.has_shown_enough():
                    break
                self._on_turn(loop.activity.has_worked)
                loop.traced += 1
                yield item
                del item
            is_over_a_loader = progress.now.batches > batches_before
            rest = itertools.chain([item], iterator)
            del item
            for item in self._cut(loop, rest, items, is_over_a_loader):
                self._on_turn(loop.activity.has_worked)
                progress.current_pass = object()
                loop.traced += 1
                yield item
        finally:
            progress.current_pass = outer_pass
            self._running.remove(loop)
            if loop.met:
                self._doubt_branches(loop)

    def _cut(
        self, loop: _Loop, rest: Iterator[Any], items: Any, is_over_a_loader: bool
    ) -> Iterator[Any]:
        """Yield the items that are still worth a pass, and then record what was left out."""
        progress, site, activity = self._progress, loop.site, loop.activity
        # These are read first, since the passes that follow would change them.
        last_step = progress.latest
        kept_per_pass = activity.bytes_kept_per_pass
        is_outer = activity.is_outer
        is_new = site not in self._optimizers_at_cut or activity.has_met_novelty
        self._on_cut()
        yield from self._force_periodic_branches(loop, rest)
        length = 0  # unless it is known
        if items is not _WHILE:
            length = operator.length_hint(items)
            if self.explores and site.uses_item and is_new and not is_over_a_loader:
                yield from self._skim(loop, rest, _spread(length, is_outer), BatchShapes())
            elif loop.item_branches or not length:
                yield from self._skim(loop, rest, picks=set(), seen=None)
        self._optimizers_at_cut[site] = progress.optimizers
        progress.now.cuts += 1
        passes_left = loop.skipped if loop.is_whole else max(0, length - loop.traced)
        piles_up = False
        if kept_per_pass and last_step and not is_outer:
            last_step.pile_up(kept_per_pass * passes_left)
            piles_up = True
        self._report_cut(loop, passes_left, piles_up)

    def _force_periodic_branches(self, loop: _Loop, rest: Iterator[Any]) -> Iterator[Any]:
        """Yield one item, in whose pass each periodic branch that no item decides is true."""
        by_item = {branch for each in self._running for branch, _ in each.site.foreseen}
        forced = {branch for branch in loop.periodic - by_item if True in branch.unseen}
        if not forced:
            return
        self._forced = forced
        try:
            yield from itertools.islice(rest, 1)
        finally:
            self._forced = set()

    def _report_cut(self, loop: _Loop, passes_left: int, piles_up: bool) -> None:
        """Word how much of a loop was traced, and what the cut may hide."""
        site = loop.site
        place = self._places.name(site.file, site.line)
        if passes_left:
            total = loop.traced + passes_left
            self._coverage.setdefault(site, f"{loop.traced} of {total:,} at {place}")
        elif not loop.is_whole:  # its length is not known
            self._coverage.setdefault(site, f"{loop.traced} at {place}")
            if piles_up:
                self._gaps.append(f"The end of the loop at {place}, which keeps more each pass.")
        if loop.activity.never_settled and not (site.uses_item and loop.is_whole):
            self._gaps.append(
                f"The later passes of the loop at {place}: after "
                f"{plural(loop.traced, 'time')} round, each still made a new graph."
            )
        if loop.activity.lacks_update:
            self._gaps.append(f"An optimizer step in the loop at {place}.")

    def _skim(
        self, loop: _Loop, rest: Iterator[Any], picks: set[int], seen: BatchShapes | None
    ) -> Iterator[Any]:
        """Look through the remaining items, and yield those at `picks` or with a new branch.

        `seen` collects the items' shapes. If they vary, as in a list of batches, the worst are
        yielded too.
        """
        progress = self._progress
        seconds = 0.0  # without the passes that are run
        for index in itertools.count(loop.traced):
            if seconds > _SKIM_SECONDS:
                break
            started = time.monotonic()
            before = replace(progress.now)
            progress.is_skimming = True
            try:
                item = next(rest, _END)
            finally:
                progress.is_skimming = False
            if item is _END:
                loop.is_whole = True
                break
            if seen is not None and progress.now == before:  # making the item did no traced work
                seen.add(item)
            is_wanted = loop.wants(item)
            seconds += time.monotonic() - started
            if is_wanted or index in picks:
                yield item
                if not is_wanted and progress.now.novelties > before.novelties:
                    self.found_more = True
            else:
                loop.skipped += 1
        if seen is not None and seen.varies:
            self.found_more = True
            seen.is_whole = loop.is_whole
            if loop.is_whole:
                seen.count = index  # with the items that came before the cut
            self._loaders.report(seen, self._places.name(loop.site.file, loop.site.line))
            yield from seen.worst

    def _doubt_branches(self, loop: _Loop) -> None:
        """Mark the branches that a skipped pass of this finished loop might have turned."""
        if loop.is_whole:
            for branch, is_exact, _ in loop.item_branches:
                if is_exact:  # every item was tested, and none leads there
                    branch.is_doubted = False
                    for outer in self._running:
                        outer.met.discard(branch)
                    loop.met.discard(branch)
        if loop.activity.has_worked and (loop.skipped or not loop.is_whole):
            for branch in loop.met:
                branch.is_doubted = True


def _spread(length: int, is_outer: bool) -> set[int]:
    """Return the indices of passes from all over a loop. A long inner loop gets only its last."""
    if length > _SPREAD and not is_outer:
        return {length - 1}
    return {round((length - 1) * part / (_SPREAD - 1)) for part in range(_SPREAD)}
