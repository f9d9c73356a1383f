"""The monitor behind `%hbm_watch`, whose one thread samples the cores and the host.

The thread prints nothing, because its output would land in whichever cell is running.
"""

import collections
import threading
import time
from collections.abc import Callable

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.host_memory import read_memory
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.training.events import DeviceMemory
from xla_magics.watch.devices import Devices
from xla_magics.watch.finding import Finding, KernelFacts
from xla_magics.watch.host_load import CpuMeter, HostShares, read_shares
from xla_magics.watch.log import SampleLog
from xla_magics.watch.timeline import Event, Sample, Timeline
from xla_magics.watch.training import TrainingRecord

_DEFAULT_INTERVAL = 1.0  # seconds between samples
_LONGEST_WAIT = 0.5  # seconds, so that a new --interval applies at once
_RECENT_SECONDS = 30
_SHARES_CPU_SHARE = 0.005  # of one CPU: the most that reading who uses the RAM may take
_OLDEST_READING = 1.5  # seconds; a core that has been silent for longer leaves a gap


class Monitor:
    """Takes a sample at each interval, and adds it to the timeline and to the log.

    A session has one, which also holds the latest run's findings while no watch is on. A run is one
    execution of a `%%tpu_step` cell, and runs are numbered from 1.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.timeline = Timeline()
        self._interval = _DEFAULT_INTERVAL
        self._log: SampleLog | None = None
        self.findings: tuple[Finding, ...] = ()
        self._run_count = 0
        self._current_run: int | None = None
        # A run that has ended gets one more sample, since a short one may have had none.
        self._ended_run: int | None = None
        self._training = TrainingRecord()
        self.temporaries: dict[int, tuple[int, str]] = {}  # see `timeline.Temporaries`
        self.problem: str | None = None  # the watch's own latest failure, which the gauges show
        self._on_sample: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self._devices: Devices | None = None
        self._stopping = threading.Event()
        self._sampling_lock = threading.Lock()
        self._pending_events: collections.deque[Event] = collections.deque()
        self._cpu = CpuMeter()  # since the last sample
        self._run_cpu = CpuMeter()  # since the run began
        self._compilations = 0
        self._shares: HostShares | None = None
        self._next_shares_time = 0.0

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def start(self, interval: float | None, log: SampleLog | None) -> None:
        """Start sampling, or go on if it has started. An argument that is None changes nothing."""
        self._interval = interval or self._interval
        self._log = log or self._log
        self.problem = None
        if self._thread is None:
            self._devices = Devices(self._pool)
            self._stopping.clear()
            self._thread = threading.Thread(
                target=self._sample_until_stopped, name="hbm_watch", daemon=True
            )
            self._thread.start()
            self.sample(is_first=True)

    def after_each_sample(self, call: Callable[[], None]) -> None:
        """Set the one function that the thread calls after each of its samples."""
        self._on_sample = call

    def stop(self) -> None:
        """Stop sampling and logging. The timeline is kept."""
        if self._thread and self._devices:
            self._stopping.set()
            self._thread.join()
            self._devices.close()
        self._thread = self._devices = self._log = None
        self._on_sample = lambda: None

    def mark(self, event: Event) -> None:
        """Put an event on the next sample, if the watch is on."""
        if self.is_running and event not in self._pending_events:
            self._pending_events.append(event)

    def begin_run(self, training: TrainingRecord) -> None:
        """Note that a run begins. Samples take their pace and logged values from `training`."""
        if self._ended_run and self.is_running:
            self.sample()  # takes the last values of an earlier run in the same cell
        self._training = training
        self._compilations = 0
        self.findings = ()
        self._run_cpu = CpuMeter()
        self._run_count += 1
        self._current_run = self._run_count

    def end_run(self) -> None:
        self._ended_run = self._current_run
        self._current_run = None

    def note_temporaries(self, size: int | None, target: str) -> None:
        """Record the estimated bytes of the latest run's temporaries. None withdraws the figure."""
        if size is None:
            self.temporaries.pop(self._run_count, None)
        elif self.is_running:
            self.temporaries[self._run_count] = size, target

    def note_run(self, findings: tuple[Finding, ...], compilations: int) -> None:
        """Record the run's findings so far, and mark a compilation if their count has risen."""
        self.findings = findings
        if compilations > self._compilations:
            self._compilations = compilations
            self.mark("compile")

    def kernel_facts(self, device: DeviceMemory | None) -> KernelFacts:
        """Return what the findings need to know from the kernel, given one core's reading."""
        layout = self._pool.layout
        return KernelFacts(
            source="measured" if layout and layout.tpu else "rehearsal",
            device_limit=device.limit if device else None,
            host_room=read_memory().free,
            cpu_percent=self._run_cpu.read(restart=False),
        )

    def why_no_readings(self) -> str | None:
        """Return why running cores may give no readings of memory, if there is a known reason."""
        devices = self._devices  # read once, since another thread may stop the watch
        return devices.why_no_readings() if devices else None

    def recent_host_peak(self) -> int | None:
        """Return the most host RAM that a recent sample saw in use, if the watch is on.

        A reading taken after a failure is too late, because processes that died have given their
        memory back.
        """
        samples = self.timeline.samples(window=_RECENT_SECONDS) if self.is_running else []
        return max((sample.host_used for sample in samples), default=None)

    def sample(self, is_first: bool = False) -> None:
        """Take one sample, on any thread. `is_first` says that the watch has just been started."""
        with self._sampling_lock:
            if self._devices is None:
                return
            sample = self._read_sample(self._devices, is_first)
            self.timeline.add(sample)
            self._write_to_log(sample)

    def _read_sample(self, devices: Devices, is_first: bool) -> Sample:
        cores = devices.read(_OLDEST_READING)
        host = read_memory()
        # Another thread may mark an event meanwhile. That one stays for the next sample.
        events = tuple(self._pending_events.popleft() for _ in range(len(self._pending_events)))
        shares = self._read_shares()
        cpu_percent = self._cpu.read()
        duty_percent = devices.duty_percent()

        has_ended = self._current_run is None
        training = self._training
        run = self._current_run or self._ended_run
        self._ended_run = None
        pace = training.pace(has_ended) if run else None
        metrics = training.take(has_ended) if run else {}
        return Sample(
            time=time.time(),
            cores=cores,
            host_used=host.used,
            host_limit=host.limit,
            host_shares=shares,
            cpu_percent=cpu_percent,
            events=events,
            duty_percent=duty_percent,
            follows_a_stop=is_first,
            run=run,
            pace=pace,
            metrics=metrics,
        )

    def _write_to_log(self, sample: Sample) -> None:
        """Append a sample to the log, if any. A failure ends the log, but not the watch."""
        log = self._log
        if log is None:
            return
        try:
            log.append(sample)
        except OSError as error:
            self._log = None
            self.problem = f"The log has stopped: {error}"

    def _read_shares(self) -> HostShares | None:
        """Return who uses the host's RAM. The more a reading costs, the longer it is reused."""
        if time.monotonic() >= self._next_shares_time:
            started = time.thread_time()
            group = self._pool.group
            self._shares = read_shares(self._pool.pids(), group.launcher.pid if group else None)
            cost = time.thread_time() - started
            self._next_shares_time = time.monotonic() + cost / _SHARES_CPU_SHARE
        return self._shares

    def _sample_until_stopped(self) -> None:
        deadline = time.monotonic() + self._interval
        while not self._stopping.wait(min(_LONGEST_WAIT, max(0, deadline - time.monotonic()))):
            deadline = min(deadline, time.monotonic() + self._interval)
            if time.monotonic() < deadline:
                continue
            try:
                self.sample()
                self._on_sample()
            except Exception as error:
                log_suppressed("sampling or drawing for the watch")
                self.problem = f"A reading failed: {type(error).__name__}: {error}"
            # Keep to the beat, but rest for half an interval after a sample that ran late.
            deadline = max(deadline + self._interval, time.monotonic() + self._interval / 2)
