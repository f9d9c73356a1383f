"""`%tpu_status` as text."""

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
    return "\n".join(
        f"{'' if index else title:<10} {line}"
        for title, lines in sections.items()
        for index, line in enumerate(lines)
    )


def _processes(pool: Pool) -> list[str]:
    readings, lines = pool.read_memory(newer_than=1), []
    for process in sorted(pool.group.processes, key=lambda p: p.ranks) if pool.group else ():
        line = f"{format_ranks(process.ranks, 0)}: process {process.pid}"
        if process.exit_code is not None:
            line += f" {describe_exit(process.exit_code)}"
        for memory in (readings[rank] for rank in process.ranks if rank in readings):
            limit = f" of {format_bytes(memory.limit)}" if memory.limit else ""
            line += f", buffers {format_bytes(memory.used)}{limit} ({memory.source})"
        lines.append(line)
    return lines


def _holdings(shared_state: SharedState) -> list[str]:
    holdings = {name: h for name, h in shared_state.holdings.items() if h.kind != "module"}
    stale = shared_state.stale_names()
    owned, width = shared_state.owned_by_cores(), max(map(len, holdings), default=0)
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
