"""A client of libtpu's metrics service, for the duty cycle and for HBM that no core reports."""

import os
import statistics
from collections.abc import Sequence
from typing import Any

from xla_magics.training.events import DeviceMemory

_DEFAULT_PORT = "8431"
_USED = "tpu.runtime.hbm.memory.usage.bytes"
_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
_DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
_TIMEOUT_SECONDS = 0.3


def libtpu_addresses() -> list[str]:
    """Return the addresses on this machine at which libtpu serves its metrics."""
    ports = os.environ.get("TPU_RUNTIME_METRICS_PORTS") or _DEFAULT_PORT
    return [f"localhost:{port.strip()}" for port in ports.split(",")]


class MetricsService:
    """Asks libtpu for its metrics over gRPC. Making one raises ImportError without tpu-info.

    It uses tpu-info's generated stub, because tpu-info's own helper has no deadline and asserts on
    a partial answer.
    """

    def __init__(self, addresses: Sequence[str]) -> None:
        import grpc
        from tpu_info.proto import tpu_metric_service_pb2, tpu_metric_service_pb2_grpc

        self._request_class = tpu_metric_service_pb2.MetricRequest
        self._rpc_error = grpc.RpcError
        options = [("grpc.max_reconnect_backoff_ms", 2000), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.local_channel_credentials()
        self._channels = [
            grpc.secure_channel(address, credentials, options) for address in addresses
        ]
        self._stubs = [
            tpu_metric_service_pb2_grpc.RuntimeMetricServiceStub(channel)
            for channel in self._channels
        ]

    def read(self) -> dict[int, DeviceMemory]:
        """Return the HBM of each device that the service knows, by the device's number."""
        readings = {}
        for stub in self._stubs:
            used = self._ask(stub, _USED)
            totals = self._ask(stub, _TOTAL) if used else {}
            for device, size in used.items():
                readings[device] = DeviceMemory(
                    used=size, peak=None, limit=totals.get(device), source="measured"
                )
        return readings

    def duty_percent(self) -> float | None:
        """Return the mean share of the time that the chips were busy, or None with no answer."""
        chips: dict[int, float] = {}
        for stub in self._stubs:
            chips |= self._ask(stub, _DUTY, "as_double")
        return statistics.fmean(chips.values()) if chips else None

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _ask(self, stub: Any, metric_name: str, gauge_field: str = "as_int") -> dict[int, Any]:
        """Return one metric's value for each device, or nothing if the service does not answer."""
        request = self._request_class(metric_name=metric_name)
        try:
            reply = stub.GetRuntimeMetric(request, timeout=_TIMEOUT_SECONDS)
        except self._rpc_error:  # as is usual while no process holds the TPU
            return {}
        return {
            metric.attribute.value.int_attr: getattr(metric.gauge, gauge_field)
            for metric in reply.metric.metrics
        }
