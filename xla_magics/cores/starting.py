"""Waiting for new cores, and saying why they did not come."""

from xla_magics.base.hardware import Layout
from xla_magics.base.processes import describe_exit
from xla_magics.cores.group import Died, Group
from xla_magics.cores.interrupts import Presses
from xla_magics.diagnose import explain
from xla_magics.errors import XlaMagicsError
from xla_magics.protocol.messages import StartFailed


def announcement(layout: Layout) -> str:
    if layout.tpu:
        return f"Starting {layout.cores} of the {layout.tpu.name}'s {layout.tpu.cores} cores."
    if layout.cores == 1:
        return "No TPU here: this is a rehearsal on 1 CPU process."
    kind = "processes" if layout.processes > 1 else "devices"
    return f"No TPU here: this is a rehearsal on {layout.cores} CPU {kind}."


def await_start(group: Group, layout: Layout, presses: Presses) -> None:
    while sum(len(process.ranks) for process in group.processes if process.pid) < layout.ranks:
        if presses.count:
            raise XlaMagicsError("Stopped while the cores were starting.", interrupted=True)
        for event in group.receive(0.05):
            if isinstance(event, StartFailed):
                raise _start_error("", event.reason)
            if isinstance(event, Died):
                died = f"A process {describe_exit(event.process.exit_code or 0)}.\n"
                raise _start_error(died, (event.process.stderr or group.launcher_stderr)[-2000:])


def _start_error(how: str, said: str) -> XlaMagicsError:
    message = f"The cores could not start. {how}{said}".strip()
    if said.strip() and (diagnosis := explain(said)).kind == "setup":
        message += "\n" + " ".join([diagnosis.cause, *(a.text for a in diagnosis.advice[:1])])
    return XlaMagicsError(message)
