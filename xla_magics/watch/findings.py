"""Finds out why a run is slow or keeps growing, from what the cores reported.

Each check takes every core's `Activity` and the kernel's facts, and returns a `Finding` or None.
`find` runs the checks in this module and those in `mistakes`.
"""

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
_BUCKETS = 4  # how many lengths we advise padding to
_LEAST_GRAPHS = 8  # a shorter run says too little about its steady state

# What is worth a finding.
_LEAST_COMPILING_SHARE = 0.05  # of the run's time
_LEAST_WAITING_SHARE = 0.4  # of the loop's time
_LEAST_WAITING_SECONDS = 1
_LEAST_READING_SHARE = 0.8  # of the training steps
_FULL_CPU_PERCENT = 85

# A leak is judged on the latest readings of memory. Rates are bytes a step.
_LEAST_READINGS = 5
_MOST_READINGS = 12
_LEAST_DEVICE_RATE = 16 * KIB
_LEAST_DEVICE_RISE = MIB
_LEAST_HOST_RATE = 512 * KIB
_LEAST_HOST_RISE = 32 * MIB

_STATIC_CACHE_FIX = (
    "Pad the prompts on the left to one length, and decode in a loop of your own, which compiles "
    "twice. Before it: `at = (mask.cumsum(1) - 1).clamp(0); mask = F.pad(mask, (0, new), value=1); "
    "cache = StaticCache(config=model.config, max_cache_len=mask.shape[1])`. For each new token: "
    "`ids = model(ids, attention_mask=mask, position_ids=at, past_key_values=cache)"
    ".logits[:, -1:].argmax(-1); at = at[:, -1:] + 1; torch_xla.sync()`."
)


def find(cores: Sequence[Activity], facts: KernelFacts) -> list[Finding]:
    """Run every check on the cores' reports, which are in the order of their ranks."""
    findings = (check(cores, facts) for check in _CHECKS.values())
    return [finding for finding in findings if finding]


def _recompiling(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find a step that is compiled again and again, for new shapes or for another reason."""
    core = max(cores, key=lambda activity: activity.compiles.count)
    compiles = core.compiles
    if compiles.in_generate > _HEALTHY_COMPILATIONS:
        count = plural(compiles.in_generate, "compilation")
        return Finding(
            kind="recompiling",
            summary="`generate` compiles for every token",
            evidence=f"Its inputs grow with each token: {count}.",
            fix=_STATIC_CACHE_FIX,
            line=compiles.generate_line,
        )

    shape_count = len(compiles.shapes_compiled)
    has_compiled_lately = compiles.last_graph > core.graphs / 2
    shapes_vary = shape_count > _HEALTHY_SHAPES and (
        has_compiled_lately or shape_count > 2 * _HEALTHY_SHAPES
    )
    most_for_one_shape = max(compiles.shapes_compiled.values(), default=0)
    graph_varies = most_for_one_shape > max(_HEALTHY_COMPILATIONS, core.graphs / 5)
    is_cheap = compiles.seconds < _LEAST_COMPILING_SHARE * core.seconds
    if not (shapes_vary or graph_varies) or is_cheap:
        return None

    evidence = (
        f"{plural(compiles.count, 'compilation')} in {plural(core.steps, 'step')} took "
        f"{format_seconds(compiles.seconds)} of {format_seconds(core.seconds)}."
    )
    if len(cores) > 1:
        evidence += " Each core compiles its own, and at every step all wait for the slowest."
    if shapes_vary:
        seen = collections.Counter[Shapes]()
        for each in cores:
            seen += collections.Counter(each.compiles.shapes_seen)
        evidence += f" {_describe_shapes(seen)}"
        fix = _padding_fix(seen)
    else:
        evidence += " The input keeps its shape, so something else changes the graph."
        fix = (
            "Keep shapes fixed inside the step: use `torch.where` or a mask in place of boolean "
            "indexing, and no slice or loop whose size depends on the step."
        )
    return Finding("recompiling", "The step keeps recompiling", evidence, fix, core.model.line)


def _describe_shapes(seen: collections.Counter[Shapes]) -> str:
    """Return a sentence on the shapes of the model's first input, with examples across them."""
    shapes = sorted({inputs[0] for inputs in seen if inputs})
    stride = max(1, len(shapes) // 3)
    examples = ", ".join(str(list(shape)) for shape in shapes[::stride][:4])
    return f"The input had {len(shapes)} shapes, such as {examples}."


def _padding_fix(seen: collections.Counter[Shapes]) -> str:
    """Return advice on padding the model's first input, given how often each shape came."""
    sizes: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for inputs, count in seen.items():
        if not inputs:
            continue
        for dimension, size in enumerate(inputs[0]):
            sizes[dimension][size] += count
    varying = [dimension for dimension, counts in sizes.items() if len(counts) > 2]
    if not varying or varying == [0]:
        return "Give every batch the same size: pad short ones, or use `drop_last=True`."
    fixes = [
        f"dimension {dimension} up to the next of {bucket_lengths(sizes[dimension])}"
        for dimension in varying
        if dimension != 0  # the batch's, which `drop_last` keeps fixed
    ]
    return f"Pad {' and '.join(fixes)}, and use `drop_last=True`."


def bucket_lengths(counts: collections.Counter[int]) -> list[int]:
    """Return a few multiples of 8 that cover these lengths with the least padding."""
    spacing = 8 * math.ceil(max(counts) / 128)  # leaves at most 16 to choose from
    *shorter, longest = sorted({math.ceil(length / spacing) * spacing for length in counts})

    def total_padded_length(buckets: list[int]) -> int:
        total = 0
        for length, count in counts.items():
            total += count * next(bucket for bucket in buckets if bucket >= length)
        return total

    choices = itertools.combinations(shorter, min(len(shorter), _BUCKETS - 1))
    return min(([*choice, longest] for choice in choices), key=total_padded_length)


def _input_bound(cores: Sequence[Activity], facts: KernelFacts) -> Finding | None:
    """Find a loop that spends much of its time waiting for the next batch."""
    core = max(cores, key=lambda activity: activity.loading.wait_seconds)
    loop_seconds = core.seconds - (core.loading.setup_seconds or 0) - core.compiles.seconds
    share = core.loading.wait_seconds / max(loop_seconds, 1e-9)
    if (
        share < _LEAST_WAITING_SHARE
        or core.loading.wait_seconds < _LEAST_WAITING_SECONDS
        or core.steps < _LEAST_GRAPHS
    ):
        return None
    cpu = facts.cpu_percent
    workers = core.loading.workers or 0
    evidence = (
        f"{min(share, 1):.0%} of the time outside set-up and compilation "
        f"({format_seconds(core.loading.wait_seconds)}) went on waiting for the next batch, with "
        f"`num_workers={workers}`."
    )
    if cpu is not None:
        evidence += f" Host CPU was {cpu:.0f}% busy."
    prepare_ahead = "decode and resize once, ahead of time, into an array that all cores share"
    if cpu is not None and cpu > _FULL_CPU_PERCENT:
        fix = f"The host's CPU is full, so more workers will not help: {prepare_ahead}."
    else:
        more = max(4, 2 * workers)
        settings = f"num_workers={more}, prefetch_factor=4, persistent_workers=True"
        fix = f"Use `{settings}`, or {prepare_ahead}."
    return Finding("input_bound", "The cores wait for data", evidence, fix, core.loading.line)


def _growing_graph(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find a loop that never syncs, so that many iterations are compiled as one graph."""
    core = max(cores, key=lambda activity: activity.unsynced.most_iterations)
    count = max(core.unsynced.most_iterations, core.unsynced.most_steps)
    if core.updates.on_host and not core.updates.on_device:  # there is no graph
        return None
    if count <= _HEALTHY_ITERATIONS and core.unsynced.most_steps <= _HEALTHY_STEPS_IN_GRAPH:
        return None
    return Finding(
        kind="growing_graph",
        summary="Many iterations go into one graph",
        evidence=(
            f"{count} iterations ran with no step boundary. A TPU compiles them as one program, "
            "which is slow to build and can run out of memory."
        ),
        fix="End each iteration with `torch_xla.sync()`, or loop over an `MpDeviceLoader`.",
        line=core.unsynced.line,
    )


def _leak(cores: Sequence[Activity], facts: KernelFacts) -> Finding | None:
    """Find memory that grows with every step, on a device or on the host."""
    for core in cores:
        points = core.growth[-_MOST_READINGS:]
        finding = _device_leak(points, facts) or _host_leak(points, facts, len(cores))
        if finding:
            return finding
    return None


def _device_leak(points: list[Growth], facts: KernelFacts) -> Finding | None:
    readings = [(point, point.device_bytes) for point in points]
    rate = _steady_growth(readings, _LEAST_DEVICE_RATE, _LEAST_DEVICE_RISE)
    if not rate:
        return None
    evidence = f"Buffers grow by {format_bytes(rate)} a step ({facts.source})."
    if facts.device_limit:
        room = facts.device_limit - (points[-1].device_bytes or 0)
        evidence += f" HBM will be full in at most {plural(int(room / rate), 'step')}."
    return _leak_finding("Device", evidence, points)


def _host_leak(points: list[Growth], facts: KernelFacts, core_count: int) -> Finding | None:
    # Each compiled graph takes host memory too, and that is another finding.
    since_compiling = [point for point in points if point.compilations == points[-1].compilations]
    # The allocator takes some steps to settle on the room for queued batches and their copies.
    queued = max((point.queued_bytes for point in since_compiling), default=0)
    readings = [(point, point.host_bytes) for point in since_compiling]
    rate = _steady_growth(readings, _LEAST_HOST_RATE, _LEAST_HOST_RISE + 2 * queued)
    if not rate:
        return None
    evidence = f"Each core's process grows by {format_bytes(rate)} a step (measured)."
    if facts.host_room:
        steps = plural(int(facts.host_room / rate / core_count), "step")
        evidence += f" RAM will be full in about {steps}."
    return _leak_finding("Host", evidence, since_compiling)


def _steady_growth(
    readings: Sequence[tuple[Growth, int | None]], least_rate: int, least_total: int
) -> float | None:
    """Return the median growth in bytes a step, or None if memory has not risen steadily.

    It must have risen at nearly every reading, by more than the queued batches explain.
    """
    known = [(point, size) for point, size in readings if size is not None]
    if len(known) < _LEAST_READINGS:
        return None
    rates = []
    total = 0
    for (earlier, earlier_size), (later, later_size) in itertools.pairwise(known):
        newly_queued = max(0, later.queued_bytes - earlier.queued_bytes)
        rise = later_size - earlier_size - 2 * newly_queued  # twice, for a TPU's padding
        rates.append(rise / (later.step - earlier.step))
        total += rise
    rates.sort()
    low_rate = rates[len(rates) // 5]  # four fifths of the rates are at least this
    if low_rate < least_rate or total < least_total:
        return None
    return rates[len(rates) // 2]


def _leak_finding(where: str, evidence: str, points: list[Growth]) -> Finding:
    """Return the finding for a leak, naming the user's lists and dicts that grew along with it."""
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
    """Find a loop in which nearly every step makes the host wait for a value from the device."""
    core = max(cores, key=lambda activity: activity.reads.reading_graphs)
    if (
        core.reads.training_graphs < _LEAST_GRAPHS
        or "GradScaler" in core.gpu_code  # which has a finding of its own
        or core.reads.reading_graphs < _LEAST_READING_SHARE * core.reads.training_graphs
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


# Each check under the kind of its finding, in the order in which findings are shown.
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
# The findings that apply only where the cores are meant to train one model together.
REPLICA_KINDS = frozenset({"cores_diverged", "same_data"})
