"""Findings about a run that ends without an error, and has not trained what the user meant."""

import collections
import math
from collections.abc import Sequence

from xla_magics.base.figures import format_ranks, join_names
from xla_magics.training.events import Activity
from xla_magics.watch.finding import Finding, KernelFacts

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


def off_device(cores: Sequence[Activity], surroundings: KernelFacts) -> Finding | None:
    if not any(core.updates.on_host for core in cores) or any(c.updates.on_device for c in cores):
        return None
    evidence = "The optimizer's weights are on the host, so the TPU takes no part in the training."
    if choice := surroundings.device_choice():
        evidence += f" The device was chosen by {choice}."
    fix = "Move the model and each batch to the `device` that the cell is given, and set no other."
    line = cores[0].updates.line
    return Finding("off_device", "The model trains on the host's CPU", evidence, fix, line)


def not_finite(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    logged = {rank: core.not_finite for rank, core in enumerate(cores) if core.not_finite}
    spoiled = [rank for rank, core in enumerate(cores) if core.model.not_finite[0]]
    evidence = []
    if logged:
        rank, first = min(logged.items(), key=lambda item: item[1].step)
        evidence += [f"`{first.name}` was {first.value} at step {first.step:,}, on rank {rank}."]
    if spoiled:
        bad, read = cores[spoiled[0]].model.not_finite
        evidence += [
            f"After step {cores[spoiled[0]].step_number:,}, {bad} of the {read} weight tensors "
            f"that were read hold NaN or inf, on {format_ranks(spoiled, len(cores))}."
        ]
    if not evidence:
        return None
    summary = "The weights are not finite" if spoiled else "A logged value is not finite"
    fix = (
        "Lower the learning rate, clip the gradients, and look for NaN in the data and for a log "
        "or a division of 0 in the loss. Then train from new weights, or from a checkpoint."
    )
    return Finding("not_finite", summary, " ".join(evidence), fix)


def gpu_code(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    if not (lines := {name: line for core in cores for name, line in core.gpu_code.items()}):
        return None
    evidence, fix = (" ".join(dict.fromkeys(_GPU_CODE[n][part] for n in lines)) for part in (0, 1))
    summary = "The cell has code for a GPU"
    return Finding("gpu_code", summary, evidence, fix, next(iter(lines.values())))


def same_file(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    writers = collections.defaultdict(list)
    for rank, core in enumerate(cores):
        for path in core.written:
            writers[path].append(rank)
    if not (shared := [path for path, ranks in writers.items() if ranks[1:]]):
        return None
    ranks, more = writers[shared[0]], f" and {len(shared) - 3:,} more" * (len(shared) > 3)
    return Finding(
        "same_file",
        "Several cores write the same file",
        f"{format_ranks(ranks, len(cores)).capitalize()} wrote {join_names(shared[:3])}{more}. "
        "A file then holds one core's data, or a mixture.",
        "Put `rank` in the name, or call `torch_xla.sync()` and then write under `if rank == 0:`. "
        "For predictions, use `xla_magics.gather` first.",
        cores[ranks[0]].written[shared[0]],
    )


def cores_diverged(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    samples = [core.model.weight_sample for core in cores]
    if not all(samples):  # they are taken when the cell ends
        return None
    rates = sorted({core.updates.learning_rates for core in cores})
    gaps = [abs(a - b) for sample in samples for a, b in zip(sample, samples[0], strict=False)]
    gap = max((gap for gap in gaps if not math.isnan(gap)), default=0)
    settings = [core.updates.first_settings for core in cores]
    if drawn := [n for n in settings[0] if any(s.get(n) != settings[0][n] for s in settings)]:
        values = ", ".join(list(dict.fromkeys(str(each.get(drawn[0])) for each in settings))[:3])
        evidence = f"They began with different values of {join_names(drawn)}, such as {values}."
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
    elif gap > 1e-6:
        evidence = f"A sample of their weights differs by up to {gap:.2g}."
        fix = (
            "Use `xm.optimizer_step(optimizer)` in place of `optimizer.step()`, and start from one "
            "model: `xm.broadcast_master_param(model)`. For a model a core, use `--independent`."
        )
    else:
        return None
    summary = "The cores trained different models"
    return Finding("cores_diverged", summary, evidence, fix, cores[0].updates.line)


def same_data(cores: Sequence[Activity], _: KernelFacts) -> Finding | None:
    batches = cores[0].loading.batch_hashes
    if len(cores) < 2 or len(batches) < 2 or not all(core.optimizer_steps for core in cores):
        return None
    # One tensor is enough: augmentation makes the images differ, and leaves the labels.
    columns = [list(zip(*core.loading.batch_hashes, strict=False)) for core in cores]
    shared = (set(column) for column in zip(*columns, strict=False))
    if not any(len(same) == 1 and len(set(same.pop())) == len(batches) for same in shared):
        return None
    return Finding(
        "same_data",
        "Every core trains on the same batches",
        f"The first {len(batches)} batches were alike on all {len(cores)} cores, so together they "
        "do the work of one.",
        "Give the DataLoader `sampler=DistributedSampler(dataset, world_size, rank)`, and call "
        "`sampler.set_epoch(epoch)` each epoch."
        if cores[0].loading.workers is not None
        else "Give each core its own part, of equal length: `inputs[rank::world_size]`.",
        cores[0].loading.line or cores[0].model.line,
    )
