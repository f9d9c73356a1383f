"""Why a run is slow or growing: a function for each finding, over what the cores reported."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence

from xla_magics.base.figures import KIB, MIB, format_bytes, format_seconds, join_names, plural
from xla_magics.training.events import Activity, Growth, Shapes
from xla_magics.watch import mistakes
from xla_magics.watch.finding import Finding, KernelFacts

# Training, evaluation and a short last batch of each, or a few buckets, stay under these.
_HEALTHY_SHAPES = 6
_HEALTHY_COMPILATIONS = 9
_HEALTHY_ITERATIONS = 19
_HEALTHY_STEPS_IN_GRAPH = 4
_BUCKETS = 4
_LEAST_GRAPHS = 8
_LEAST_READINGS = 5
_STATIC_CACHE = (
    "Pad the prompts on the left to one length, and decode in a loop of your own, which compiles "
    "twice. Before it: `at = (mask.cumsum(1) - 1).clamp(0); mask = F.pad(mask, (0, new), value=1); "
    "cache = StaticCache(config=model.config, max_cache_len=mask.shape[1])`. For each new token: "
    "`ids = model(ids, attention_mask=mask, position_ids=at, past_key_values=cache)"
    ".logits[:, -1:].argmax(-1); at = at[:, -1:] + 1; torch_xla.sync()`."
)


def find(cores: Sequence[Activity], surroundings: KernelFacts) -> list[Finding]:
    findings = {kind: check(cores, surroundings) for kind, check in _CHECKS.items()}
    return [finding for finding in findings.values() if finding]


def _recompiling(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    core = max(cores, key=lambda activity: activity.compiles.count)
    if (generating := core.compiles.in_generate) > _HEALTHY_COMPILATIONS:
        evidence = f"Its inputs grow with each token: {plural(generating, 'compilation')}."
        summary = "`generate` compiles for every token"
        return Finding("recompiling", summary, evidence, _STATIC_CACHE, core.compiles.generate_line)
    shapes = len(core.compiles.shapes_compiled)
    repeats = max(core.compiles.shapes_compiled.values(), default=0)
    by_shape = shapes > _HEALTHY_SHAPES and (
        core.compiles.last_graph > core.graphs / 2 or shapes > 2 * _HEALTHY_SHAPES
    )
    by_graph = repeats > max(_HEALTHY_COMPILATIONS, core.graphs / 5)
    if not (by_shape or by_graph) or core.compiles.seconds < 0.05 * core.seconds:
        return None
    evidence = (
        f"{plural(core.compiles.count, 'compilation')} in {plural(core.steps, 'step')} took "
        f"{format_seconds(core.compiles.seconds)} of {format_seconds(core.seconds)}."
    )
    if len(cores) > 1:
        evidence += " Each core compiles its own, and at every step all wait for the slowest."
    seen = sum(
        (collections.Counter(c.compiles.shapes_seen) for c in cores), collections.Counter[Shapes]()
    )
    if by_shape:
        first = sorted({inputs[0] for inputs in seen if inputs})
        examples = ", ".join(str(list(shape)) for shape in first[:: max(1, len(first) // 3)][:4])
        evidence += f" The input had {len(first)} shapes, such as {examples}."
        fix = _padding_fix(seen)
    else:
        evidence += " The input keeps its shape, so something else changes the graph."
        fix = (
            "Keep shapes fixed inside the step: use `torch.where` or a mask in place of boolean "
            "indexing, and no slice or loop whose size depends on the step."
        )
    return Finding("recompiling", "The step keeps recompiling", evidence, fix, core.model.line)


def _padding_fix(seen: collections.Counter[Shapes]) -> str:
    sizes: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for inputs, count in seen.items():
        for dimension, size in enumerate(inputs[0] if inputs else ()):
            sizes[dimension][size] += count
    varying = [dimension for dimension, counts in sizes.items() if len(counts) > 2]
    if not varying or varying == [0]:
        return "Give every batch the same size: pad short ones, or use `drop_last=True`."
    fixes = [
        f"dimension {dimension} up to the next of {bucket_lengths(sizes[dimension])}"
        for dimension in varying
        if dimension
    ]
    return f"Pad {' and '.join(fixes)}, and use `drop_last=True`."


def bucket_lengths(counts: collections.Counter[int]) -> list[int]:
    """A few multiples of 8 that cover these lengths with the least padding."""
    step = 8 * math.ceil(max(counts) / 128)  # at most 16 to choose from
    *shorter, longest = sorted({math.ceil(length / step) * step for length in counts})

    def padded(buckets: list[int]) -> int:
        return sum(n * next(b for b in buckets if b >= length) for length, n in counts.items())

    choices = itertools.combinations(shorter, min(len(shorter), _BUCKETS - 1))
    return min(([*choice, longest] for choice in choices), key=padded)


def _input_bound(cores: Sequence[Activity], surroundings: KernelFacts) -> Finding | None:
    core = max(cores, key=lambda activity: activity.loading.wait_seconds)
    looping = core.seconds - (core.loading.setup_seconds or 0) - core.compiles.seconds
    share = core.loading.wait_seconds / max(looping, 1e-9)
    if share < 0.4 or core.loading.wait_seconds < 1 or core.steps < _LEAST_GRAPHS:
        return None
    cpu, workers = surroundings.cpu_percent, core.loading.workers or 0
    evidence = (
        f"{min(share, 1):.0%} of the time outside set-up and compilation "
        f"({format_seconds(core.loading.wait_seconds)}) went on waiting for the next batch, with "
        f"`num_workers={workers}`."
    )
    if cpu is not None:
        evidence += f" Host CPU was {cpu:.0f}% busy."
    ahead = "decode and resize once, ahead of time, into an array that all cores share"
    if cpu is not None and cpu > 85:
        fix = f"The host's CPU is full, so more workers will not help: {ahead}."
    else:
        more = max(4, 2 * workers)
        fix = f"Use `num_workers={more}, prefetch_factor=4, persistent_workers=True`, or {ahead}."
    return Finding("input_bound", "The cores wait for data", evidence, fix, core.loading.line)


def _growing_graph(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    core = max(cores, key=lambda activity: activity.unsynced.most_iterations)
    count = max(core.unsynced.most_iterations, core.unsynced.most_steps)
    if core.updates.on_host and not core.updates.on_device:  # there is no graph
        return None
    if count <= _HEALTHY_ITERATIONS and core.unsynced.most_steps <= _HEALTHY_STEPS_IN_GRAPH:
        return None
    return Finding(
        "growing_graph",
        "Many iterations go into one graph",
        f"{count} iterations ran with no step boundary. A TPU compiles them as one program, which "
        "is slow to build and can run out of memory.",
        "End each iteration with `torch_xla.sync()`, or loop over an `MpDeviceLoader`.",
        core.unsynced.line,
    )


def _leak(cores: Sequence[Activity], surroundings: KernelFacts) -> Finding | None:
    for core in cores:
        points = core.growth[-12:]
        device = _rise([(p, p.device_bytes) for p in points], 16 * KIB, MIB)
        # Each compiled graph takes host memory too, and that is another finding.
        settled = [p for p in points if p.compilations == points[-1].compilations]
        # The allocator takes some steps to settle on the room for what is queued and its copies.
        queued = max((p.queued_bytes for p in settled), default=0)
        host = _rise([(p, p.host_bytes) for p in settled], 512 * KIB, 32 * MIB + 2 * queued)
        if device:
            limit, used = surroundings.device_limit, points[-1].device_bytes or 0
            evidence = f"Buffers grow by {format_bytes(device)} a step ({surroundings.source})."
            if limit:
                steps = plural(int((limit - used) / device), "step")
                evidence += f" HBM will be full in at most {steps}."
            return _leak_finding("Device", evidence, points)
        if host:
            evidence = f"Each core's process grows by {format_bytes(host)} a step (measured)."
            if surroundings.host_room:
                steps = plural(int(surroundings.host_room / host / len(cores)), "step")
                evidence += f" RAM will be full in about {steps}."
            return _leak_finding("Host", evidence, settled)
    return None


def _rise(
    points: list[tuple[Growth, int | None]], least_rate: int, least_total: int
) -> float | None:
    """Bytes a step, if memory rose at nearly every reading by more than queued batches explain."""
    known = [(point, size) for point, size in points if size is not None]
    if len(known) < _LEAST_READINGS:
        return None
    # Twice their size, for a TPU's padding.
    rises = [
        (after - before - 2 * max(0, b.queued_bytes - a.queued_bytes), b.step - a.step)
        for (a, before), (b, after) in itertools.pairwise(known)
    ]
    rates, total = sorted(rise / steps for rise, steps in rises), sum(rise for rise, _ in rises)
    is_steady = rates[len(rates) // 5] >= least_rate and total >= least_total
    return rates[len(rates) // 2] if is_steady else None


def _leak_finding(where: str, evidence: str, points: list[Growth]) -> Finding:
    first, last = points[0], points[-1]
    growing = [
        name
        for name, length in last.lengths.items()
        if length - first.lengths.get(name, length) >= (last.step - first.step) / 2
    ]
    if growing:
        evidence += (
            f" {join_names(growing)} {'gets' if len(growing) == 1 else 'get'} longer with it."
        )
    suspect = join_names(growing) if growing else "lists and running totals"
    fix = (
        f"Keep numbers in {suspect}, not tensors or batches: take `loss.item()` inside "
        "`xm.add_step_closure`, and add up `loss.detach()`."
    )
    return Finding("leak", f"{where} memory grows with every step", evidence, fix)


def _host_sync(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    core = max(cores, key=lambda activity: activity.reads.reading_graphs)
    if (
        core.reads.training_graphs < _LEAST_GRAPHS
        or "GradScaler" in core.gpu_code  # which has a finding of its own
        or core.reads.reading_graphs < 0.8 * core.reads.training_graphs
    ):
        return None
    often = f"in {core.reads.reading_graphs} of {plural(core.reads.training_graphs, 'step')}"
    if core.reads.fallback_operators:
        operators = join_names(core.reads.fallback_operators)
        evidence = f"XLA cannot run {operators}, so the step stopped for the CPU {often}."
        fix = f"Replace {operators} with operations of a fixed shape, or move it to the data set."
    elif core.reads.function:
        evidence = f"`{core.reads.function}` read a value, so the host waited {often}."
        fix = "Look for a setting that switches off that function's check or logging."
    else:
        evidence = f"`.item()`, `.cpu()` or a print made the host wait for the device {often}."
        fix = (
            "Write `xla_magics.log(loss=loss)`, which does not wait, and is plotted by the watch. "
            "To print, read it only now and then, in `xm.add_step_closure`."
        )
    return Finding("host_sync", "Every step waits for the host", evidence, fix, core.reads.line)


_CHECKS: dict[str, Callable[[Sequence[Activity], KernelFacts], Finding | None]] = {
    "not_finite": mistakes.not_finite,
    "off_device": mistakes.off_device,
    "gpu_code": mistakes.gpu_code,
    "recompiling": _recompiling,
    "input_bound": _input_bound,
    "growing_graph": _growing_graph,
    "leak": _leak,
    "host_sync": _host_sync,
    "cores_diverged": mistakes.cores_diverged,
    "same_data": mistakes.same_data,
    "same_file": mistakes.same_file,
}
WOULD_NOT_FIT = "would_not_fit"  # found from the graphs, and not from these reports
KINDS = (*_CHECKS, WOULD_NOT_FIT)
REPLICA_KINDS = frozenset({"cores_diverged", "same_data"})
