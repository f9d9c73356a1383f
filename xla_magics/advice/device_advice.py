"""The changes that cure an OOM in a TPU's HBM or on a GPU, ranked for its cause.

Each rule returns one change, or None where that change does not apply.
"""

from collections.abc import Callable
from dataclasses import replace

from xla_magics.advice import snippets
from xla_magics.advice.batch_advice import accumulating_loop, smaller_batch
from xla_magics.advice.sized_advice import sized_advice
from xla_magics.base.figures import format_bytes
from xla_magics.diagnose import batch_memory
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.causes import attention_scores, most_padded
from xla_magics.diagnose.facts import CompiledCandidate
from xla_magics.diagnose.model import Advice, Cause
from xla_magics.diagnose.shapes import is_feature_map, shape_of

_MOST_ADVICE = 5
_USUAL_CORES = 8  # where the run does not tell

_Rule = Callable[[Case], Advice | None]
_Rules = tuple[_Rule, ...]


def device_advice(case: Case, cause: Cause) -> tuple[Advice, ...]:
    """Return the best few changes for a cause.

    Those that a trace has shown to fit come first, and those that it found too small come last.
    """
    ranked = list(sized_advice(case, fits=True))
    for rule in _rules_for(case, cause):
        if rule in _SIZED_AS and case.sized(_SIZED_AS[rule]):
            continue
        if advice := rule(case):
            ranked.append(advice)
    ranked += sized_advice(case, fits=False)
    return tuple(ranked[:_MOST_ADVICE])


def _rules_for(case: Case, cause: Cause) -> _Rules:
    """Return the rules to try for a cause, the best first."""
    rules = _RANKING.get(cause.name, _FOR_ACTIVATIONS)
    if rules is _FOR_ACTIVATIONS and not _smaller_batch_fits(case):
        rules = (_input_size, _checkpointing, _precision, _sync, _sharding, _freeze)
    if cause.name == "weights" and any(c.fits for c in batch_memory.own_compiled(case.facts)):
        rules = (
            smaller_batch,
            accumulating_loop,
            _weights_precision,
            _lighter_optimizer,
            _sharding,
        )
    if cause.name == "padding" and _pads_feature_map(case):
        rules = (smaller_batch, accumulating_loop, _padding, _input_size, _precision)
    if case.trains:
        return rules
    if rules is _FOR_ACTIVATIONS or cause.name in ("resident", "kept_tensors"):
        return (_no_gradients, smaller_batch, _keep_predictions_on_host, _input_size, _precision)
    only_for_training = (_checkpointing, _lighter_optimizer, _freeze)
    return tuple(rule for rule in rules if rule not in only_for_training)


def _smaller_batch_fits(case: Case) -> bool:
    """Whether some smaller batch should fit with no other change."""
    if sized := case.sized("batch"):
        return sized.fits
    return batch_memory.size_batch(case.report, case.facts, case.batch) is not None


def _pads_feature_map(case: Case) -> bool:
    """Whether the worst padding is in the batch or the channels of a feature map.

    Its channels are the model's design, so the batch is then the easier change.
    """
    worst = most_padded(case.report.allocations)
    if not worst or not case.batch:
        return False
    return is_feature_map(worst.shape, case.batch) and worst.axis < 2


def _precision(case: Case) -> Advice | None:
    """Advise computing in 16 bits, unless the step already does."""
    if case.computes_in_half_precision:
        return None
    others = {"tensorflow": "a Keras mixed precision policy", "jax": "the layers' `dtype`"}
    frameworks_own = snippets.precision_setting(case)
    setting = f"`{frameworks_own}`" if frameworks_own else others.get(case.dialect, "autocast")
    dtype = "float16" if case.on_gpu else "bfloat16"
    is_known = case.facts.precision or case.report.allocations
    proviso = "" if is_known else ", unless you already do"
    text = f"Compute in {dtype}, with {setting}{proviso}."
    advice = Advice("precision", text, code=snippets.mixed_precision(case))
    if case.takes_flags:
        line = snippets.step_line(case.facts.step_line, "--bf16")
        advice = replace(advice, code=None, step_line=line, plain_code=advice.code)
    if compiled := [each for each in case.facts.compiled if "bfloat16" in each.precision]:
        return _with_best_candidate(advice, compiled)
    if case.on_gpu:
        effect = "Shrinks activations, not weights. On an A100 or newer, prefer bfloat16."
    elif setting == "autocast" and attention_scores(case.report.allocations):
        effect = "Expect little gain here: attention's softmax stays in float32."
    else:
        effect = "The gain depends on the model: much for a CNN, a few percent for BERT."
    return replace(advice, effect=effect)


def _with_best_candidate(advice: Advice, candidates: list[CompiledCandidate]) -> Advice:
    """Return the advice with the figures of the largest batch that fits, or else the smallest."""
    if fitting := [candidate for candidate in candidates if candidate.fits]:
        best = max(fitting, key=lambda candidate: candidate.batch)
    else:
        best = min(candidates, key=lambda candidate: candidate.batch)
    effect = (
        f"With {best.precision}, batch {best.batch} {'fits' if best.fits else 'does not fit'}: "
        f"needs {format_bytes(best.needed_bytes)} ({best.source})."
    )
    return replace(
        advice, effect=effect, source=best.source, batch=best.batch, needed_bytes=best.needed_bytes
    )


def _input_size(case: Case) -> Advice | None:
    """Advise smaller images or shorter sequences, with no trace behind the figures.

    It does so only where the message's own tensors show the gain, or no smaller batch is left.
    """
    scores = attention_scores(case.report.allocations)
    if _smaller_batch_fits(case) and (case.facts.sized or not scores):
        return None
    for input_shape in case.facts.input_shapes:
        if _looks_like_images(input_shape):
            return _smaller_images(case, height=input_shape[2], width=input_shape[3])
    shape = shape_of(scores[0]) if scores else None
    if shape and shape.attention_length:
        return _shorter_sequences(case, shape.attention_length)
    if case.batch == 1:
        effect = "The batch is already 1, and activations grow with the size of one sample."
        return Advice("input_size", "Use smaller images or shorter sequences.", effect)
    return None


def _looks_like_images(shape: tuple[int, ...]) -> bool:
    if len(shape) != 4:
        return False
    _, channels, height, width = shape
    return channels <= 4 and min(height, width) >= 64


def _three_quarters(size: int, multiple: int) -> int:
    """Return three quarters of a size, rounded down to this multiple."""
    return size * 3 // 4 // multiple * multiple


def _smaller_images(case: Case, height: int, width: int) -> Advice:
    new_height = _three_quarters(height, multiple=32)
    new_width = _three_quarters(width, multiple=32)
    saving = 1 - new_height * new_width / (height * width)
    code = _users_line_with_size(case, height, new_height) or snippets.smaller_images(
        new_height, new_width
    )
    return Advice(
        "image_size",
        f"Shrink the images from {height} x {width} to {new_height} x {new_width}.",
        f"About {saving:.0%} less for activations (estimate), at some cost in accuracy.",
        code,
        source="estimate",
    )


def _shorter_sequences(case: Case, length: int) -> Advice:
    shorter = _three_quarters(length, multiple=128 if length >= 512 else 32)
    code = _users_line_with_size(case, length, shorter)
    if not code and case.uses_torch:
        code = snippets.shorter_sequences(shorter)
    return Advice(
        "sequence_length",
        f"Shorten the sequences from {length:,} to {shorter:,} tokens (or image patches).",
        f"Attention scores shrink by {1 - (shorter / length) ** 2:.0%} and other activations "
        f"by {1 - shorter / length:.0%} (estimate). Longer inputs get cut.",
        code,
        source="estimate",
    )


def _users_line_with_size(case: Case, old: int, new: int) -> str | None:
    """Return the user's own line with the new size, if it is known where they set the old one."""
    spelling = case.facts.size_spelling
    return spelling.set_to(new) if spelling and spelling.value == old else None


def _no_gradients(case: Case) -> Advice | None:
    """Advise `torch.no_grad()` for a plain evaluation that may still record gradients.

    Frameworks switch them off by themselves, and a run knows whether they are off.
    """
    if case.dialect not in ("torch", "torch_xla") or not case.facts.trains:
        return None
    return Advice(
        "no_grad",
        "Evaluate under `torch.no_grad()`, unless you already do.",
        "`model.eval()` alone keeps every activation, and a loss that is added up keeps them all.",
        snippets.NO_GRADIENTS,
    )


def _keep_predictions_on_host(case: Case) -> Advice:
    framework = case.framework
    if not framework or not framework.predictions_to_host_setting:
        return _keep_on_host(case)
    setting = framework.predictions_to_host_setting
    return Advice(
        "eval_accumulation",
        f"Move each batch's predictions to the host: `{setting}`.",
        "They then pile up in host RAM.",
        framework.settings_code(setting),
    )


def _smaller_predictions(case: Case) -> Advice:
    return Advice(
        "predictions",
        "Keep only what your metric needs of the logits, such as the predicted class.",
        "For a language model, that is one number a token in place of the whole vocabulary's.",
        snippets.SMALLER_PREDICTIONS,
    )


def _checkpointing(case: Case) -> Advice:
    tool = {"jax": " (`jax.checkpoint`)", "tensorflow": " (`tf.recompute_grad`)"}
    return Advice(
        "checkpointing",
        f"Recompute activations with gradient checkpointing{tool.get(case.dialect, '')}.",
        "Keeps only each block's input, and costs a second forward pass. For training only.",
        snippets.checkpointing(case),
    )


def _sync(case: Case) -> Advice | None:
    """Advise a sync in each iteration, unless the run or a trace rules out that one is missing."""
    if case.dialect != "torch_xla" or case.facts.iterations_in_graph == 1 or case.facts.sized:
        return None
    return _sync_each_iteration(case)


def _sync_each_iteration(case: Case) -> Advice:
    return Advice(
        "sync",
        "End every iteration with `torch_xla.sync()`, or iterate through `MpDeviceLoader`.",
        "The graph then holds one batch. Without it, the whole loop is compiled as one step.",
        snippets.SYNC,
    )


def _weights_precision(case: Case) -> Advice | None:
    if case.has_half_precision_weights:
        return None
    text = "Store the weights in bfloat16" + ("." if case.facts.precision else ", if they are not.")
    cost = "Small updates get rounded away, so watch the loss."
    code = snippets.half_precision_weights(case)
    if not case.facts.parameter_bytes:
        effect = f"Each float32 weight goes from 4 bytes to 2. {cost}"
        return Advice("precision", text, effect, code)
    size = format_bytes((batch_memory.fixed_bytes(case.report, case.facts) or 0) / 2)
    effect = f"Weights and optimizer state then take about {size} (estimate). {cost}"
    return Advice("precision", text, effect, code, source="estimate")


def _lighter_optimizer(case: Case) -> Advice | None:
    facts = case.facts
    if facts.optimizer_name == "Adafactor" or (facts.optimizer_name and facts.optimizer_bytes == 0):
        return None
    code = snippets.lighter_optimizer(case)
    if not facts.optimizer_bytes:
        effect = "Adam keeps two more copies of every weight; Adafactor almost none."
        return Advice("optimizer", "If you train with Adam, use Adafactor.", effect, code)
    return Advice(
        "optimizer",
        f"Use Adafactor in place of {facts.optimizer_name or 'this optimizer'}.",
        f"Frees nearly {format_bytes(facts.optimizer_bytes)} (estimate). Retune the learning rate.",
        code,
        source="estimate",
    )


def _sharding(case: Case) -> Advice | None:
    if case.on_gpu:
        return None
    effect = "Each core then holds a part of the model, not a copy."
    if not case.uses_torch:
        return Advice("sharding", "Shard the weights over the cores.", effect)
    text = "Shard the weights and optimizer state over the cores, with `%%tpu_step --spmd`."
    if case.facts.spmd:
        text = "Check that every large weight is sharded: the rest are copied to each core."
    elif case.dialect != "torch_xla":
        text += " This takes a plain loop."
    world_size = case.facts.world_size or 0
    cores = world_size if world_size > 1 else _USUAL_CORES
    fixed = batch_memory.fixed_bytes(case.report, case.facts)
    if not fixed or case.facts.spmd:
        return Advice("sharding", text, effect, snippets.SHARD)
    effect = f"Each of {cores} cores then holds about {format_bytes(fixed / cores)} (estimate)."
    return Advice("sharding", text, effect, snippets.SHARD, source="estimate")


def _freeze(case: Case) -> Advice:
    return Advice(
        "freeze",
        "Freeze most of the model, or use a smaller one.",
        "A frozen weight needs no gradient and no optimizer state.",
        snippets.FREEZE if case.uses_torch else None,
    )


def _padding(case: Case) -> Advice | None:
    """Advise a change to the dimension that is padded most."""
    if not (worst := most_padded(case.report.allocations)):
        return Advice(
            "padding",
            "Give the largest tensors one dimension that is a multiple of 128 and another of 8.",
            "The message does not show which dimension is padded. Look for one of size 1 to 16.",
        )
    allocation, shape, axis = worst
    size, padded, tile = shape.dims[axis], shape.padded_dims[axis], shape.tiles[axis]
    origin = f" (made by `{allocation.operator}`)" if allocation.operator else ""
    if axis == 0 and size == case.batch:
        return None  # the advice on the batch allows for its padding
    if size > tile:
        change = f"round it down from {size} to {size // tile * tile}"
    else:
        change = f"fold it into another dimension, so that the result is a multiple of {tile}"
    return Advice(
        "padding",
        f"Change dimension {axis} of `{allocation.shape}`{origin}: {change}.",
        f"Frees up to {format_bytes(allocation.size_bytes * (1 - size / padded))} (estimate): "
        f"{size} takes as much room as {padded}.",
        source="estimate",
    )


def _find_tensor(case: Case) -> Advice | None:
    if attention_scores(case.report.allocations):
        return None
    return Advice(
        "tensor",
        "Find the line that makes this tensor, and compute it in slices.",
        "Usual suspects: an unintended broadcast ([n, 1] with [n]), one-hot labels, logits over "
        "a whole vocabulary, or a whole data set moved to the device.",
    )


def _keep_on_host(case: Case) -> Advice:
    return Advice(
        "release",
        "Move what you keep from each step to the host, and delete the rest before the sync.",
        "A tensor stays on the device for as long as a variable or a list holds it.",
        snippets.KEEP_ON_HOST if case.uses_torch and not case.on_gpu else None,
    )


def _restart(case: Case) -> Advice | None:
    if case.facts.restarted:
        return None
    return Advice(
        "restart",
        "If you ran a model earlier in this session, restart the kernel.",
        "Old models, and the traceback of an earlier error, keep their tensors on the device.",
    )


def _prefetch_less(case: Case) -> Advice | None:
    if case.dialect != "torch_xla":
        return None
    return Advice(
        "prefetch",
        "Prefetch fewer batches.",
        "`MpDeviceLoader` keeps up to 16 on the device, which matters for large inputs.",
        snippets.FEWER_PREFETCHED,
    )


def _expandable_segments(case: Case) -> Advice | None:
    if case.report.torch_cached_bytes is None:
        return None
    return Advice(
        "allocator",
        "Restart, and let PyTorch's allocator grow its blocks.",
        "Makes most of the unused memory usable, with no change to training.",
        snippets.EXPANDABLE_SEGMENTS,
    )


def _free_the_gpu(case: Case) -> Advice:
    return Advice(
        "free_device",
        "Find the other user of the GPU with `nvidia-smi`, and stop it.",
        "TensorFlow and JAX take most of a GPU when they start, unless you set "
        "`TF_FORCE_GPU_ALLOW_GROWTH=true` or `XLA_PYTHON_CLIENT_PREALLOCATE=false`.",
    )


def _smaller_embeddings(case: Case) -> Advice:
    return Advice(
        "embeddings",
        "Shrink the embedding tables, or spread them over more chips.",
        "Rows, width and the limit on ids per partition all count.",
    )


# The ranking for every cause that `_RANKING` does not name.
_FOR_ACTIVATIONS: _Rules = (smaller_batch, accumulating_loop, _input_size, _precision, _sync)
# The sized change that takes a rule's place, once a trace has found it.
_SIZED_AS: dict[_Rule, str] = {
    smaller_batch: "batch",
    accumulating_loop: "batch",
    _precision: "precision",
    _checkpointing: "checkpointing",
    _input_size: "size",
}
# The rules for each cause, the best first.
_RANKING: dict[str, _Rules] = {
    "predictions": (_smaller_predictions, _keep_predictions_on_host),
    "weights": (_weights_precision, _sharding, _lighter_optimizer, _freeze, smaller_batch),
    "many_steps": (_sync_each_iteration, smaller_batch),
    "growth": (_keep_on_host, _sync),
    "outputs": (_keep_on_host, _sharding, smaller_batch, accumulating_loop),
    "other_process": (_free_the_gpu,),
    "fragmentation": (_expandable_segments, smaller_batch, accumulating_loop, _restart, _precision),
    "padding": (_padding, smaller_batch, accumulating_loop, _precision),
    "one_tensor": (smaller_batch, accumulating_loop, _input_size, _find_tensor, _precision),
    "resident": (
        _restart,
        _weights_precision,
        _sharding,
        smaller_batch,
        accumulating_loop,
        _prefetch_less,
    ),
    "kept_tensors": (smaller_batch, accumulating_loop, _keep_on_host, _prefetch_less, _restart),
    "embeddings": (_smaller_embeddings, smaller_batch),
}
