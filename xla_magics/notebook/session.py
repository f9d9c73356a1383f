"""The state that the magics share, for as long as the extension is loaded."""

import ast
import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from xla_magics.base.debug_log import log_suppressed
from xla_magics.base.figures import did_you_mean
from xla_magics.base.flags import RunFlags
from xla_magics.base.frames import frames
from xla_magics.cluster.kernel.pool import Pool
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.request import OnCores
from xla_magics.notebook.step import summary
from xla_magics.notebook.step.result import RunResult
from xla_magics.notebook.survey import survey
from xla_magics.sharing.kernel.bring_home import OutdatedError, bring_home, warnings_on_gradients
from xla_magics.sharing.kernel.library_statements import LibraryStatements
from xla_magics.sharing.kernel.ordinary_reads import OrdinaryReads
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.sharing.values.pickling import stands_alone
from xla_magics.sharing.values.placeholders import without_placeholders
from xla_magics.training.gathering.sampler_pass import SamplerPass
from xla_magics.watch.monitor import Monitor

_PLAIN_KINDS = {"bool", "dtype", "float", "float64", "int", "int64", "NoneType", "str"}
# A fit pulls plain values, and objects with a name like these. Any other may be a data set or a
# model, so the cell that made it is traced instead.
_SETTINGS = re.compile(r"cfg|conf|flags|args|hparams|settings", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """All that a `%%tpu_step` line and the configuration ask of one run."""

    flags: RunFlags = field(default_factory=RunFlags)
    out: tuple[str, ...] = ()
    fresh: bool = False
    show_all: bool = False
    timeout: float | None = None
    budget: float | None = None  # 0 or less where `--until` has passed
    ignore: frozenset[str] = frozenset()
    home_bytes: float = math.inf
    watch: bool = False
    tpu: str | None = None  # the TPU that a rehearsal is sized for
    tpu_only: bool = False
    sizing_seconds: float = 0  # for the advice after an OOM
    line: str = ""  # as it was typed

    @property
    def has_no_time(self) -> bool:
        """Whether the budget has run out before the cell has begun."""
        return self.budget is not None and self.budget <= 0


class Session:
    """One notebook's cores, the objects that it shares with them, its watch and its last run."""

    def __init__(self, shell: Any) -> None:
        """`shell` is IPython's, or the doctor's stand-in, which has little more than `user_ns`."""
        self.shell = shell
        self.shared_state = SharedState(shell.user_ns)
        self.pool = Pool(self.shared_state)
        self.monitor = Monitor(self.pool)
        self.last_cell: tuple[str, Options] | None = None
        self.last_run: RunResult | None = None
        self.has_accumulated = False  # the note on `--accumulate` has been shown
        self.running = ast.Module([], [])  # the notebook's code, as IPython last ran it
        self._warned: set[str] = set()  # the warnings that this code has had
        self.library_statements = LibraryStatements(shell.user_ns, shell.user_ns.get("_ih", ()))
        # For each `--out` name, each rank's passes over its samplers when the value came.
        self.passes: dict[str, list[tuple[SamplerPass, ...]]] = {}
        self.lists_by_rank: dict[str, list[Any]] = {}  # that `--out` made under `--cores 0`

    @contextlib.contextmanager
    def recording_a_failure(self) -> Iterator[None]:
        """Keeps `last_run` from showing an earlier cell's success after a step that raises."""
        __tracebackhide__ = True
        earlier = self.last_run
        try:
            yield
        except BaseException as error:
            is_stop = isinstance(error, KeyboardInterrupt) or getattr(error, "interrupted", False)
            if self.last_run is None or self.last_run is earlier:
                self.last_run = summary.of_no_run("stopped" if is_stop else "failed")
            elif self.last_run.status == "ok" and not is_stop:
                self.last_run = replace(self.last_run, status="failed")
            raise

    def on_cores(self) -> OnCores:
        """Returns what a fit needs to know of the names that only the cores have."""
        shared_state = self.shared_state
        namespace = without_placeholders(self.shell.user_ns)
        shared_state.notice_rebinding()
        live = shared_state.owned_by_cores()

        def pull(name: str) -> bytes | None:
            holding = shared_state.holdings.get(name)
            if name not in live or holding is None or holding.device_bytes:
                return None
            if holding.kind not in _PLAIN_KINDS and not _SETTINGS.search(name):
                return None
            stream = self.pool.pull(name, 0).stream
            return stream if stream and stands_alone(stream) else None

        makers = {
            name: source
            for name, source in shared_state.assigning_cells().items()
            if name in live or name not in namespace
        }
        return OnCores(shared_state, makers, pull)

    def begin_code(self, tree: ast.Module) -> None:
        """Takes note of code that IPython is about to run, and brings home what it reads."""
        self.running = tree
        self._warned = set()
        self.library_statements.notice(tree)
        self.bring_home(tree)

    def bring_home(self, tree: ast.Module) -> None:
        """Gets what this ordinary code reads from the cores. Raises if some of it cannot come."""
        self._bring_home(functools.partial(OrdinaryReads.of_cell, tree, self.shell.user_ns))
        self.warn(warnings_on_gradients(self.shared_state, tree))

    def go_on_after_a_step(self) -> None:
        """Brings home what the rest of a cell reads, after its `run_cell_magic` of a step."""
        namespace = self.shell.user_ns
        stack = [frame for frame in frames() if frame.f_globals is namespace]
        self._bring_home(
            lambda: OrdinaryReads.after_a_step(self.running, stack, namespace), has_begun=True
        )

    def _bring_home(self, read: Callable[[], OrdinaryReads], has_begun: bool = False) -> None:
        if not (self.shared_state.has_run or self.shared_state.unset):
            return
        try:
            ask = functools.partial(survey, self.pool, self.shared_state)
            self.warn(bring_home(self.shared_state, read, ask, has_begun))
        except SyntaxError:  # IPython reports it
            return
        except OutdatedError:
            raise
        except Exception as error:  # else IPython would drop our transformer, and all later checks
            log_suppressed("checking that a cell's values are current")
            self.warn(
                [f"xla_magics could not check that this cell's values are current: {error!r}"]
            )

    def warn(self, warnings: Iterable[str]) -> None:
        """Prints those warnings that the running code has not had yet."""
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                print(warning, file=sys.stderr, flush=True)

    def pull(self, name: str, rank: int = 0) -> None:
        """Copies one core's value of a name into the notebook, for `%tpu_pull`."""
        heap = self.shared_state.heap
        if name not in self.shared_state.holdings:
            if spare := self.shared_state.spare_of(name):  # rescued, and not yet put back
                copy = heap.load_copy(heap.dump_copy(spare.value[0]))
                self.shared_state.record_copy(name, copy)
                return
            if self.shared_state.has_come_home(name):  # from cores that have gone since
                return
            if self.pool.layout is None:
                raise XlaMagicsError(f"No cores are running, so there is no `{name}` to pull.")
            raise XlaMagicsError(
                f"The cores hold no `{name}`.{did_you_mean(name, self.shared_state.holdings)}"
            )
        value = self.pool.pull(name, rank)
        if value.stream is None:
            raise XlaMagicsError(f"`{name}` cannot come back from the cores: {value.problem}.")
        self.shared_state.record_copy(name, heap.load_copy(value.stream))

    def close(self) -> None:
        self.monitor.stop()
        self.pool.close()
