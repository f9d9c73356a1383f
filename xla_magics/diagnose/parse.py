"""The parser, which finds the error in a text and reads its figures."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from xla_magics.diagnose import clean, traceback_facts
from xla_magics.diagnose.allocations import (
    listed_allocations,
    refused_allocation,
    tensorflow_allocation,
)
from xla_magics.diagnose.model import Kind, Report
from xla_magics.diagnose.patterns import find_size, pattern
from xla_magics.diagnose.signatures import Signature, SignatureMatch, errors_in

_UNPROVEN_FORMS = ("tail", "killed", "died", "worker_killed", "worker_died")
_GPU_SIGNS = r"device:(?:xla_)?gpu|gpu_\d_bfc|bufferassignment oom"
_LEAD_IN = 200  # some figures come just before the words that a message is known by


@dataclass(frozen=True)
class _LastError:
    """The last error in a text, whose copies run from `start` to the text's end."""

    signature: Signature
    start: int  # in the compact text
    follows_another: bool  # a different error came before it


def parse(text: str, traceback: str = "") -> Report:
    """Return what the error in a text says, or a report of the kind "none".

    `traceback` has an exception's frames, which its text lacks.
    """
    lines = clean.plain_lines(text)
    written = clean.without_source(lines)
    compact = clean.compact(written)
    folded = clean.fold_case(compact)
    errors = errors_in(folded, written, text)
    if not errors:
        return Report("none", "none")
    last = _last_error(errors)
    signature = last.signature
    if signature.form in ("died", "worker_died"):
        cause = traceback_facts.earlier_error(written)
        if cause:
            return Report("none", "none", earlier_error=cause)
    report = _read_figures(signature, folded[last.start :])
    if signature.form == "removed":
        report = replace(report, missing_name=errors[0].match[1])
    if report.kind != "setup" and signature.kind != "host_ram" and not report.allocations:
        report = _with_listed_allocations(report, compact[last.start :], written)
    if last.follows_another:
        gap = "The text holds more than one out-of-memory error. This is the last."
        report = replace(report, gaps=(*report.gaps, gap))
    evaluates, gathers = traceback_facts.phase_of(traceback or written)
    with_source = clean.fold_case(clean.compact(lines + traceback))
    return replace(
        report,
        dialect=traceback_facts.dialect_of(report, with_source),
        in_evaluation=evaluates,
        gathers_predictions=gathers,
    )


def _last_error(errors: list[SignatureMatch]) -> _LastError:
    """Return the last of the errors, taken together with the copies that other cores printed."""
    # A copy that was cut off before its figure is no new error.
    with_figures = {error.signature for error in errors if error.has_figures}
    errors = [error for error in errors if error.has_figures or error.signature not in with_figures]
    last = first_copy = errors[-1]
    end_of_other = 0
    for error in reversed(errors):
        if not _is_copy(error, last):
            end_of_other = error.match.end()
            break
        first_copy = error
    signature, follows_another = last.signature, end_of_other > 0
    if not follows_another and (not last.has_figures or signature.compares):
        return _LastError(signature, start=0, follows_another=False)
    lead_in = _LEAD_IN if signature.form == "allocation" or not follows_another else 0
    start = max(end_of_other, first_copy.match.start() - lead_in)
    return _LastError(signature, start, follows_another)


def _is_copy(error: SignatureMatch, original: SignatureMatch) -> bool:
    """Whether two errors are one: the same words with the same figures, or two of one form."""
    ours, theirs = error.signature, original.signature
    if ours == theirs:
        return error.match.groups() == original.match.groups()
    return (ours.kind, ours.form) == (theirs.kind, theirs.form)


def _read_figures(signature: Signature, message: str) -> Report:
    """Return a report with the figures that a message with this signature can have."""
    kind = _settle_kind(signature, message)
    report = Report(kind, signature.form, ambiguous=signature.form in _UNPROVEN_FORMS)
    reader = _read_compile if signature.form == "offload" else _READERS.get(signature.kind)
    return reader(report, message) if reader else report


def _with_listed_allocations(report: Report, compact: str, written: str) -> Report:
    allocations, shuffled = listed_allocations(compact, written, report.space)
    gaps = report.gaps
    if shuffled:
        gap = "Copies of the report are mixed: shapes are matched by size, and sources left out."
        gaps = (*gaps, gap)
    return replace(report, allocations=allocations, gaps=gaps)


def _settle_kind(signature: Signature, message: str) -> Kind:
    """Return the kind of memory that ran out, since several kinds share some wordings."""
    if signature.form == "allocation" and pattern("space=ON_CHIP").search(message):
        return "vmem"
    device = pattern("device:([cgt]pu).{0,12} by allocator").search(message)
    if signature.form == "tensorflow" and device:
        kinds: dict[str, Kind] = {"cpu": "host_ram", "gpu": "gpu", "tpu": "hbm_runtime"}
        return kinds[device[1]]
    if signature.form in ("buffer", "xla_cpu") and pattern(_GPU_SIGNS).search(message):
        return "gpu"
    return signature.kind


def _read_compile(report: Report, message: str) -> Report:
    """Return the report with the figures of a failure to compile."""
    if report.form == "allocation":
        requested = find_size(message, r"\(size=(\d{1,24})\) would exceed")
        return replace(
            report,
            requested_bytes=requested,
            capacity_bytes=find_size(message, r"would exceed memory \(size=(\d{1,24})\)"),
            allocations=refused_allocation(message, requested),
            ambiguous="space=" not in message,
            space=_on_chip_space(message) if report.kind == "vmem" else None,
        )
    if report.form == "sparse_core":
        return replace(
            report,
            capacity_bytes=find_size(message, "exceeding available bytes:? SIZE"),
            program_bytes=find_size(message, "tensorcore hbm usage:? SIZE"),
            sparse_core_bytes=find_size(message, "sparsecore hbm usage:? SIZE"),
        )
    report = replace(
        _read_totals(report, message),
        used_bytes=find_size(
            message,
            "used SIZE of .{0,16} (?:hbm|host|ON_CHIP)",
            "space (?:hbm|host|ON_CHIP) .? used SIZE",
            r"hlo temporaries \(SIZE\)",
            "scoped allocation with size SIZE",
            "requires SIZE, has",
            "program hbm usage: SIZE /",
        ),
        capacity_bytes=find_size(
            message,
            "of SIZE (?:hbm|host|ON_CHIP)",
            r"used [\d.]{1,12}[kmgt] of SIZE",
            r"available hbm \(SIZE\)",
            "and limit SIZE",
            ", has SIZE available",
            "program hbm usage: .{0,16} / SIZE",
        ),
        exceeded_bytes=find_size(message, "(?:hbm|host|ON_CHIP) (?:capacity|limit) by SIZE"),
    )
    if report.kind == "vmem":
        found = re.search(r"onstackfor%?([a-z_-]{1,60})", message)
        return replace(report, space=_on_chip_space(message), operation=found[1] if found else None)
    if report.kind == "hbm_compile" and None in (report.used_bytes, report.capacity_bytes):
        gap = "The line with the totals (`Used … of … hbm`) is missing or cut: paste it for more."
        return replace(report, gaps=(gap,))
    return report


def _on_chip_space(message: str) -> str | None:
    match = pattern(r"(?:space=?|exceeded(?:scoped)?|\d[kmgb]|allocations in)(ON_CHIP)").search(
        message
    )
    return match[1] if match else None


def _read_totals(report: Report, message: str) -> Report:
    """Return the report with the table that follows a compiler's headline, or some runtimes'."""
    table = message.partition("totalhbmusage")[2]
    program = find_size(table, "program SIZE") or find_size(message, "program hbm requirement SIZE")
    padded = find_size(message, r"\) padded \(SIZE\)")
    unpadded = find_size(message, r"unpadded \(SIZE\)")
    return replace(
        report,
        reserved_bytes=find_size(
            table.partition("programhbm")[0], r"reserved (?:\([a-z/]{1,40}\))? SIZE"
        ),
        program_bytes=program or None,
        argument_bytes=find_size(table, "arguments SIZE"),
        output_bytes=find_size(message, "output size:? SIZE"),
        padding_bytes=None if padded is None or unpadded is None else max(0, padded - unpadded),
        fragmentation_bytes=find_size(message, r"% fragmentation \(SIZE\)"),
    )


def _read_runtime(report: Report, message: str) -> Report:
    """Return the report with the figures of a buffer or a program that a TPU had no room for."""
    return replace(
        _read_totals(report, message),
        requested_bytes=find_size(
            message,
            r"request for [\d.]{1,12} [a-z]{1,3} \(SIZE\)",
            "(?:attempting to (?:allocate|reserve)|request for|could not allocate) SIZE",
        ),
        free_bytes=find_size(
            message,
            "there (?:are|is) (?:only)? SIZE free",
            "[;,.] (?:only)? SIZE (?:available|free)",
        ),
        contiguous_bytes=find_size(
            message, "contiguous region of free memory is SIZE", "and SIZE reservable"
        ),
        capacity_bytes=find_size(message, "hbm capacity SIZE"),
    )


def _read_gpu(report: Report, message: str) -> Report:
    allocated = find_size(
        message, "; SIZE already allocated", "memory SIZE is allocated", "currently allocated: SIZE"
    )
    cached = find_size(message, "and SIZE is reserved by pytorch but unallocated", "; SIZE cached")
    reserved = find_size(message, "; SIZE reserved in total")
    if reserved is not None and allocated is not None:
        cached = max(0, reserved - allocated)
    return replace(
        report,
        requested_bytes=find_size(message, "(?:tried|trying) to allocate SIZE", "requested: SIZE"),
        capacity_bytes=find_size(
            message, "; SIZE total capacity", "total capaci?ty of SIZE", "device limit: SIZE"
        ),
        free_bytes=find_size(
            message, "; SIZE free", "of which SIZE is free", r"according to cuda\): SIZE"
        ),
        torch_allocated_bytes=allocated,
        torch_cached_bytes=cached,
        allocations=tensorflow_allocation(message),
    )


def _read_host(report: Report, message: str) -> Report:
    requested = find_size(message, "(?:(?:tried|trying|unable) to allocate|memory allocating) SIZE")
    return replace(report, requested_bytes=requested)


_READERS: dict[Kind, Callable[[Report, str], Report]] = {
    "hbm_compile": _read_compile,
    "vmem": _read_compile,
    "hbm_runtime": _read_runtime,
    "gpu": _read_gpu,
    "host_ram": _read_host,
}
