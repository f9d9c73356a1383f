"""The `%hbm_watch` magic. Its views are imported on first use, since they bring matplotlib."""

import os
import sys
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import Image, display

from xla_magics import xla
from xla_magics.base.figures import plural
from xla_magics.cluster.kernel.interrupts import counting_presses
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.magics.arguments import parse_line, positive_number, unquoted
from xla_magics.notebook.session import Session
from xla_magics.watch.log import SampleLog, read_log, write_csv
from xla_magics.watch.timeline import Timeline, host_warning

if TYPE_CHECKING:
    from xla_magics.watch.views.live import LiveView

_SHORTEST_INTERVAL = 0.1  # seconds
_WARNING_WINDOW = 60  # the seconds of samples that a warning about host RAM is judged from


@magics_class
class WatchMagics(Magics):
    """The magic that starts, stops, saves and replays the watch, and owns its live view."""

    def __init__(self, shell: InteractiveShell, session: Session) -> None:
        super().__init__(shell)
        self._session = session
        self._monitor = session.monitor
        self._has_front_end = hasattr(shell, "kernel")
        self._view: LiveView | None = None
        self._seen_run = session.last_run

    @no_var_expand
    @magic_arguments()
    @argument("action", nargs="?", choices=("stop", "save", "show"))
    @argument("file", nargs="?", help="for save, a .csv or .png; for show, a log")
    @argument(
        "--interval", type=positive_number, metavar="SECONDS", help="between samples; default 1"
    )
    @argument(
        "--window",
        type=positive_number,
        metavar="SECONDS",
        help="how far back to draw; default all",
    )
    @argument("--log", metavar="FILE", help="append each sample, to outlive a killed kernel")
    @argument("--widget", action="store_true", help="use ipywidgets, which outlive a page reload")
    @line_magic
    def hbm_watch(self, line: str) -> None:
        """Plot each core's memory and the host's RAM, live.

        Examples::

            %hbm_watch --interval 2 --log memory.jsonl
            %hbm_watch save memory.png
            %hbm_watch stop
            %hbm_watch show memory.jsonl
        """
        args = parse_line(self.hbm_watch, line)
        if (args.action in ("save", "show")) != bool(args.file):
            raise UsageError("`save` and `show` each take one file: %hbm_watch save memory.csv")
        if args.action and (args.log or args.interval):
            raise UsageError(f"--log and --interval start a watch; `{args.action}` takes neither.")
        if args.interval and args.interval < _SHORTEST_INTERVAL:
            raise UsageError(f"--interval is at least {_SHORTEST_INTERVAL} seconds.")
        path = os.path.expanduser(unquoted(args.file or args.log or ""))
        try:
            if args.action == "stop":
                is_running = self._monitor.is_running
                print("The watch is stopped." if is_running else "No watch is running.")
                with counting_presses():
                    self.stop()
            elif args.action == "save":
                self._save(path, args.window)
            elif args.action == "show":
                self._show_log(path, args.window)
            else:
                with counting_presses():  # an interrupt would leave a watch that cannot be stopped
                    self._start(args.interval, args.window, path, args.widget)
        except OSError as error:
            raise XlaMagicsError(f"Cannot use {path}: {error.strerror}.") from None

    def after_cell(self, _result: object) -> None:
        """Bring a running watch up to date with the cell. This is a `post_run_cell` hook."""
        if not self._monitor.is_running:
            return
        ran_cores = self._session.last_run is not self._seen_run
        self._seen_run = self._session.last_run
        if ran_cores or xla.is_started():
            self._monitor.sample()
        if self._view:
            self._view.save_still()
        elif ran_cores:
            self._print_gauges()
        if ran_cores:
            # The watch shows this warning too, but may have scrolled out of sight.
            recent = self._monitor.timeline.samples(window=_WARNING_WINDOW)
            if warning := host_warning(recent):
                print(warning, file=sys.stderr)

    def stop(self) -> None:
        """Stop sampling, and close the live view."""
        self._monitor.stop()
        if self._view:
            self._view.close()
        self._view = None

    def _start(self, interval: float | None, window: float | None, log: str, widget: bool) -> None:
        monitor = self._monitor
        self._seen_run = self._session.last_run
        monitor.start(interval, SampleLog(log) if log else None)
        if not self._has_front_end:
            self._print_gauges()
            return
        from xla_magics.watch.views.live import LiveView

        self._view = self._view or LiveView(monitor, window)
        self._view.window = window or self._view.window
        self._view.show(widget)
        monitor.after_each_sample(self._view.refresh)

    def _print_gauges(self) -> None:
        from xla_magics.watch.views.live import current_gauges

        print(current_gauges(self._monitor).text)

    def _save(self, path: str, window: float | None) -> None:
        suffix = os.path.splitext(path)[1].lower()
        if suffix not in (".csv", ".png"):
            raise UsageError(f"`save` writes a .csv or a .png, and {path} is neither.")
        if not (samples := self._monitor.timeline.samples(window)):
            raise XlaMagicsError("There are no samples to save: start %hbm_watch first.")
        if suffix == ".csv":
            write_csv(samples, path)
        else:
            from xla_magics.watch.views.chart import Chart

            image = Chart().draw(
                samples, window, self._monitor.temporaries, self._monitor.timeline.curves()
            )
            with open(path, "wb") as file:
                file.write(image)
        print(f"Saved {plural(len(samples), 'sample')} to {path}.")

    def _show_log(self, path: str, window: float | None) -> None:
        from xla_magics.base.display.chart_style import WIDTH
        from xla_magics.watch.views.chart import Chart
        from xla_magics.watch.views.gauges import render_gauges

        timeline = Timeline()
        samples = read_log(path, timeline)
        if not samples:
            raise XlaMagicsError(f"{path} holds no samples.")
        if window is not None:
            start = samples[-1].time - window
            samples = [sample for sample in samples if sample.time >= start]
        print(f"A replay of {path}: {plural(len(samples), 'sample')}. The bars show the last one.")
        display(render_gauges(samples, values=timeline.latest_values()))
        if self._has_front_end:
            display(Image(Chart().draw(samples, window, curves=timeline.curves()), width=WIDTH))
