"""From libtpu's metrics service: the duty cycle, and the HBM of processes that are not ours."""

import os
import statistics
from collections.abc import Sequence
from typing import Any

from xla_magics.training.events import DeviceMemory

_DEFAULT_PORT = "8431"
_USED, _TOTAL = "tpu.runtime.hbm.memory.usage.bytes", "tpu.runtime.hbm.memory.total.bytes"
_DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
_TIMEOUT_SECONDS = 0.3


def libtpu_addresses() -> list[str]:
    ports = os.environ.get("TPU_RUNTIME_METRICS_PORTS") or _DEFAULT_PORT
    return [f"localhost:{port.strip()}" for port in ports.split(",")]


class MetricsService:
    """tpu-info's own helper has no deadline and asserts on a partial answer, so use its stub.

    Raises ImportError without tpu-info.
    """

    def __init__(self, addresses: Sequence[str]) -> None:
        import grpc
        from tpu_info.proto import tpu_metric_service_pb2, tpu_metric_service_pb2_grpc

        self._request, self._error = tpu_metric_service_pb2.MetricRequest, grpc.RpcError
        options = [("grpc.max_reconnect_backoff_ms", 2000), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.local_channel_credentials()
        self._channels = [grpc.secure_channel(a, credentials, options) for a in addresses]
        self._stubs = list(
            map(tpu_metric_service_pb2_grpc.RuntimeMetricServiceStub, self._channels)
        )

    def read(self) -> dict[int, DeviceMemory]:
        readings = {}
        for stub in self._stubs:
            used = self._ask(stub, _USED)
            totals = self._ask(stub, _TOTAL) if used else {}
            for device, size in used.items():
                readings[device] = DeviceMemory(size, None, totals.get(device), "measured")
        return readings

    def duty_percent(self) -> float | None:
        chips: dict[int, float] = {}
        for stub in self._stubs:
            chips |= self._ask(stub, _DUTY, "as_double")
        return statistics.fmean(chips.values()) if chips else None

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _ask(self, stub: Any, name: str, kind: str = "as_int") -> dict[int, Any]:
        try:
            reply = stub.GetRuntimeMetric(self._request(metric_name=name), timeout=_TIMEOUT_SECONDS)
        except self._error:  # nothing holds the TPU just now
            return {}
        return {m.attribute.value.int_attr: getattr(m.gauge, kind) for m in reply.metric.metrics}
