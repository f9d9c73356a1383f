"""The wordings by which each kind of failure is recognised."""

import enum
import functools
import re
from dataclasses import dataclass

from xla_magics.diagnose.model import Kind
from xla_magics.diagnose.patterns import pattern, to_bytes
from xla_magics.diagnose.setup_errors import SETUP_ERRORS


class Strength(enum.IntEnum):
    """How much a wording proves.

    When a text holds several errors, the strongest is the cause and the rest are its effects.
    """

    NOTHING = 0
    DEATH = 1  # a process died, and does not say why
    TABLE = 2  # the compiler's table of sizes, which it also logs for a step that fits
    VAGUE_SETUP = 3  # a setup error whose words also end other errors
    SETUP = 4
    FRAGMENT = 5  # part of an OOM message, or its name alone
    PROOF = 6  # the words that only an OOM has


# The compiler's table in a line of information, which is no error.
_LOGGED_TABLE = re.compile(
    r"(?:\bI\d{4} \d\d:|\d: I )[^\n]{0,200}?"
    r"(?:Total hbm usage|Program \w+ requirement|Largest program alloc|Unpadded size)"
    r"|program HBM usage:"
)


@dataclass(frozen=True)
class Signature:
    """One wording of one kind of failure."""

    kind: Kind
    form: str  # the name of this wording, which becomes `Report.form`
    phrase: str  # for `pattern`; it starts with plain words, and its groups tell errors apart
    verbatim: str | None = None  # for short phrases: must also match the text as it was written
    compares: bool = False  # its two figures are a need and a limit, and only an excess counts

    @functools.cached_property
    def opening(self) -> str:
        """The plain words that the phrase starts with, in compact form."""
        return re.split(r"[(\[\\.]|SIZE|ON_CHIP|.\?", self.phrase)[0].replace(" ", "")

    def matches(self, compact: str, written: str) -> list[re.Match[str]]:
        """Return each place in the compact text that has this wording."""
        # A substring search is several times faster than a pattern, and nearly always says no.
        if self.opening not in compact:
            return []
        if self.verbatim and not re.search(self.verbatim, written, re.MULTILINE):
            return []
        found = pattern(self.phrase).finditer(compact)
        if self.compares:
            return [match for match in found if to_bytes(match[1]) >= to_bytes(match[2])]
        return list(found)


@dataclass(frozen=True)
class SignatureMatch:
    """One place where a text has a signature's words."""

    signature: Signature
    match: re.Match[str]  # in the compact text

    @property
    def has_figures(self) -> bool:
        return any(self.match.groups())


def _setup_signatures(vague: bool) -> tuple[Signature, ...]:
    return tuple(
        Signature("setup", form, phrase)
        for form, error in SETUP_ERRORS.items()
        if error.is_vague == vague
        for phrase in error.phrases
    )


_SIGNATURES: dict[Strength, tuple[Signature, ...]] = {
    Strength.PROOF: (
        Signature("hbm_compile", "report", "out of memory in memory space hbm (?:.?used SIZE)?"),
        Signature("vmem", "report", "out of memory in memory space ON_CHIP (?:.?used SIZE)?"),
        Signature("host_ram", "offload", "out of memory in memory space host (?:.?used SIZE)?"),
        Signature("hbm_compile", "early", "aborting compilation early because it's unlikely"),
        Signature("hbm_compile", "allocation", r"would exceed memory \(size (?:=(\d{1,24})\))?"),
        Signature("hbm_compile", "temporaries", r"hlo temporaries \(SIZE\) exceeds"),
        Signature("hbm_compile", "sparse_core", "tensorcore hbm usage:? SIZE"),
        Signature("hbm_runtime", "buffer", "attempting to allocate SIZE"),
        Signature("hbm_runtime", "program", "attempting to reserve SIZE"),
        Signature("hbm_runtime", "buffer", "failed to allocate request for SIZE"),
        Signature("hbm_runtime", "buffer", "could not allocate SIZE in memory"),
        Signature("gpu", "torch", "out of memory.? tried to allocate SIZE?"),
        Signature("gpu", "torch", "would exceed allowed memory"),
        Signature("gpu", "tensorflow", "oom when allocating tensor"),
        Signature("gpu", "xla", "out of memory while trying to allocate SIZE?"),
        Signature("host_ram", "xla_cpu", "out of memory allocating SIZE"),
        Signature("host_ram", "allocator", "defaultcpuallocator: (?:can'?t|not enough)"),
        Signature("host_ram", "allocator", "unable to allocate SIZE for an array"),
        Signature("host_ram", "notebook", "tried to allocate more memory than is available"),
        Signature("host_ram", "notebook", "crashed after using all available ram"),
        Signature("host_ram", "shared_memory", "insufficient shared memory"),
        Signature("host_ram", "shared_memory", "workers are out of shared memory"),
    ),
    Strength.FRAGMENT: (
        Signature("hbm_compile", "report", "exceeded hbm capacity"),
        Signature("hbm_compile", "report", "compiletimehbmoom"),
        Signature("hbm_compile", "temporaries", "exceeds available hbm"),
        Signature("vmem", "report", "exceeded (?:scoped)? ON_CHIP (?:capacity|limit)"),
        Signature("vmem", "report", "compiletimescopedvmemoom"),
        Signature("vmem", "report", "scoped allocation with size"),
        Signature("hbm_compile", "early", "unlikely to have enough (?:device)? memory"),
        Signature("hbm_compile", "early", "requires SIZE, has SIZE available", compares=True),
        Signature("hbm_compile", "report", "used SIZE of SIZE hbm", compares=True),
        Signature("vmem", "report", "used SIZE of SIZE ON_CHIP", compares=True),
        Signature("hbm_compile", "report", "program hbm usage: SIZE / SIZE", compares=True),
        Signature("hbm_compile", "report", "out of memory (?:on|in) hbm"),
        Signature("hbm_runtime", "buffer", "error allocating device buffer"),
        Signature("hbm_runtime", "buffer", "that was not possible.? there are SIZE free"),
        Signature("hbm_runtime", "buffer", "runtimebufferallocationfailure"),
        Signature("hbm_runtime", "program", "runtimeprogramallocationfailure"),
        Signature("gpu", "torch", "cuda (?:(?:runtime)? error (?::|.2.:))? out of memory"),
        Signature("gpu", "torch", r"tried to allocate SIZE [.(] gpu \d"),
        Signature("gpu", "driver", "cuda_error_out_of_memory"),
        Signature("gpu", "driver", "_status_alloc_failed"),
        Signature("gpu", "torch", "outofmemoryerror: (?:allocation on device|hip|xpu)"),
        Signature("gpu", "torch", "mps backend out of memory"),
        Signature("gpu", "xla", "_bfc.? ran out of memory trying to allocate SIZE?"),
        Signature("host_ram", "shared_memory", "killed by signal: bus error"),
        Signature("host_ram", "shared_memory", "unable to (?:write to file </torch_|allocate sh)"),
        Signature("host_ram", "allocator", "cannot allocate memory (?!in static tls)"),
        Signature("host_ram", "allocator", "you tried to allocate SIZE"),
        Signature("host_ram", "allocator", "c10 out of memory"),
        Signature("host_ram", "allocator", "could not allocate memory (?:for|to change) tensor"),
        Signature("host_ram", "allocator", "std::bad_alloc"),
        Signature(
            "host_ram",
            "allocator",
            "memoryerror",
            verbatim=r"MemoryError(?<![A-Za-z]MemoryError)(?<!except MemoryError)(?![\w,)])",
        ),
        Signature("host_ram", "oom_killer", "out of memory: kill"),
        Signature("host_ram", "oom_killer", "oomkilled", verbatim=r"OOMKilled(?!\W{1,4}false)"),
        Signature("host_ram", "oom_killer", "oom-kill", verbatim=r"oom-kill(?::| event)"),
    ),
    Strength.SETUP: _setup_signatures(vague=False),
    Strength.VAGUE_SETUP: _setup_signatures(vague=True),
    Strength.TABLE: (
        Signature("hbm_compile", "report", "total hbm usage >"),
        Signature("hbm_compile", "report", "program hbm requirement"),
        Signature("hbm_compile", "report", "largest program allocations in hbm"),
        Signature("vmem", "report", "largest program allocations in [vs]mem"),
        Signature("hbm_compile", "tail", "unpadded size: SIZE"),
    ),
    Strength.DEATH: (
        Signature("host_ram", "worker_killed", "killed by signal: killed"),
        Signature("host_ram", "worker_died", r"dataloader worker \(pid.{0,80} exited unexpectedly"),
        Signature("host_ram", "killed", "sigkill"),
        Signature("host_ram", "killed", "signal", verbatim=r"signal:?\s+9\b"),
        Signature("host_ram", "killed", "exitcode", verbatim=r"code\W{1,6}(?:137|-9)\b"),
        Signature("host_ram", "killed", "exitstatus", verbatim=r"status\W{1,6}(?:137|-9)\b"),
        Signature("host_ram", "killed", "killed", verbatim=r"Killed(?:(?<![^\n]Killed)\s*?$| {3})"),
        Signature("host_ram", "died", "brokenprocesspool"),
        Signature("host_ram", "died", "process pool was terminated abruptly"),
        Signature("host_ram", "died", "kernel (?:appears to have died|died)"),
    ),
}  # fmt: skip

# In a long log, one search for each of these rules out most of the signatures.
_SHARED_STEMS = (
    "alloc",
    "already",
    "cuda",
    "exceed",
    "hbm",
    "kill",
    "memory",
    "ofmemory",
    "process",
)


@functools.cache
def _possible_without(stems: tuple[str, ...]) -> dict[Strength, list[Signature]]:
    """Return the signatures that can match a text which has none of these stems."""
    return {
        strength: [sign for sign in signatures if not any(stem in sign.opening for stem in stems)]
        for strength, signatures in _SIGNATURES.items()
    }


def strongest_in(compact: str, written: str, above: Strength) -> Strength:
    """Return the strength of a text's strongest sign, or NOTHING unless it is above `above`."""
    absent = tuple(stem for stem in _SHARED_STEMS if stem not in compact)
    for strength, signatures in _possible_without(absent).items():
        is_found = strength > above and any(sign.matches(compact, written) for sign in signatures)
        if is_found and not (strength is Strength.TABLE and _LOGGED_TABLE.search(written)):
            return strength
    return Strength.NOTHING


def errors_in(compact: str, written: str, raw: str) -> list[SignatureMatch]:
    """Return every proof of an OOM, in order; failing that, the one most telling weaker sign.

    The text comes in three forms: compact, as it was written, and raw with its log prefixes.
    """
    for strength, signatures in _SIGNATURES.items():
        found = [
            SignatureMatch(signature, match)
            for signature in signatures
            for match in signature.matches(compact, written)
        ]
        if not found or (strength is Strength.TABLE and _LOGGED_TABLE.search(raw)):
            continue
        # Of several setup errors the earliest counts: what follows it is its teardown.
        if strength in (Strength.PROOF, Strength.SETUP):
            found.sort(key=lambda error: error.match.start())
        return found if strength is Strength.PROOF else found[:1]
    return []
