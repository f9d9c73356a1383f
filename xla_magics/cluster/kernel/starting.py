"""Starts the cores as soon as the chips are free, or says why they did not come."""

import time
from collections.abc import Callable

import psutil

from xla_magics.advice.explain import diagnose
from xla_magics.base.figures import join_words
from xla_magics.base.hardware import Layout, how_to_get_a_tpu, tpu_holders
from xla_magics.base.processes import describe_exit
from xla_magics.cluster.kernel.core_processes import CoreDied, CoreProcesses
from xla_magics.cluster.kernel.interrupts import StopPresses
from xla_magics.cluster.messages import StartFailed
from xla_magics.diagnose.parse import parse
from xla_magics.errors import XlaMagicsError

_BUSY_SECONDS = 60.0
_RETRY_SECONDS = 2.0
_PROGRESS_SECONDS = 10.0
_QUIET_SECONDS = 8.0  # longer than a usual start; the gaps between notes then double
_DEADLINE_SECONDS = 300.0  # importing a framework from a cold disk can take minutes
_FIRST_NOTE_SECONDS = 1.0
_LONGEST_GAP_SECONDS = 30
_LAST_CHARACTERS = 2000
_LONGEST_LINE = 300
_LAST_LINES = 5


def announcement(layout: Layout) -> str:
    """Returns the line that tells the user which cores are about to start."""
    if layout.tpu:
        return f"Starting {layout.cores} of the {layout.tpu.name}'s {layout.tpu.cores} cores."
    if layout.cores == 1:
        kind = "process"
    elif layout.processes > 1:
        kind = "processes"
    else:
        kind = "devices"
    return f"No TPU here: this is a rehearsal on {layout.cores} CPU {kind}.{how_to_get_a_tpu()}"


def start_cores(
    group: CoreProcesses,
    layout: Layout,
    modules: tuple[str, ...],
    presses: StopPresses,
    say: Callable[[str], None],
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Forks the cores and waits until all are ready. While the TPU is busy, it tries again."""
    began = clock()
    tell_at = _FIRST_NOTE_SECONDS  # like `retry_at`, in seconds since `began`
    retry_at = 0.0
    while True:
        _check_presses(presses)
        waited = clock() - began
        group.dying[:] = [process for process in group.dying if _holds_files(process)]
        if (group.dying and waited < _BUSY_SECONDS) or waited < retry_at:
            if waited >= tell_at:
                tell_at = waited + _PROGRESS_SECONDS
                say(f"{_why_waiting(group)} Waited {waited:.0f} s of up to {_BUSY_SECONDS:.0f} s.")
            group.receive(0.05)
            continue
        group.fork(layout, modules)
        failure = _await_cores(group, layout, presses, say, clock)
        if failure is None:
            return
        how, said = failure
        diagnosis = diagnose(parse(said), said)
        if not retry_at:  # the first try included the imports, which are no wait for the chips
            began = clock()
            tell_at = _FIRST_NOTE_SECONDS
        if diagnosis.cause_name != "busy" or clock() - began >= _BUSY_SECONDS:
            message = f"The cores could not start. {how}{said[-_LAST_CHARACTERS:]}".strip()
            if diagnosis.kind == "setup":
                message += f"\n{diagnosis.cause} {diagnosis.advice[0].text}"
            if diagnosis.cause_name == "busy":
                message += _holders()
            raise XlaMagicsError(message)
        group.kill_cores()
        retry_at = clock() - began + _RETRY_SECONDS


def _await_cores(
    group: CoreProcesses,
    layout: Layout,
    presses: StopPresses,
    say: Callable[[str], None],
    clock: Callable[[], float],
) -> tuple[str, str] | None:
    """Returns None once all cores are ready, or else how one failed and what it said."""
    began, tell_at = clock(), _QUIET_SECONDS
    while (ready := sum(len(each.ranks) for each in group.processes if each.pid)) < layout.ranks:
        _check_presses(presses)
        waited = clock() - began
        if waited >= tell_at:
            tell_at = min(2 * tell_at, tell_at + _LONGEST_GAP_SECONDS, _DEADLINE_SECONDS)
            is_forked = any(process.pid for process in group.processes)
            state = f"{ready} of {layout.ranks} ready" if is_forked else "still importing libraries"
            if waited >= _DEADLINE_SECONDS:
                raise XlaMagicsError(
                    f"The cores did not start in {waited:.0f} s ({state}), and were ended."
                    f"{_holders()}\n{_last_output(group)}"
                )
            say(f"Starting: {state} after {waited:.0f} s of up to {_DEADLINE_SECONDS:.0f} s.")
        for event in group.receive(0.05):
            if isinstance(event, StartFailed):
                return "", event.reason
            if isinstance(event, CoreDied):
                died = f"A process {describe_exit(event.process.exit_code or 0)}.\n"
                return died, event.process.stderr or group.launcher_stderr
    return None


def _last_output(group: CoreProcesses) -> str:
    """Returns the last lines of each process. One that is not ready has no rank to name it by."""
    texts = {
        f"Process {index} ({'ready' if process.ranks else 'not ready'})": process.start_output
        for index, process in enumerate(group.processes)
        if process.pid
    }
    if not texts:
        texts = {"The imports": group.launcher_stderr}
    parts = []
    for name, text in texts.items():
        lines = [
            f"\n    {line[:_LONGEST_LINE]}" for line in text.strip().splitlines()[-_LAST_LINES:]
        ]
        parts.append(f"{name}:{''.join(lines) or ' no output'}")
    return "\n".join(parts)


def _check_presses(presses: StopPresses) -> None:
    if presses.count:
        raise XlaMagicsError("Stopped while the cores were starting.", interrupted=True)


def _holds_files(process: psutil.Process) -> bool:
    """Whether a killed process may still have the device open."""
    try:
        is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not is_dead
    except psutil.Error:
        return False


def _why_waiting(group: CoreProcesses) -> str:
    if group.dying:
        return "The last cores or their workers are still letting go of the device."
    return f"The TPU is busy, so the start will be tried again.{_holders()}"


def _holders() -> str:
    """Returns a sentence that names the processes which hold the TPU, or "" if none is known."""
    pids = tpu_holders()
    return f" It is held by process {join_words(map(str, pids))}." if pids else ""
