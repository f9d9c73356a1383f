"""What `%tpu_fit` shows while it works: each result as it comes, and what is under way."""

from typing import Any

from IPython.display import display

from xla_magics.base.display.html import Rendered, render
from xla_magics.fit.result import FitResult
from xla_magics.fit.run import FitProgress
from xla_magics.fit.views.report import fit_html, fit_text
from xla_magics.fit.views.table import COLOURS, make_table, need_in_words, verdict_of


class ProgressDisplay:
    """One display that the result replaces. A terminal gets a line per result instead."""

    def __init__(self, updates_in_place: bool) -> None:
        self._updates_in_place = updates_in_place
        self._handle: Any = None
        self._latest: FitProgress | None = None
        self._shown: object = None
        self._estimate = _render_estimate(None)

    def show(self, progress: FitProgress) -> None:
        earlier, self._latest = self._latest, progress
        if self._updates_in_place:
            if earlier is None or progress.estimate is not earlier.estimate:
                self._estimate = _render_estimate(progress.estimate)
            self._replace(_render(progress, self._estimate, working=True))
            return
        if earlier is None:
            print(_title(progress), flush=True)
        for candidate in progress.finished[len(earlier.finished) if earlier else 0 :]:
            need = f"{need_in_words(candidate)} (estimate)" if candidate.needed_bytes else ""
            verdict = f"{verdict_of(candidate)}  {need}"
            print(f"  {candidate.label}: {verdict}", flush=True)
        if progress.estimate and earlier and not earlier.estimate:
            print(_title(progress), flush=True)

    def close(self, result: FitResult | None) -> None:
        """With no result, what was judged before the stop or the error stays."""
        if result is not None:
            self._replace(result)
        elif self._handle is not None and self._latest is not None:
            self._replace(_render(self._latest, self._estimate, working=False))

    def _replace(self, content: Rendered | FitResult) -> None:
        if self._handle is None:
            self._handle = display(content, display_id=self._updates_in_place or None)
        elif content != self._shown:
            self._handle.update(content)
        self._shown = content


def _title(progress: FitProgress) -> str:
    if progress.estimate:
        return "The compiler is confirming this. The stop button keeps the estimate."
    return f"Sizing the cell for a {progress.request.target.name}. No step is executed."


def _render(progress: FitProgress, estimate: Rendered, working: bool) -> Rendered:
    batch = progress.request.batch
    table = None
    if progress.finished and not progress.estimate:
        table = make_table(progress.finished, batch.spelling if batch else None, final=False)
    lines = []
    if working:
        lines.append(_title(progress))
        lines += [
            f"{stage.capitalize()} {what}: {seconds:.0f} s"
            for what, stage, seconds in progress.running
        ]
    text = "\n".join([*(table.lines() if table else []), *lines])
    html = render("fit/views/fit_progress.html", table=table, lines=lines, colours=COLOURS)
    return Rendered(estimate.text + text, estimate.html + html)


def _render_estimate(result: FitResult | None) -> Rendered:
    return Rendered(f"{fit_text(result)}\n", fit_html(result)) if result else Rendered("", "")
