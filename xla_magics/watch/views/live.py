"""The live watch: two ordinary displays that are updated, so they need no widget and get saved."""

import base64
import threading
import time
import uuid
from typing import Any

from IPython.display import display, update_display

from xla_magics.base.display.chart_style import WIDTH
from xla_magics.base.display.html import Rendered
from xla_magics.watch.monitor import Monitor
from xla_magics.watch.timeline import Sample
from xla_magics.watch.views.chart import Chart
from xla_magics.watch.views.gauges import render_gauges

_DRAWING_CPU_SHARE = 0.025
_WIDGET = "application/vnd.jupyter.widget-view+json"


class LiveView:
    def __init__(self, monitor: Monitor, window: float | None) -> None:
        self._monitor, self.window = monitor, window
        self._chart, self._image = Chart(), b""
        self._gauges = Rendered("", "")
        self._widgets: list[Any] = []  # for the gauges and for the chart
        self._lock = threading.Lock()
        self._id = uuid.uuid4().hex
        self._drawn: Sample | None = None
        self._budget, self._budget_time = 0.0, time.monotonic()

    def show(self, as_widget: bool = False) -> None:
        """Every cell that shows it is updated."""
        with self._lock:
            if as_widget and not self._widgets:
                import ipywidgets

                image = ipywidgets.Image(format="png", width=WIDTH, layout={"max_width": "100%"})
                self._widgets = [ipywidgets.HTML(), image]
            self._render(at_once=True)
            self._send(display)

    def refresh(self) -> None:
        """On the sampler's thread."""
        with self._lock:
            changed = self._render(at_once=False)
            if not self._widgets:
                self._send(update_display, changed)

    def save_still(self) -> None:
        """After a cell: papermill and nbconvert ignore what comes between cells."""
        with self._lock:
            self._render(at_once=True)
            self._send(update_display)

    def close(self) -> None:
        widgets, self._widgets = self._widgets, []
        self.save_still()
        for widget in widgets:
            for part in filter(None, (widget.layout, getattr(widget, "style", None), widget)):
                part.close()

    def _render(self, at_once: bool) -> tuple[bool, bool]:
        """Returns whether the gauges and the chart have changed."""
        before, samples = (self._gauges, self._drawn), self._monitor.timeline.samples(self.window)
        self._gauges, now = current_gauges(self._monitor), time.monotonic()
        earned = (now - self._budget_time) * _DRAWING_CPU_SHARE
        self._budget, self._budget_time = min(0.1, self._budget + earned), now
        if samples[-1] is not self._drawn and (at_once or self._budget > 0):
            started = time.thread_time()
            self._image = self._chart.draw(
                samples, self.window, self._monitor.temporaries, self._monitor.timeline.curves()
            )
            self._drawn = samples[-1]
            # New axes cost ten frames, and the chart must not stand still for that long.
            self._budget -= min(time.thread_time() - started, 3 * _DRAWING_CPU_SHARE)
        for widget, value in zip(self._widgets, (self._gauges.html, self._image), strict=False):
            widget.value = value
        return self._gauges != before[0], self._drawn is not before[1]

    def _send(self, publish: Any, wanted: tuple[bool, bool] = (True, True)) -> None:
        bundles: list[dict[str, Any]] = [
            {"text/plain": self._gauges.text, "text/html": self._gauges.html},
            {"text/plain": "Memory over time", "image/png": base64.b64encode(self._image).decode()},
        ]
        for bundle, widget in zip(bundles, self._widgets, strict=False):
            bundle[_WIDGET] = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
        size = {"image/png": {"width": WIDTH, "height": self._chart.height}}  # or the page jumps
        for number, bundle in enumerate(bundles):
            if wanted[number]:
                publish(bundle, raw=True, metadata=size, display_id=f"{self._id}-{number}")


def current_gauges(monitor: Monitor) -> Rendered:
    remarks = [monitor.problem] if monitor.problem else []
    samples = monitor.timeline.samples(window=120)
    return render_gauges(
        samples,
        monitor.temporaries,
        monitor.findings,
        remarks,
        monitor.why_no_readings(),
        monitor.timeline.latest_values(),
    )
