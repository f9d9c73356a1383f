"""The kernel's side of the compiler process: a graph in, its memory or its OOM out."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from xla_magics.base.environment import compiler_flags
from xla_magics.base.figures import format_bytes
from xla_magics.base.processes import describe_exit, end_child, start_child
from xla_magics.base.targets import Target
from xla_magics.errors import XlaMagicsError
from xla_magics.fit.budget import Budget, OutOfRam
from xla_magics.fit.cache import Cache

_OUT_OF_MEMORY = re.compile(
    r"Ran out of memory|would exceed memory|exceeds available HBM|RESOURCE_EXHAUSTED|Hbm ?Oom"
)


class CompileFailed(XlaMagicsError):
    """The compiler gave no answer about memory."""


@dataclass(frozen=True)
class Memory:
    """The compiler's analysis of one program, in bytes on one core."""

    code: int
    arguments: int
    outputs: int
    aliased: int  # outputs that take over a donated argument
    temporaries: int

    @property
    def total(self) -> int:
        return self.arguments + self.outputs - self.aliased + self.temporaries + self.code


@dataclass(frozen=True)
class Compiled:
    memory: Memory | None  # None when the compiler ran out of it
    report: str  # its error
    seconds: float  # of the compile, whenever that was
    cached: bool


class Compiler:
    def __init__(self, target: Target, cores: int, sharded: bool, budget: Budget) -> None:
        self._library, self.version = _find_libtpu()
        self._target = target
        self._budget = budget
        self._cache = Cache()
        self._job = {"target": target.name, "cores": cores, "sharded": sharded}
        self._flags = compiler_flags(target.generation, os.environ)

    def compile(self, hlo: bytes) -> Compiled:
        settings = json.dumps([self._job, self.version, self._flags, os.environ.get("XLA_FLAGS")])
        key = xxhash.xxh3_128_hexdigest(settings.encode() + hlo)
        answer = self._cache.get(key)
        cached = answer is not None
        if answer is None:
            answer = self._run_within_ram(hlo)
            if "error" in answer and not _OUT_OF_MEMORY.search(answer["error"]):
                raise CompileFailed(f"The TPU compiler rejected the step: {answer['error'][:1500]}")
            self._cache.put(key, answer)
        memory = Memory(**answer["stats"]) if "stats" in answer else None
        return Compiled(memory, answer.get("error", ""), answer["seconds"], cached)

    def _run_within_ram(self, hlo: bytes, alone: bool = False) -> dict[str, Any]:
        try:
            with self._budget.slot(alone):
                return self._run(hlo)
        except OutOfRam as error:
            used, try_alone = error.used_bytes, error.had_company and not alone
        if try_alone:
            return self._run_within_ram(hlo, alone=True)
        limit = self._budget.ram_limit
        why = "over `--max-ram`" if limit and used > limit else "before the machine ran out"
        raise CompileFailed(
            f"The compiler was stopped at {format_bytes(used)} of host RAM, {why}. That says "
            "nothing about the TPU's memory. Free some RAM (`%tpu_reset` stops the cores), "
            "or ask about a model with fewer layers."
        )

    def _run(self, hlo: bytes) -> dict[str, Any]:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="tpu_fit-") as name:
            folder = Path(name)
            (folder / "graph.pb").write_bytes(hlo)
            job = self._job | {"library": self._library}
            (folder / "job.json").write_text(json.dumps(job))
            with open(folder / "log", "wb") as log:
                process = start_child("pjrt", folder, self._environment(folder), stderr=log)
            try:
                self._budget.watch(process.pid, lambda timeout: _has_ended(process, timeout))
            finally:
                end_child(process)
            if not (folder / "answer.json").exists():
                raise CompileFailed(self._describe_crash(process.returncode, folder / "log"))
            answer: dict[str, Any] = json.loads((folder / "answer.json").read_text())
        return answer | {"seconds": time.monotonic() - started}

    def _environment(self, folder: Path) -> dict[str, str]:
        # The host's own TPU_* variables describe its chips, not the target's.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("TPU_")}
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
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None


def _find_libtpu() -> tuple[str, str]:
    """The library that torch_xla would load, and its version. Importing the package has effects."""
    spec = importlib.util.find_spec("libtpu")
    packaged = str(Path(spec.origin).with_name("libtpu.so")) if spec and spec.origin else None
    path = os.environ.get("TPU_LIBRARY_PATH") or packaged
    if path is None or not os.path.isfile(path):
        problem = "is not installed" if path is None else f"is not at {path}"
        raise XlaMagicsError(
            f"`%tpu_fit` needs the TPU compiler, libtpu, which {problem}. "
            "`pip install libtpu==0.0.17` goes with torch_xla 2.8, and 0.0.21 with 2.9."
        )
    if path == packaged:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return path, importlib.metadata.version("libtpu")
    return path, f"of {os.path.getsize(path)} bytes at {path}"
