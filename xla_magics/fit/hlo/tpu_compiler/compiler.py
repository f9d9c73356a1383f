"""The kernel's side of a compile: it hands a graph to libtpu, and gets its memory or its OOM.

Each compile has a process of its own, which runs `pjrt`. So a crash in libtpu, or a compile that
fills the host's RAM, costs the user only a message and never the kernel.
"""

import contextlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from xla_magics.base.environment import compiler_flags
from xla_magics.base.figures import format_bytes
from xla_magics.base.installation import packaged_libtpu
from xla_magics.base.processes import describe_exit, end_child, start_child
from xla_magics.base.targets import Target
from xla_magics.fit.hlo.live_ranges import Assignment, Buffer, Memory, Moment
from xla_magics.fit.hlo.tpu_compiler import stages
from xla_magics.fit.hlo.tpu_compiler.cache import Cache
from xla_magics.fit.hlo.tpu_compiler.stages import CompileStage
from xla_magics.fit.process_limits import NoAnswer, OutOfRam, ProcessLimits

_ANSWER_FORMAT = 2  # part of the cache key, so that an answer with other fields is a miss
_ADVICE_IF_SHARDED = (
    " If the graph is a validation loss over a sharded vocabulary, a TPU's compile may run away "
    "too: add `--xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000` to `LIBTPU_INIT_ARGS`."
)
_OUT_OF_MEMORY = re.compile(
    r"Ran out of memory|would exceed memory|exceeds available HBM|RESOURCE_EXHAUSTED|Hbm ?Oom"
)


class CompilerOutOfRam(NoAnswer):
    """The compiler was stopped for taking too much of the host's RAM, so there is no verdict."""


@dataclass(frozen=True)
class Compiled:
    """The compiler's answer for one graph."""

    memory: Memory | None  # None if the graph does not fit
    report: str  # the compiler's error, if it does not fit
    assignment: Assignment | None  # only if the compile was stopped once it had assigned buffers
    seconds: float  # that the compile took, even if this answer came from the cache
    cached: bool


class Compiler:
    """Compiles graphs for one target with libtpu, within the limits on processes and RAM.

    Making one raises `NoAnswer` if libtpu is not where it should be.
    """

    def __init__(self, target: Target, cores: int, sharded: bool, budget: ProcessLimits) -> None:
        self._library, self.version = _find_libtpu()
        self._target = target
        self._limits = budget
        self._cache = Cache()
        self._job = {"target": target.name, "cores": cores, "sharded": sharded}
        self.seconds: list[float] = []  # of each compile that the cache did not spare
        self._flags = compiler_flags(target.generation, os.environ)

    def compile(self, hlo: bytes, finish: bool = False) -> Compiled:
        """Return the compiler's answer for an encoded HloModuleProto, or raise `NoAnswer`.

        The compile is stopped once its buffers are assigned, unless it is asked to `finish`.
        """
        answer, cached = self._cached_or_compiled(
            hlo, stages.FINISHED if finish else stages.ASSIGNED
        )
        if not cached:
            self.seconds.append(answer["seconds"])
        memory = Memory(**answer["memory"]) if "memory" in answer else None
        assignment = None
        if memory and "peak" in answer:
            peak = tuple(Buffer(**buffer) for buffer in answer["peak"])
            course = tuple(Moment(**moment) for moment in answer["course"])
            assignment = Assignment(memory, peak, course, answer["summary"])
        return Compiled(memory, answer.get("error", ""), assignment, answer["seconds"], cached)

    def _cached_or_compiled(self, hlo: bytes, stage: CompileStage) -> tuple[dict[str, Any], bool]:
        """Return the answer for a graph, and whether it came from the cache."""
        flags = self._flags, os.environ.get("XLA_FLAGS"), stage.flags, _ANSWER_FORMAT
        key = xxhash.xxh3_128_hexdigest(json.dumps([self._job, self.version, flags]).encode() + hlo)
        if (answer := self._cache.get(key)) is not None:
            return answer, True
        answer = self._run_within_ram(hlo, stage)
        if "error" in answer and not _OUT_OF_MEMORY.search(answer["error"]):
            raise NoAnswer(f"The TPU compiler rejected the step: {answer['error'][:1500]}")
        self._cache.put(key, answer)
        return answer, False

    def _run_within_ram(
        self, hlo: bytes, stage: CompileStage, alone: bool = False
    ) -> dict[str, Any]:
        """Compile a graph. If RAM runs out while other processes share it, try once more alone."""
        try:
            with self._limits.slot(alone):
                return self._run(hlo, stage)
        except OutOfRam as error:
            used = error.used_bytes
            should_retry_alone = error.had_company and not alone
        if should_retry_alone:
            return self._run_within_ram(hlo, stage, alone=True)
        max_ram = self._limits.ram_limit
        why = "before the machine ran out"
        cure = (
            "Free some RAM (`%tpu_reset` stops the cores), or ask about a model with fewer layers."
        )
        if max_ram and used > max_ram:
            why = "over `--max-ram`"
        elif not max_ram and used > (stage.ram_limit or used):
            why, cure = "far more than is usual", "`--max-ram` allows more."
        if self._job["sharded"]:
            cure += _ADVICE_IF_SHARDED
        raise CompilerOutOfRam(
            f"The compiler was stopped at {format_bytes(used)} of host RAM, {why}. That says "
            f"nothing about the TPU's memory. {cure}"
        )

    def _run(self, hlo: bytes, stage: CompileStage) -> dict[str, Any]:
        """Run one compiler process up to the stage, or else to its end, and return its answer."""
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="tpu_fit-") as name:
            folder = Path(name)
            (folder / "graph.pb").write_bytes(hlo)
            job = self._job | {"library": self._library}
            (folder / "job.json").write_text(json.dumps(job))
            with open(folder / "log", "wb") as log:
                process = start_child(
                    "xla_magics.fit.hlo.tpu_compiler.pjrt",
                    folder,
                    self._environment(folder, stage),
                    stderr=log,
                )
            try:
                if (answer := self._read_at_stage(stage, process, folder / stages.DUMPS)) is None:
                    self._limits.watch(process.pid, lambda timeout: _has_ended(process, timeout))
            finally:
                end_child(process)
            if answer is None:
                if not (folder / "answer.json").exists():
                    raise NoAnswer(self._describe_crash(process.returncode, folder / "log"))
                answer = dict(json.loads((folder / "answer.json").read_text()))
        return answer | {"seconds": time.monotonic() - started}

    def _read_at_stage(
        self, stage: CompileStage, process: subprocess.Popen[bytes], dumps: Path
    ) -> dict[str, Any] | None:
        """Wait until the compile reaches the stage or ends, and return what its dumps tell.

        With None, the compile must run on to its end.
        """
        self._limits.watch(
            process.pid,
            lambda timeout: _has_ended(process, timeout) or stage.is_reached(dumps),
            stage.ram_limit,
        )
        process.send_signal(signal.SIGSTOP)  # generating code would take gigabytes while we read
        try:
            return stage.read(dumps)
        finally:
            process.send_signal(signal.SIGCONT)

    def _environment(self, folder: Path, stage: CompileStage) -> dict[str, str]:
        """Return the environment in which libtpu compiles for the target and takes no TPU."""
        # The host's own TPU_* variables describe its chips, not the target's.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("TPU_")}
        inherited["XLA_FLAGS"] = f"{inherited.get('XLA_FLAGS', '')} {stage.flags}".strip()
        return inherited | {
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "LIBTPU_INIT_ARGS": self._flags,
            "TPU_ACCELERATOR_TYPE": self._target.accelerator_type,
            "TPU_LOG_DIR": str(folder),
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
        }

    def _describe_crash(self, code: int, log: Path) -> str:
        """Return the message for a compiler that gave no answer, with its log's telling lines."""
        lines = log.read_text(errors="replace").splitlines()
        fatal = [line for line in lines if re.match(r"F\d{4} |ERROR", line)]
        return "\n".join(
            [
                f"The TPU compiler (libtpu {self.version}) crashed: it {describe_exit(code)}, "
                "so the step was not judged.",
                *(line[:400] for line in fatal[:2] or lines[-3:]),
            ]
        )


def _has_ended(process: subprocess.Popen[bytes], timeout: float) -> bool:
    """Whether the process has ended, after waiting up to `timeout` seconds for that."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None


def _find_libtpu() -> tuple[str, str]:
    """Return the path of the libtpu that torch_xla would load, and its version.

    A library that no package accounts for is described by its size and path instead.
    """
    packaged = packaged_libtpu()
    path = os.environ.get("TPU_LIBRARY_PATH") or packaged
    assert path, "ask `has_libtpu` first"
    if not os.path.isfile(path):
        cure = "Reinstall it" if path == packaged else "Correct or unset `TPU_LIBRARY_PATH`"
        raise NoAnswer(f"The TPU compiler, libtpu, is not at {path}. {cure}.")
    if path == packaged:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return path, importlib.metadata.version("libtpu")
    return path, f"of {os.path.getsize(path)} bytes at {path}"
