"""The live widget, and the still copy of it that a saved notebook keeps."""

import base64
import threading
import time
import uuid
from typing import Any

import ipywidgets
from IPython.display import display, update_display

from xla_magics.views.chart import Chart
from xla_magics.views.gauges import render_gauges
from xla_magics.views.html import Rendered
from xla_magics.watch.monitor import Monitor
from xla_magics.watch.timeline import Sample

_DRAWING_CPU_SHARE = 0.025
_WIDGET = "application/vnd.jupyter.widget-view+json"
_WIDGET_VERSION = {"version_major": 2, "version_minor": 0}


class LiveView:
    """The sampler's thread only sets traits: an Output widget would take other cells' prints."""

    def __init__(self, monitor: Monitor, window: float | None) -> None:
        self._monitor, self.window = monitor, window
        self._chart = Chart()
        self._gauges = ipywidgets.HTML()
        self._image = ipywidgets.Image(format="png", layout={"max_width": "100%", "width": "900px"})
        self._box = ipywidgets.VBox([self._gauges, self._image])
        self._lock = threading.Lock()
        self._display_ids: list[str] = []
        self._text = ""
        self._drawn: Sample | None = None
        self._saved: Sample | None = None
        self._budget, self._budget_time = 0.0, time.monotonic()

    def show(self) -> None:
        """Each cell that shows it gets a view of the same widget."""
        self.refresh(at_once=True)
        self._display_ids = [*self._display_ids[-3:], uuid.uuid4().hex]
        display(self._bundle(live=True), raw=True, display_id=self._display_ids[-1])

    def refresh(self, at_once: bool = False) -> None:
        with self._lock:
            samples = self._monitor.timeline.samples(self.window)
            gauges = current_gauges(self._monitor)
            self._gauges.value, self._text = gauges.html, gauges.text
            now = time.monotonic()
            earned = (now - self._budget_time) * _DRAWING_CPU_SHARE
            self._budget, self._budget_time = min(0.1, self._budget + earned), now
            if samples[-1] is not self._drawn and (at_once or self._budget > 0):
                started = time.thread_time()
                self._image.value = self._chart.draw(
                    samples, self.window, self._monitor.temporaries
                )
                self._drawn = samples[-1]
                # New axes cost ten frames, and the chart must not stand still for that long.
                self._budget -= min(time.thread_time() - started, 3 * _DRAWING_CPU_SHARE)

    def save_still(self) -> None:
        """After a cell, while papermill and nbconvert are still listening."""
        self.refresh(at_once=True)
        if self._saved is not self._drawn:
            self._saved = self._drawn
            self._update(live=True)

    def close(self) -> None:
        self.refresh(at_once=True)
        self._update(live=False)
        for widget in (self._box, self._gauges, self._image):
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part is not None:
                    part.close()

    def _update(self, live: bool) -> None:
        for display_id in self._display_ids:
            update_display(self._bundle(live), raw=True, display_id=display_id)

    def _bundle(self, live: bool) -> dict[str, Any]:
        bundle: dict[str, Any] = {
            "text/plain": self._text,
            "image/png": base64.b64encode(self._image.value).decode(),
        }
        if live:
            bundle[_WIDGET] = {"model_id": self._box.model_id, **_WIDGET_VERSION}
        return bundle


def current_gauges(monitor: Monitor) -> Rendered:
    remarks = [monitor.problem] if monitor.problem else []
    samples = monitor.timeline.samples(window=120)
    return render_gauges(samples, monitor.temporaries, monitor.findings, remarks)
