"""What `%tpu_fit` shows while it works: each result as it comes, and what is under way."""

from typing import Any

from IPython.display import display

from xla_magics.fit.result import FitResult
from xla_magics.fit.run import FitProgress
from xla_magics.views.fit_table import COLOURS, make_table, need_in_words, verdict_of
from xla_magics.views.html import Rendered, render


class ProgressDisplay:
    """One display that the result replaces. A terminal gets a line per result instead."""

    def __init__(self, updates_in_place: bool) -> None:
        self._updates_in_place = updates_in_place
        self._handle: Any = None
        self._latest: FitProgress | None = None
        self._shown: object = None

    def show(self, progress: FitProgress) -> None:
        earlier, self._latest = self._latest, progress
        if self._updates_in_place:
            self._replace(_render(progress, working=True))
            return
        if earlier is None:
            print(_title(progress), flush=True)
        for candidate in progress.finished[len(earlier.finished) if earlier else 0 :]:
            verdict = f"{verdict_of(candidate)}  {need_in_words(candidate)}"
            print(f"  {candidate.label}: {verdict}", flush=True)

    def close(self, result: FitResult | None) -> None:
        """With no result, what was judged before the stop or the error stays."""
        if result is not None:
            self._replace(result)
        elif self._handle is not None and self._latest is not None:
            self._replace(_render(self._latest, working=False))

    def _replace(self, content: Rendered | FitResult) -> None:
        if self._handle is None:
            self._handle = display(content, display_id=self._updates_in_place or None)
        elif content != self._shown:
            self._handle.update(content)
        self._shown = content


def _title(progress: FitProgress) -> str:
    return f"Asking the compiler for a {progress.request.target.name}. No step is executed."


def _render(progress: FitProgress, working: bool) -> Rendered:
    batch = progress.request.batch
    table = None
    if progress.finished:
        table = make_table(progress.finished, batch.spelling if batch else None, final=False)
    lines = []
    if working:
        lines.append(_title(progress))
        lines += [
            f"{stage.capitalize()} {what}: {seconds:.0f} s"
            for what, stage, seconds in progress.running
        ]
    text = "\n".join([*(table.lines() if table else []), *lines])
    return Rendered(text, render("fit_progress.html", table=table, lines=lines, colours=COLOURS))
