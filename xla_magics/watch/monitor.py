"""The one thread that samples. It prints nothing: a thread's output lands in any cell."""

import collections
import threading
import time
from collections.abc import Callable

from xla_magics.base.host_memory import read_memory
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.devices import Devices
from xla_magics.watch.finding import Finding, KernelFacts
from xla_magics.watch.host_load import CpuMeter, HostShares, read_shares
from xla_magics.watch.log import Log
from xla_magics.watch.timeline import Event, Sample, Timeline
from xla_magics.watch.training import Training

_DEFAULT_INTERVAL = 1.0
_SHARES_CPU_SHARE = 0.005
_OLDEST_READING = 1.5  # seconds; a core that has been silent for longer leaves a gap


class Monitor:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.timeline = Timeline()
        self._interval = _DEFAULT_INTERVAL
        self._log: Log | None = None
        self.findings: tuple[Finding, ...] = ()
        self._runs = 0
        self._run_now: int | None = None
        self._run_ended: int | None = None  # for one more sample: a short run may have had none
        self._training = Training()
        self.temporaries: dict[int, tuple[int, str]] = {}
        self.problem: str | None = None
        self._on_sample: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self._devices: Devices | None = None
        self._stopping = threading.Event()
        self._sampling = threading.Lock()
        self._events: collections.deque[Event] = collections.deque()
        self._cpu, self._run_cpu = CpuMeter(), CpuMeter()
        self._compilations = 0
        self._shares: HostShares | None = None
        self._next_shares = 0.0

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def start(self, interval: float | None, log: Log | None) -> None:
        """Or go on, with whichever of these is given."""
        self._interval, self._log, self.problem = interval or self._interval, log or self._log, None
        if self._thread is None:
            self._devices = Devices(self._pool)
            self._stopping.clear()
            self._thread = threading.Thread(target=self._run, name="hbm_watch", daemon=True)
            self._thread.start()
            self.sample(is_first=True)

    def after_each_sample(self, call: Callable[[], None]) -> None:
        self._on_sample = call

    def stop(self) -> None:
        if self._thread and self._devices:
            self._stopping.set()
            self._thread.join()
            self._devices.close()
        self._thread = self._devices = self._log = None
        self._on_sample = lambda: None

    def mark(self, event: Event) -> None:
        if self.is_running and event not in self._events:
            self._events.append(event)

    def begin_run(self, training: Training) -> None:
        if self._run_ended and self.is_running:
            self.sample()  # the last values of the run before, in the same cell
        self._training = training
        self._compilations, self.findings, self._run_cpu = 0, (), CpuMeter()
        self._run_now = self._runs = self._runs + 1

    def end_run(self) -> None:
        self._run_ended, self._run_now = self._run_now, None

    def note_temporaries(self, size: int | None, target: str) -> None:
        """Of the latest run. None takes an earlier figure back."""
        if size is None:
            self.temporaries.pop(self._runs, None)
        elif self.is_running:
            self.temporaries[self._runs] = size, target

    def note_run(self, findings: tuple[Finding, ...], compilations: int) -> None:
        self.findings = findings
        if compilations > self._compilations:
            self._compilations = compilations
            self.mark("compile")

    def surroundings(self, device: DeviceMemory | None) -> KernelFacts:
        layout = self._pool.layout
        return KernelFacts(
            "measured" if layout and layout.tpu else "rehearsal",
            device.limit if device else None,
            read_memory().free,
            self._run_cpu.read(restart=False),
        )

    def why_no_readings(self) -> str | None:
        return devices.why_no_readings() if (devices := self._devices) else None

    def recent_host_peak(self) -> int | None:
        """From just before a failure: afterwards the dead have given their memory back."""
        samples = self.timeline.samples(window=30) if self.is_running else []
        return max((sample.host_used for sample in samples), default=None)

    def sample(self, is_first: bool = False) -> None:
        with self._sampling:
            if self._devices is None:
                return
            cores, memory = self._devices.read(_OLDEST_READING), read_memory()
            events = tuple(self._events.popleft() for _ in range(len(self._events)))
            shares, cpu = self._read_shares(), self._cpu.read()
            host, duty = (memory.used, memory.limit, shares, cpu), self._devices.duty_percent()
            has_ended, training = self._run_now is None, self._training
            run, self._run_ended = self._run_now or self._run_ended, None
            learnt = (training.pace(has_ended), training.take(has_ended)) if run else (None, {})
            sample = Sample(time.time(), cores, *host, events, duty, is_first, run, *learnt)
            self.timeline.add(sample)
            if log := self._log:
                try:
                    log.append(sample)
                except OSError as error:
                    self._log, self.problem = None, f"The log has stopped: {error}"

    def _read_shares(self) -> HostShares | None:
        if time.monotonic() >= self._next_shares:
            started, group = time.thread_time(), self._pool.group
            self._shares = read_shares(self._pool.pids(), group.launcher.pid if group else None)
            cost = time.thread_time() - started
            self._next_shares = time.monotonic() + cost / _SHARES_CPU_SHARE
        return self._shares

    def _run(self) -> None:
        deadline = time.monotonic() + self._interval
        # Short waits, so that a new --interval applies at once.
        while not self._stopping.wait(min(0.5, max(0, deadline - time.monotonic()))):
            deadline = min(deadline, time.monotonic() + self._interval)
            if time.monotonic() < deadline:
                continue
            try:
                self.sample()
                self._on_sample()
            except Exception as error:
                self.problem = f"A reading failed: {type(error).__name__}: {error}"
            deadline = max(deadline + self._interval, time.monotonic() + self._interval / 2)
