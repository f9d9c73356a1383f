"""The watch's live display, which shows the gauges and the chart.

They are two ordinary displays that are updated in place, so they need no widget and are saved with
the notebook.
"""

import base64
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from IPython.display import display, update_display

from xla_magics.base.display.chart_style import WIDTH
from xla_magics.base.display.html import Rendered
from xla_magics.watch.monitor import Monitor
from xla_magics.watch.timeline import Sample
from xla_magics.watch.views.chart import Chart
from xla_magics.watch.views.gauges import render_gauges

_DRAWING_CPU_SHARE = 0.025  # of one CPU: the most that drawing the chart may take
_MOST_SAVED_SECONDS = 0.1  # of CPU time that was not used for drawing
# New axes cost as much as ten ordinary drawings, and the chart must not stand still for that long.
_MOST_CHARGED_SECONDS = 3 * _DRAWING_CPU_SHARE
_GAUGES_WINDOW_SECONDS = 120
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class _Displays(NamedTuple):
    """A choice among the two displays."""

    gauges: bool
    chart: bool


_BOTH = _Displays(gauges=True, chart=True)


class LiveView:
    """Keeps the gauges and the chart up to date, in every cell that shows them."""

    def __init__(self, monitor: Monitor, window: float | None) -> None:
        self._monitor = monitor
        self.window = window  # the most seconds that the chart shows
        self._chart = Chart()
        self._image = b""
        self._gauges = Rendered("", "")
        self._widgets: list[Any] = []  # for the gauges and for the chart
        self._lock = threading.Lock()
        self._id = uuid.uuid4().hex
        self._last_drawn: Sample | None = None
        self._allowance = 0.0  # the CPU seconds that drawing may take; they accrue over time
        self._allowance_time = time.monotonic()

    def show(self, as_widget: bool = False) -> None:
        """Display the watch in the running cell. Earlier cells that show it are still updated."""
        with self._lock:
            if as_widget and not self._widgets:
                import ipywidgets

                image = ipywidgets.Image(format="png", width=WIDTH, layout={"max_width": "100%"})
                self._widgets = [ipywidgets.HTML(), image]
            self._render(at_once=True)
            self._send(display)

    def refresh(self) -> None:
        """Update whichever display has changed. The monitor's thread calls this after a sample."""
        with self._lock:
            changed = self._render(at_once=False)
            if not self._widgets:
                self._send(update_display, changed)

    def save_still(self) -> None:
        """Update both displays at once, so that the saved notebook has the latest picture.

        This is called at the end of a cell, because papermill and nbconvert ignore what comes
        between cells.
        """
        with self._lock:
            self._render(at_once=True)
            self._send(update_display)

    def close(self) -> None:
        """Leave a still picture in place of the live one, and close any widgets."""
        widgets = self._widgets
        self._widgets = []
        self.save_still()
        for widget in widgets:
            # A widget's layout and style are widgets too, and are not closed with it.
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part:
                    part.close()

    def _render(self, at_once: bool) -> _Displays:
        """Bring the gauges and the chart up to date, and return which of them have changed.

        Unless it is wanted `at_once`, the chart waits until there is CPU time to spare for it.
        """
        samples = self._monitor.timeline.samples(self.window)
        earlier_gauges = self._gauges
        self._gauges = current_gauges(self._monitor)
        self._top_up_allowance()
        redraws = samples[-1] is not self._last_drawn and (at_once or self._allowance > 0)
        if redraws:
            self._draw_chart(samples)
        for widget, value in zip(self._widgets, (self._gauges.html, self._image), strict=False):
            widget.value = value
        return _Displays(gauges=self._gauges != earlier_gauges, chart=redraws)

    def _top_up_allowance(self) -> None:
        now = time.monotonic()
        earned = (now - self._allowance_time) * _DRAWING_CPU_SHARE
        self._allowance = min(_MOST_SAVED_SECONDS, self._allowance + earned)
        self._allowance_time = now

    def _draw_chart(self, samples: list[Sample]) -> None:
        """Draw the chart, and charge its CPU time to the allowance."""
        started = time.thread_time()
        self._image = self._chart.draw(
            samples, self.window, self._monitor.temporaries, self._monitor.timeline.curves()
        )
        self._last_drawn = samples[-1]
        self._allowance -= min(time.thread_time() - started, _MOST_CHARGED_SECONDS)

    def _send(self, publish: Callable[..., object], wanted: _Displays = _BOTH) -> None:
        """Send the wanted displays through `publish`: IPython's `display` or `update_display`."""
        bundles: list[dict[str, Any]] = [
            {"text/plain": self._gauges.text, "text/html": self._gauges.html},
            {"text/plain": "Memory over time", "image/png": base64.b64encode(self._image).decode()},
        ]
        for bundle, widget in zip(bundles, self._widgets, strict=False):
            bundle[_WIDGET_MIME_TYPE] = {
                "model_id": widget.model_id,
                "version_major": 2,
                "version_minor": 0,
            }
        # Without its size, the page jumps each time the image is replaced.
        size = {"image/png": {"width": WIDTH, "height": self._chart.height}}
        for number, bundle in enumerate(bundles):
            if wanted[number]:
                publish(bundle, raw=True, metadata=size, display_id=f"{self._id}-{number}")


def current_gauges(monitor: Monitor) -> Rendered:
    """Return the gauges for what the monitor knows at this moment."""
    remarks = [monitor.problem] if monitor.problem else []
    samples = monitor.timeline.samples(window=_GAUGES_WINDOW_SECONDS)
    return render_gauges(
        samples,
        known=monitor.temporaries,
        findings=monitor.findings,
        remarks=remarks,
        why_no_readings=monitor.why_no_readings(),
        values=monitor.timeline.latest_values(),
    )
