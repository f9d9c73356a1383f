"""Device memory, from whoever holds the devices."""

import contextlib
import sys
import threading

from xla_magics.cores.pool import Pool
from xla_magics.events import DeviceMemory
from xla_magics.runtime import hardware
from xla_magics.watch.metrics_service import MetricsService, libtpu_addresses


class Devices:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._service: MetricsService | None = None
        self._counted: dict[int, DeviceMemory] = {}
        self._has_tpu = hardware.attached_tpu() is not None
        if self._has_tpu:
            with contextlib.suppress(ImportError):
                self._service = MetricsService(libtpu_addresses())

    def read(self, newer_than: float) -> dict[int, DeviceMemory]:
        layout = self._pool.layout
        readings = self._pool.readings(newer_than) if layout else self._in_kernel()
        if not readings and self._service and (layout is None or layout.spmd):
            return self._service.read()
        return readings

    def close(self) -> None:
        if self._service:
            self._service.close()

    def _in_kernel(self) -> dict[int, DeviceMemory]:
        if not hardware.kernel_runtime_started():  # asking for a reading would start it
            return {}
        from xla_magics.runtime import memory

        if sys.modules["torch_xla"].runtime.device_type() == "TPU":
            return memory.measure_own_devices()
        if threading.current_thread() is threading.main_thread():  # so no cell is using them
            self._counted = memory.count_own_devices()
        return self._counted
