"""Finds mistakes that let a run end without an error, but not train what the user meant.

Each public function is one of the checks that `findings.find` runs.
"""

import collections
import math
from collections.abc import Sequence

from xla_magics.base.figures import format_ranks, join_names
from xla_magics.training.events import Activity
from xla_magics.watch.finding import Finding, KernelFacts

_MOST_EXAMPLES = 3
_LEAST_WEIGHT_GAP = 1e-6  # a smaller difference between cores may be rounding

# The evidence and the fix for each kind of GPU code that a core can report.
_GPU_CODE = {
    "autocast": (
        "Autocast for CUDA or the CPU does nothing on the device, so the model stays in float32.",
        'Write `torch.autocast("xla", dtype=torch.bfloat16)`, or add `--bf16` to the first line.',
    ),
    "GradScaler": (
        "`GradScaler` reads a value in every step, which makes the host wait.",
        "bfloat16 needs no scaler: call `loss.backward()` and `xm.optimizer_step(optimizer)`.",
    ),
    "idle GradScaler": (
        "`GradScaler` is off here, and its `step` does not average the cores' gradients.",
        "bfloat16 needs no scaler: call `loss.backward()` and `xm.optimizer_step(optimizer)`.",
    ),
    "DataParallel": (
        "`DataParallel` does nothing here, but puts `module.` before each name in a checkpoint.",
        "Remove it: the cell already runs on every core, each with a `DistributedSampler`.",
    ),
}


def off_device(cores: Sequence[Activity], facts: KernelFacts) -> Finding | None:
    """Find a run whose optimizers only ever updated weights on the host's CPU."""
    trains_on_host = any(core.updates.on_host for core in cores)
    trains_on_device = any(core.updates.on_device for core in cores)
    if trains_on_device or not trains_on_host:
        return None
    evidence = "The optimizer's weights are on the host, so the TPU takes no part in the training."
    if choice := facts.device_choice():
        evidence += f" The device was chosen by {choice}."
    fix = "Move the model and each batch to the `device` that the cell is given, and set no other."
    line = cores[0].updates.line
    return Finding("off_device", "The model trains on the host's CPU", evidence, fix, line)


def not_finite(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find NaN or an infinity among the logged values or the final weights."""
    logged = {rank: core.not_finite for rank, core in enumerate(cores) if core.not_finite}
    bad_tensor_counts = [core.model.not_finite[0] for core in cores]
    bad_ranks = [rank for rank, count in enumerate(bad_tensor_counts) if count]
    evidence = []
    if logged:
        rank, first = min(logged.items(), key=lambda item: item[1].step)
        evidence += [f"`{first.name}` was {first.value} at step {first.step:,}, on rank {rank}."]
    if bad_ranks:
        core = cores[bad_ranks[0]]
        bad, read = core.model.not_finite
        evidence += [
            f"After step {core.step_number:,}, {bad} of the {read} weight tensors "
            f"that were read hold NaN or inf, on {format_ranks(bad_ranks, len(cores))}."
        ]
    if not evidence:
        return None
    summary = "The weights are not finite" if bad_ranks else "A logged value is not finite"
    fix = (
        "Lower the learning rate, clip the gradients, and look for NaN in the data and for a log "
        "or a division of 0 in the loss. Then train from new weights, or from a checkpoint."
    )
    return Finding("not_finite", summary, " ".join(evidence), fix)


def gpu_code(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find code that was written for a GPU, and is useless or harmful on a TPU."""
    lines = {name: line for core in cores for name, line in core.gpu_code.items()}
    if not lines:
        return None
    evidence: list[str] = []
    fixes: list[str] = []
    for name in lines:
        problem, fix = _GPU_CODE[name]
        evidence.append(problem)
        if fix not in fixes:
            fixes.append(fix)
    first_line, *_other_lines = lines.values()
    return Finding(
        kind="gpu_code",
        summary="The cell has code for a GPU",
        evidence=" ".join(evidence),
        fix=" ".join(fixes),
        line=first_line,
    )


def same_file(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find a file that more than one core wrote."""
    writers = collections.defaultdict(list)
    for rank, core in enumerate(cores):
        for path in core.written:
            writers[path].append(rank)
    shared = [path for path, ranks in writers.items() if len(ranks) > 1]
    if not shared:
        return None
    ranks = writers[shared[0]]
    files = join_names(shared[:_MOST_EXAMPLES])
    if len(shared) > _MOST_EXAMPLES:
        files += f" and {len(shared) - _MOST_EXAMPLES:,} more"
    return Finding(
        kind="same_file",
        summary="Several cores write the same file",
        evidence=(
            f"{format_ranks(ranks, len(cores)).capitalize()} wrote {files}. "
            "A file then holds one core's data, or a mixture."
        ),
        fix=(
            "Put `rank` in the name, or call `torch_xla.sync()` and then write under "
            "`if rank == 0:`. For predictions, use `xla_magics.gather` first."
        ),
        line=cores[ranks[0]].written[shared[0]],
    )


def cores_diverged(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find cores that ended with different models, and name the likeliest cause."""
    samples = [core.model.weight_sample for core in cores]
    if not all(samples):  # they are taken when the cell ends
        return None
    rates = sorted({core.updates.learning_rates for core in cores})
    gap = _largest_gap(samples)
    settings = [core.updates.first_settings for core in cores]
    differing = [
        name
        for name, value in settings[0].items()
        if any(each.get(name) != value for each in settings)
    ]
    if differing:
        distinct = list(dict.fromkeys(str(each.get(differing[0])) for each in settings))
        values = ", ".join(distinct[:_MOST_EXAMPLES])
        evidence = f"They began with different values of {join_names(differing)}, such as {values}."
        fix = (
            "Draw the value in an ordinary cell: an unseeded generator, such as Optuna's, differs "
            "by core. For a setting a core, use `--independent`."
        )
    elif len(rates) > 1:
        low, high = rates[0][0], rates[-1][0]
        evidence = f"Their learning rates run from {low:g} to {high:g}."
        fix = (
            "Give the scheduler the same metric on every core: "
            '`metric = xm.mesh_reduce("metric", metric, statistics.mean)`.'
        )
    elif gap > _LEAST_WEIGHT_GAP:
        evidence = f"A sample of their weights differs by up to {gap:.2g}."
        fix = (
            "Use `xm.optimizer_step(optimizer)` in place of `optimizer.step()`, and start from one "
            "model: `xm.broadcast_master_param(model)`. For a model a core, use `--independent`."
        )
    else:
        return None
    summary = "The cores trained different models"
    return Finding("cores_diverged", summary, evidence, fix, cores[0].updates.line)


def _largest_gap(samples: Sequence[Sequence[float]]) -> float:
    """Return the most by which a sampled weight differs from the first core's, ignoring NaN."""
    gaps = [
        abs(weight - reference)
        for sample in samples
        for weight, reference in zip(sample, samples[0], strict=False)
    ]
    return max((gap for gap in gaps if not math.isnan(gap)), default=0)


def same_data(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    """Find cores that all train on the same batches, where each should have its own."""
    batch_count = len(cores[0].loading.batch_hashes)
    if len(cores) < 2 or batch_count < 2 or not all(core.optimizer_steps for core in cores):
        return None
    if not _share_a_tensor(cores, batch_count):
        return None
    has_data_loader = cores[0].loading.workers is not None
    if has_data_loader:
        fix = (
            "Give the DataLoader `sampler=DistributedSampler(dataset, world_size, rank)`, and call "
            "`sampler.set_epoch(epoch)` each epoch."
        )
    else:
        fix = "Give each core its own part, of equal length: `inputs[rank::world_size]`."
    return Finding(
        kind="same_data",
        summary="Every core trains on the same batches",
        evidence=(
            f"The first {batch_count} batches were alike on all {len(cores)} cores, so together "
            "they do the work of one."
        ),
        fix=fix,
        line=cores[0].loading.line or cores[0].model.line,
    )


def _share_a_tensor(cores: Sequence[Activity], batch_count: int) -> bool:
    """Whether some tensor of the batch is equal on all cores, and yet new in every batch.

    One tensor is enough: augmentation makes the images differ, and leaves the labels.
    """
    # For each core and each tensor of a batch, that tensor's hash in every batch.
    by_core = [list(zip(*core.loading.batch_hashes, strict=False)) for core in cores]
    for on_each_core in zip(*by_core, strict=False):
        is_equal_on_all = len(set(on_each_core)) == 1
        if is_equal_on_all and len(set(on_each_core[0])) == batch_count:
            return True
    return False
