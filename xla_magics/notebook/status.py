"""Writes the text of `%tpu_status`."""

import platform
import textwrap

from xla_magics.base import hardware
from xla_magics.base.figures import format_bytes, format_ranks
from xla_magics.base.installation import __version__, installed_version
from xla_magics.base.processes import describe_exit
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.sharing.kernel.shared_state import SharedState

_COLUMNS = 76  # beside the titles, in Kaggle's width


def describe_hardware() -> str:
    tpu = hardware.attached_tpu()
    if tpu is None:
        return f"no TPU: cells rehearse on the CPU.{hardware.how_to_get_a_tpu()}".rstrip(".")
    return f"TPU {tpu.name}, {tpu.cores} cores"


def describe_versions() -> str:
    packages = ("torch", "torch_xla", "libtpu", "ipython")
    found = (f"{name} {installed_version(name) or 'missing'}" for name in packages)
    return ", ".join([f"xla_magics {__version__}", f"Python {platform.python_version()}", *found])


def describe_status(pool: Pool, shared_state: SharedState) -> str:
    sections = {
        "Hardware": [describe_hardware()],
        "Versions": textwrap.wrap(describe_versions(), _COLUMNS),
        "Cores": _processes(pool) or ["not started"],
        "Variables": _holdings(shared_state),
    }
    rows = []
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            label = title if index == 0 else ""
            rows.append(f"{label:<10} {line}")
    return "\n".join(rows)


def _processes(pool: Pool) -> list[str]:
    """Returns a line for each core process, with its ranks and their memory."""
    readings = pool.read_memory(newer_than=1)
    processes = pool.group.processes if pool.group else []
    lines = []
    for process in sorted(processes, key=lambda process: process.ranks):
        line = f"{format_ranks(process.ranks, 0)}: process {process.pid}"
        if process.exit_code is not None:
            line += f" {describe_exit(process.exit_code)}"
        for memory in (readings[rank] for rank in process.ranks if rank in readings):
            limit = f" of {format_bytes(memory.limit)}" if memory.limit else ""
            line += f", buffers {format_bytes(memory.used)}{limit} ({memory.source})"
        lines.append(line)
    return lines


def _holdings(shared_state: SharedState) -> list[str]:
    """Returns a line for each variable on the cores: the trained first, then the cores' own."""
    holdings = {
        name: holding for name, holding in shared_state.holdings.items() if holding.kind != "module"
    }
    stale = shared_state.stale_names()
    owned = shared_state.owned_by_cores()
    width = max(map(len, holdings), default=0)
    lines = []
    for name in sorted(holdings, key=lambda n: (not holdings[n].trained, n not in owned, n)):
        holding = holdings[name]
        origin = "set on the cores" if name in owned else "follows the notebook"
        facts = [holding.kind, "trained" if holding.trained else origin]
        if name in stale:
            facts.append(f"stale in the notebook: it {stale[name].value}")
        if holding.device_bytes:
            facts.append(f"{format_bytes(holding.device_bytes)} of tensors on the device")
        lines.append(f"{name:<{width}}  {', '.join(facts)}")
    return lines
