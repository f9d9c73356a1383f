"""What `%tpu_fit` shows while it works: each result as it comes, and what is under way."""

from IPython.display import DisplayHandle, display

from xla_magics.base.display.html import Rendered, render
from xla_magics.fit.result import FitResult
from xla_magics.fit.run import FitProgress
from xla_magics.fit.views.report import fit_html, fit_text
from xla_magics.fit.views.table import COLOURS, make_table, need_in_words, verdict_of


class ProgressDisplay:
    """Shows a fit's progress in one display, which its result then replaces.

    A terminal cannot update a display, so it gets a line for each candidate instead.
    """

    def __init__(self, updates_in_place: bool) -> None:
        self._updates_in_place = updates_in_place
        self._handle: DisplayHandle | None = None
        self._latest: FitProgress | None = None
        self._shown: object = None
        self._estimate = _render_estimate(None)

    def show(self, progress: FitProgress) -> None:
        earlier = self._latest
        self._latest = progress
        if not self._updates_in_place:
            _print_news(progress, earlier)
            return
        if earlier is None or progress.estimate is not earlier.estimate:
            self._estimate = _render_estimate(progress.estimate)
        self._replace(_render(progress, self._estimate, working=True))

    def close(self, result: FitResult | None) -> None:
        """Show the result. With none, keep what was judged before the stop or the error."""
        if result is not None:
            self._replace(result)
        elif self._handle is not None and self._latest is not None:
            self._replace(_render(self._latest, self._estimate, working=False))

    def _replace(self, content: Rendered | FitResult) -> None:
        """Put this in the display, which the first call makes."""
        if self._handle is None:
            self._handle = display(content, display_id=self._updates_in_place or None)
        elif content != self._shown:
            self._handle.update(content)
        self._shown = content


def _print_news(progress: FitProgress, earlier: FitProgress | None) -> None:
    """Print a line for each thing that has happened since the earlier report."""
    if earlier is None:
        print(_title(progress), flush=True)
    already_printed = len(earlier.finished) if earlier else 0
    for candidate in progress.finished[already_printed:]:
        need = f"{need_in_words(candidate)} (estimate)" if candidate.needed_bytes else ""
        print(f"  {candidate.label}: {verdict_of(candidate)}  {need}", flush=True)
    if progress.estimate and earlier and not earlier.estimate:
        print(_title(progress), flush=True)


def _title(progress: FitProgress) -> str:
    if progress.estimate:
        return "The compiler is confirming this. The stop button keeps the estimate."
    return f"Sizing the cell for a {progress.request.target.name}. No step is executed."


def _render(progress: FitProgress, estimate: Rendered, working: bool) -> Rendered:
    """Return the estimate or the candidates so far, and while `working`, what is under way."""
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
    """Return the report of an estimate that awaits the compiler, or an empty one for None."""
    return Rendered(f"{fit_text(result)}\n", fit_html(result)) if result else Rendered("", "")
