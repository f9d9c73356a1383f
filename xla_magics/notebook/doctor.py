"""Checks on real hardware what could not be tested without it, with cores of its own."""

import contextlib
import dataclasses
import math
import os
import re
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

from IPython.utils.capture import capture_output

from xla_magics.base.environment import LAUNCH_BARRIER
from xla_magics.base.figures import MIB, format_bytes
from xla_magics.base.flags import RunFlags
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import Request, choose_target
from xla_magics.fit.result import FitResult
from xla_magics.fit.run import run
from xla_magics.notebook.session import Options, Session
from xla_magics.notebook.step.result import StepError
from xla_magics.notebook.step.run import Step
from xla_magics.watch.devices import Devices

_CELL_SECONDS = 60
_ALLOCATION = 256 * MIB
_PATH = re.compile(r"(?<![\w.])/[^\s'\":,]+")

_IMPORTS = "import os, torch, torch_xla\nimport torch_xla.core.xla_model as xm\n"
_READ = """from xla_magics.cluster.worker.current import current_core
read = current_core().meter.read
"""
_REDUCE = "answer = xm.all_reduce('sum', torch.tensor(rank + 1.0).to(device)).item()"
_ALLOCATE = f"""{_READ}
before = read().used
block = torch.ones({_ALLOCATION} // 4096, 1024).to(device)
block[0, 0].item()
answer = read().used - before
del block
"""
# The barrier keeps the compiler from fusing the square away. The input and the result are small.
_SQUARE = """
rows = torch.ones(side, 128).to(device)
square = rows @ rows.T
xm.optimization_barrier_([square])
total = square.sum()
del square
torch_xla.sync()
"""
_PEAK = f"{_READ}before = read().used{_SQUARE}total.item()\nanswer = read().peak - before"
_OWN_PROGRAM = f"""
(torch.ones(rank + 1).to(device) + 1).cpu()
{_REDUCE}
flags = os.environ["LIBTPU_INIT_ARGS"].split()
answer = answer, [flag for flag in flags if "launch_barrier" in flag]
"""
_WORKERS = (
    "batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))\nanswer = os.getpid()"
)
_SHARDED = f"""
import torch_xla.distributed.spmd as xs
block = torch.ones({_ALLOCATION} // 4096, 1024).to(device)
xs.mark_sharding(block, mesh, ("data", None))
answer = block[0, 0].item()
"""
_METRICS_SECONDS = 15
_NO_SUCH_OPERATION = """
x = torch.ones(2).to(device)
x = torch_xla._XLAC._xla_custom_call([x], "absent", [[2]], [x.dtype], False, "", 0, {})
torch_xla.sync()
"""

Verdict = Literal["ok", "FAILED", "not run"]


@dataclass(frozen=True)
class Check:
    """The outcome of one of the doctor's checks."""

    name: str
    verdict: Verdict
    detail: str
    seconds: float = 0.0


class Doctor:
    """Runs the checks. Each of them returns whether it passed, and what it saw."""

    def __init__(self, cores: int | None = None, side: int = 16384) -> None:
        """Make a session of its own. `side` is that of the square matrix in the step that fits."""
        self._session = Session(types.SimpleNamespace(user_ns={}, compile=None))
        self._cores = cores
        self._side = side
        self._target = choose_target(None)
        # Its square is four times a core's capacity, so it is too large in bfloat16 as well.
        self._too_large = math.isqrt(self._target.capacity_bytes) // 128 * 128
        self._fits: dict[int, FitResult] = {}
        self._chip_refused: bool | None = None
        self._limit: int | None = None

    def examine(self, has_tpu: bool) -> Iterator[Check]:
        """Run the checks in order, and yield each one's outcome as it comes."""
        # Each with its name, and whether it needs a TPU.
        checks: list[tuple[str, Callable[[], tuple[bool, str]], bool]] = [
            ("all cores start", self.cores_start, False),
            ("an all-reduce is right", self.all_reduce, False),
            ("rank 0 is the master", self.master, False),
            ("importing JAX does no harm", self.launch_barrier, False),
            ("a restart frees the chips", self.restart, False),
            ("HBM readings follow an allocation", self.readings, True),
            ("readings and temporaries", self.temporaries, True),
            ("an OOM is recognised", self.out_of_memory, True),
            ("the cores recover", self.recovery, False),
            ("%%tpu_fit agrees with the chip", self.agreement, True),
            ("--spmd has HBM readings", self.sharded_readings, True),
        ]
        started_well = True
        for name, check, needs_a_tpu in checks:
            if needs_a_tpu and not has_tpu:
                yield Check(name, "not run", "needs a TPU")
            elif not started_well:
                yield Check(name, "not run", "the cores did not start")
            else:
                started = time.monotonic()
                try:
                    passed, detail = check()
                except XlaMagicsError as error:
                    passed, detail = False, _without_private_data(str(error))
                started_well = passed or check != self.cores_start
                yield Check(name, "ok" if passed else "FAILED", detail, time.monotonic() - started)

    def close(self) -> None:
        self._session.close()

    def cores_start(self) -> tuple[bool, str]:
        ranks = self._ask("answer = rank")
        layout = self._session.pool.layout
        assert layout
        return ranks == [*range(layout.cores)], f"{len(ranks)} in {layout.processes} processes"

    def all_reduce(self) -> tuple[bool, str]:
        totals = self._ask(_REDUCE)
        expected = sum(range(len(totals) + 1))
        return set(totals) == {expected}, f"expected {expected}, got {sorted(set(totals))}"

    def master(self) -> tuple[bool, str]:
        answers = self._ask("answer = xm.is_master_ordinal()")
        masters = [rank for rank, is_master in enumerate(answers) if is_master]
        return masters == [0], f"xm.is_master_ordinal() is true on {masters}"

    def launch_barrier(self) -> tuple[bool, str]:
        """Check that the cores undo the flag that importing JAX sets.

        With that flag, cores that run different programs would hang.
        """
        flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {LAUNCH_BARRIER}=true"
        with mock.patch.dict(os.environ, LIBTPU_INIT_ARGS=flags):
            answers = self._ask(_OWN_PROGRAM, Options(fresh=True))
        seen = sorted({flag for _, own in answers for flag in own})
        is_right = {total for total, _ in answers} == {sum(range(len(answers) + 1))}
        return is_right and seen == [f"{LAUNCH_BARRIER}=false"], f"the cores ran with {seen}"

    def restart(self) -> tuple[bool, str]:
        """Check that new cores get the chips, though DataLoader workers inherit their files."""
        before = self._ask(_WORKERS)
        self._session.pool.stop_cores()
        passed, detail = self.all_reduce()
        is_new = set(before).isdisjoint(self._session.pool.pids())
        return passed and is_new, f"after cores with live DataLoader workers: {detail}"

    def sharded_readings(self) -> tuple[bool, str]:
        """Check that under `--spmd` each core's reading shows its shard of an allocation."""
        self._ask(_SHARDED, Options(RunFlags(spmd=True)))
        layout, deadline = self._session.pool.layout, time.monotonic() + _METRICS_SECONDS
        assert layout
        with contextlib.closing(Devices(self._session.pool)) as devices:
            while len(readings := devices.read(5)) < layout.cores and time.monotonic() < deadline:
                time.sleep(0.5)
        seen = [each for each in readings.values() if each.used >= _ALLOCATION // layout.cores]
        hint = "" if readings else ". They come from libtpu's metrics, and need tpu-info installed"
        detail = f"{len(seen)} of {layout.cores} cores show their shard{hint}"
        return len(seen) == layout.cores, detail

    def readings(self) -> tuple[bool, str]:
        """Check that each core's reading rises by what is allocated, within a tenth."""
        rises = self._ask(_ALLOCATE)
        self._limit = self._ask(f"{_READ}answer = read().limit")[0]
        return (
            all(abs(rise - _ALLOCATION) < _ALLOCATION / 10 for rise in rises),
            f"{format_bytes(_ALLOCATION)} raised them by {format_bytes(min(rises))} to "
            f"{format_bytes(max(rises))}",
        )

    def temporaries(self) -> tuple[bool, str]:
        """Find out whether the peak includes a step's temporaries. The watch allows for both."""
        rise = max(self._ask(_PEAK, side=self._side))
        fit = self._fit(self._side)
        compiled = (fit.split.temporaries or 0) if fit.split else 0
        answer = "included" if rise >= 0.9 * compiled else "left out"
        return compiled > 0, (
            f"{answer}: the peak stood {format_bytes(rise)} above the buffers, and the "
            f"{fit.source} counts {format_bytes(compiled)}"
        )

    def out_of_memory(self) -> tuple[bool, str]:
        """Check that a step which is far too large is diagnosed as out of HBM."""
        error = self._failure(_SQUARE, side=self._too_large)
        self._chip_refused = error is not None
        if error is None:
            return False, "a step four times too large ran"
        if error.diagnosis is None:
            return False, f"not recognised: {_without_private_data(str(error))}"
        return error.diagnosis.kind.startswith("hbm"), f"as {error.diagnosis.kind}"

    def recovery(self) -> tuple[bool, str]:
        """Check that the cores work again after an XLA failure."""
        if not self._chip_refused and not self._failure(_NO_SUCH_OPERATION):
            return False, "a step that cannot compile ran"
        cause = "the OOM" if self._chip_refused else "a failed compilation"
        passed, detail = self.all_reduce()
        return passed, f"after {cause}: {detail}"

    def agreement(self) -> tuple[bool, str]:
        """Check that the fit gives the chip's verdicts on two steps, and knows its capacity."""
        small, large = self._fit(self._side), self._fit(self._too_large)
        same_verdicts = small.fits and large.fits != self._chip_refused
        same_size = abs((self._limit or 0) - small.capacity_bytes) < small.capacity_bytes / 100
        return same_verdicts and same_size, (
            f"{'the same' if same_verdicts else 'other'} verdicts on two steps; a core has "
            f"{format_bytes(small.capacity_bytes)} (our table), {format_bytes(self._limit or 0)} "
            "(measured)"
        )

    def _ask(self, cell: str, options: Options | None = None, **names: Any) -> list[Any]:
        """Run a cell with these names, and return each core's `answer`."""
        self._run(cell, dataclasses.replace(options or Options(), out=("answer",)), names)
        answers: list[Any] = self._session.shell.user_ns.pop("answer")
        return answers

    def _failure(self, cell: str, **names: Any) -> StepError | None:
        """Run a cell, and return its error if it fails."""
        try:
            self._run(cell, Options(), names)
        except StepError as error:
            return error
        return None

    def _run(self, cell: str, options: Options, names: dict[str, Any]) -> None:
        self._session.shell.user_ns.update(names)
        flags = dataclasses.replace(options.flags, cores=self._cores)
        options = dataclasses.replace(options, flags=flags, timeout=_CELL_SECONDS)
        try:
            with capture_output():
                Step(self._session, _IMPORTS + cell, options).run()
        except XlaMagicsError as error:
            if error.interrupted:
                raise KeyboardInterrupt from None
            raise

    def _fit(self, side: int) -> FitResult:
        """Return the fit of the step that makes a square with this side."""
        if side not in self._fits:
            self._session.shell.user_ns["side"] = side
            request = Request(_IMPORTS + _SQUARE, self._target)
            self._fits[side] = run(self._session.shell, request, ProcessLimits(), lambda _: None)
        return self._fits[side]


def preset_names() -> list[str]:
    """Return the names of the TPU's environment variables. A value could hold a host's address."""
    return sorted(name for name in os.environ if re.match(r"(CLOUD_|LIB)?TPU_|XLA_|PJRT_", name))


def _without_private_data(message: str) -> str:
    """Return a short form of an error, without its traceback, paths and addresses."""
    lines = [line for line in message.splitlines() if not line.startswith((" ", "Traceback"))]
    text = _PATH.sub("<path>", " ".join(lines))
    return re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)[:400]
