"""Reads the devices' memory from whichever process holds them."""

import threading

from xla_magics import xla
from xla_magics.base import hardware
from xla_magics.base.debug_log import Suppressed
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.metrics_service import MetricsService, libtpu_addresses


class Devices:
    """The source of the watch's readings: the cores, the kernel itself, or libtpu's service."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._service: MetricsService | None = None
        self._kernel_readings: dict[int, DeviceMemory] = {}
        if hardware.attached_tpu():
            with Suppressed(ImportError, doing="importing tpu-info, for libtpu's metrics"):
                self._service = MetricsService(libtpu_addresses())

    def read(self, newer_than: float) -> dict[int, DeviceMemory]:
        """Return each device's memory. A core's reading must be under `newer_than` seconds old.

        libtpu's service is the last resort, for a TPU that another process holds and for `--spmd`.
        """
        layout = self._pool.layout
        readings = self._pool.read_memory(newer_than) if layout else self._read_in_kernel()
        if not readings and self._service and (layout is None or layout.spmd):
            return self._service.read()
        return readings

    def why_no_readings(self) -> str | None:
        """Return why a TPU may give no readings under `--spmd`, or None in any other case."""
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

    def _read_in_kernel(self) -> dict[int, DeviceMemory]:
        """Return the memory of a device that the kernel itself uses, or else its last reading."""
        if not xla.is_started():  # asking for a reading would start it
            return {}
        # On the main thread, no cell is using the tensors.
        is_main_thread = threading.current_thread() is threading.main_thread()
        readings = xla.read_own_memory(is_main_thread)
        if readings is not None:
            self._kernel_readings = readings
        return self._kernel_readings
