"""Device memory, from whoever holds the devices."""

import contextlib
import threading

from xla_magics import xla
from xla_magics.base import hardware
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.metrics_service import MetricsService, libtpu_addresses


class Devices:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._service: MetricsService | None = None
        self._own: dict[int, DeviceMemory] = {}
        if hardware.attached_tpu():
            with contextlib.suppress(ImportError):
                self._service = MetricsService(libtpu_addresses())

    def read(self, newer_than: float) -> dict[int, DeviceMemory]:
        layout = self._pool.layout
        readings = self._pool.read_memory(newer_than) if layout else self._in_kernel()
        if not readings and self._service and (layout is None or layout.spmd):
            return self._service.read()
        return readings

    def why_no_readings(self) -> str | None:
        """Where the cores run, and cannot give any."""
        layout = self._pool.layout
        if not (layout and layout.tpu and layout.spmd):
            return None
        service = (
            "libtpu's metrics service does not answer"
            if self._service
            else "libtpu's own need tpu-info. Install it, then stop and start the watch"
        )
        return f"No HBM readings: torch_xla gives none under --spmd, and {service}."

    def duty_percent(self) -> float | None:
        return self._service.duty_percent() if self._service else None

    def close(self) -> None:
        if self._service:
            self._service.close()

    def _in_kernel(self) -> dict[int, DeviceMemory]:
        if not xla.is_started():  # asking for a reading would start it
            return {}
        # On the main thread, no cell is using the tensors.
        readings = xla.read_own_memory(threading.current_thread() is threading.main_thread())
        self._own = self._own if readings is None else readings
        return self._own
