"""Where the figures come from: cgroups, libtpu's metrics service, and the timeline."""

import concurrent.futures
import contextlib
import sys
from types import SimpleNamespace

import grpc
import pytest
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as service

from xla_magics.base import hardware, host_memory
from xla_magics.training.events import DeviceMemory
from xla_magics.watch import devices
from xla_magics.watch.metrics_service import MetricsService
from xla_magics.watch.monitor import Monitor
from xla_magics.watch.timeline import Sample, Timeline, host_warning
from xla_magics.watch.views.live import current_gauges

CGROUPS = {
    "v2": (
        "0::/pod/box",
        {
            "pod/box/memory.max": "max",
            "pod/memory.max": "1000",
            "pod/memory.current": "900",
            "pod/memory.stat": "anon 500\nshmem 100\nactive_file 100\ninactive_file 200",
        },
    ),
    "v1, seen from inside a container": (
        "5:cpu:/\n4:memory:/docker/abc",
        {
            "memory/memory.limit_in_bytes": "1000",
            "memory/memory.usage_in_bytes": "900",
            "memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200",
        },
    ),
    "none": ("0::/", {"memory.max": "max"}),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_host_ram_is_read_against_the_container_s_limit_without_cache(tmp_path, monkeypatch, name):
    own, files = CGROUPS[name]
    for path, text in {"own": own, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    if name == "none":
        assert host_memory.read_memory().limit == host_memory.psutil.virtual_memory().total
    else:
        assert host_memory.read_memory() == host_memory.HostMemory(600, 1000)


@contextlib.contextmanager
def metrics_server(used, totals):
    class Metrics(service.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            reply = messages.MetricResponse()
            for device, size in (used if "usage" in request.metric_name else totals).items():
                metric = reply.metric.metrics.add()
                metric.attribute.value.int_attr, metric.gauge.as_int = device, size
                if "dutycycle" in request.metric_name:
                    metric.gauge.as_double = 10.0 * device
            return reply

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    service.add_RuntimeMetricServiceServicer_to_server(Metrics(), server)
    port = server.add_secure_port("localhost:0", grpc.local_server_credentials())
    server.start()
    try:
        yield f"localhost:{port}"
    finally:
        server.stop(0).wait()


def test_the_metrics_service_merges_ports_and_a_missing_answer_is_a_gap():
    with metrics_server({0: 5, 1: 6}, {0: 16}) as first:
        with metrics_server({2: 7}, {2: 16}) as second:
            client = MetricsService([first, second])
            assert client.read() == {
                0: DeviceMemory(5, None, 16, "measured"),
                1: DeviceMemory(6, None, None, "measured"),
                2: DeviceMemory(7, None, 16, "measured"),
            }
            assert client.duty_percent() == 10
        assert list(client.read()) == [0, 1]
    assert (client.read(), client.duty_percent()) == ({}, None)
    client.close()


@pytest.mark.parametrize(
    ("used", "has_tpu_info", "caption"),
    [
        ({0: 5}, True, "HBM buffers in use (measured)"),
        ({}, True, "none under --spmd, and libtpu's metrics service does not answer"),
        ({0: 5}, False, "none under --spmd, and libtpu's own need tpu-info"),
    ],
)
def test_under_spmd_the_watch_has_readings_or_says_why(monkeypatch, used, has_tpu_info, caption):
    tpu = hardware.Tpu("v5e", 8)
    monkeypatch.setattr(hardware, "attached_tpu", lambda: tpu)
    if not has_tpu_info:
        monkeypatch.setitem(sys.modules, "tpu_info.proto", None)
    layout = hardware.choose_layout(tpu, None, spmd=True)
    monitor = Monitor(
        SimpleNamespace(layout=layout, group=None, pids=list, read_memory=lambda _: {})
    )
    with metrics_server(used, {}) as address:
        monkeypatch.setattr(devices, "libtpu_addresses", lambda: [address])
        monitor.start(None, None)
        monitor.sample()
        shown = current_gauges(monitor)
        monitor.stop()
    assert caption in shown.text.splitlines()[0] and "host RAM" in shown.text


def test_twelve_hours_take_bounded_memory_and_keep_their_peaks():
    timeline = Timeline()
    for second in range(12 * 3600):
        core = DeviceMemory(99 if second == 77 else 1, None, None, "rehearsal")
        events = ("oom",) * (second == 500)
        timeline.add(Sample(second, {0: core}, 88 if second == 901 else 2, 100, events=events))
    samples = timeline.samples()
    assert len(samples) <= 2400 and samples[0].time < 600
    assert max(sample.cores[0].used for sample in samples) == 99
    assert max(sample.host_used for sample in samples) == 88
    assert sum("oom" in sample.events for sample in samples) == 1


@pytest.mark.parametrize(
    ("used", "phrase"),
    [
        (lambda second: 910, "91% full"),
        (lambda second: 100 + 5 * second, "full in about 2 min"),
        (lambda second: 100 + second, None),
        (lambda second: 100 if second < 25 else 700, None),
    ],
)
def test_the_host_warns_when_nearly_full_or_steadily_filling(used, phrase):
    warning = host_warning([Sample(second, {}, used(second), 1000) for second in range(32)])
    assert phrase in warning if phrase else warning is None
