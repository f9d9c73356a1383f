"""The state that the magics share, for as long as the extension is loaded."""

from dataclasses import dataclass
from typing import Any

from xla_magics.base.figures import did_you_mean
from xla_magics.cores.pool import Pool
from xla_magics.errors import XlaMagicsError
from xla_magics.results import RunResult
from xla_magics.transfer.ledger import Ledger
from xla_magics.watch.monitor import Monitor


@dataclass(frozen=True)
class Options:
    cores: int | None = None
    out: tuple[str, ...] = ()
    fresh: bool = False
    show_all: bool = False
    timeout: float | None = None
    budget: float | None = None
    independent: bool = False
    spmd: bool = False
    ignore: frozenset[str] = frozenset()
    line: str = ""  # as it was typed


class Session:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.ledger = Ledger(shell.user_ns)
        self.pool = Pool(self.ledger)
        self.monitor = Monitor(self.pool)
        self.last_cell: tuple[str, Options] | None = None
        self.last_run: RunResult | None = None
        self.shuffled: dict[str, frozenset[int]] = {}  # `Core.shuffled` when each `--out` came

    def core_only_names(self) -> dict[str, str]:
        """Each name that the notebook lacks, with the source of the cell that assigned it."""
        cells = self.ledger.assigning_cells()
        return {name: source for name, source in cells.items() if name not in self.shell.user_ns}

    def pull(self, name: str, rank: int = 0) -> None:
        if name not in self.ledger.holdings:
            if self.pool.layout is None:
                raise XlaMagicsError(f"No cores are running, so there is no `{name}` to pull.")
            raise XlaMagicsError(
                f"The cores hold no `{name}`.{did_you_mean(name, self.ledger.holdings)}"
            )
        value = self.pool.pull(name, rank)
        if value.stream is None:
            raise XlaMagicsError(f"`{name}` cannot come back from the cores: {value.problem}.")
        copy, tokens = self.ledger.notebook.load(value.stream)
        self.ledger.record_copy(name, copy, tokens)

    def close(self) -> None:
        self.monitor.stop()
        self.pool.close()
