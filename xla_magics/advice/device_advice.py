"""The changes that cure a device's OOM, ranked for its cause."""

from collections.abc import Callable
from dataclasses import replace

from xla_magics.advice import snippets
from xla_magics.advice.batch_advice import accumulating_loop, smaller_batch
from xla_magics.advice.sized_advice import sized_advice
from xla_magics.base.figures import format_bytes
from xla_magics.diagnose import batch_memory
from xla_magics.diagnose.case import Case
from xla_magics.diagnose.causes import attention_scores, most_padded
from xla_magics.diagnose.model import Advice, Cause
from xla_magics.diagnose.shapes import is_feature_map, shape_of

_MOST_ADVICE = 5


def device_advice(case: Case, cause: Cause) -> tuple[Advice, ...]:
    rules = _RANKING.get(cause.name, _FOR_ACTIVATIONS)
    if rules is _FOR_ACTIVATIONS and not _has_a_batch(case):
        rules = (_input_size, _checkpointing, _precision, _sync, _sharding, _freeze)
    if cause.name == "weights" and any(c.fits for c in batch_memory.own_compiled(case.facts)):
        rules = (smaller_batch, accumulating_loop, _weights_precision, _optimizer, _sharding)
    if cause.name == "padding" and _pads_feature_map(case):
        rules = (smaller_batch, accumulating_loop, _padding, _input_size, _precision)
    if not case.trains:
        if rules is _FOR_ACTIVATIONS or cause.name in ("resident", "kept_tensors"):
            rules = (
                _no_gradients,
                smaller_batch,
                _keep_predictions_on_host,
                _input_size,
                _precision,
            )
        rules = tuple(rule for rule in rules if rule not in (_checkpointing, _optimizer, _freeze))
    unsized = (rule(case) for rule in rules if not case.sized(_SIZED_AS.get(rule, "")))
    ranked = (*sized_advice(case, True), *filter(None, unsized), *sized_advice(case, False))
    return ranked[:_MOST_ADVICE]


def _has_a_batch(case: Case) -> bool:
    least = case.sized("batch")
    return (
        least.fits if least else bool(batch_memory.size_batch(case.report, case.facts, case.batch))
    )


def _pads_feature_map(case: Case) -> bool:
    """Its channels are the model's design, so the batch is the easier change."""
    worst = most_padded(case.report.allocations)
    return bool(worst and case.batch and is_feature_map(worst[1], case.batch) and worst[2] < 2)


def _precision(case: Case) -> Advice | None:
    if case.computes_in_half_precision:
        return None
    others = {"tensorflow": "a Keras mixed precision policy", "jax": "the layers' `dtype`"}
    own = snippets.precision_setting(case)
    setting = f"`{own}`" if own else others.get(case.dialect, "autocast")
    known = case.facts.precision or case.report.allocations
    text = (
        f"Compute in {'float16' if case.on_gpu else 'bfloat16'}, with {setting}"
        f"{'' if known else ', unless you already do'}."
    )
    advice = Advice("precision", text, code=snippets.mixed_precision(case))
    if case.takes_flags:
        line = snippets.step_line(case.facts.step_line, "--bf16")
        advice = replace(advice, code=None, step_line=line, plain_code=advice.code)
    if compiled := [c for c in case.facts.compiled if "bfloat16" in c.precision]:
        fitting = [candidate for candidate in compiled if candidate.fits]
        best = (
            max(fitting, key=lambda c: c.batch) if fitting else min(compiled, key=lambda c: c.batch)
        )
        effect = (
            f"With {best.precision}, batch {best.batch} {'fits' if best.fits else 'does not fit'}: "
            f"needs {format_bytes(best.needed_bytes)} ({best.source})."
        )
        return replace(
            advice,
            effect=effect,
            source=best.source,
            batch=best.batch,
            needed_bytes=best.needed_bytes,
        )
    if case.on_gpu:
        effect = "Shrinks activations, not weights. On an A100 or newer, prefer bfloat16."
    elif setting == "autocast" and attention_scores(case.report.allocations):
        effect = "Expect little gain here: attention's softmax stays in float32."
    else:
        effect = "The gain depends on the model: much for a CNN, a few percent for BERT."
    return replace(advice, effect=effect)


def _input_size(case: Case) -> Advice | None:
    """Unsized: where the message's own tensors show the gain, or no smaller batch is left."""
    scores, has_batch = attention_scores(case.report.allocations), _has_a_batch(case)
    if has_batch and (case.facts.sized or not scores):
        return None
    images = [s for s in case.facts.input_shapes if len(s) == 4 and min(s[2:]) >= 64 and s[1] <= 4]
    if images:
        height, width = images[0][2:]
        new_height, new_width = (side * 3 // 4 // 32 * 32 for side in (height, width))
        saving = 1 - new_height * new_width / (height * width)
        return Advice(
            "image_size",
            f"Shrink the images from {height} x {width} to {new_height} x {new_width}.",
            f"About {saving:.0%} less for activations (estimate), at some cost in accuracy.",
            _respelled(case, height, new_height) or snippets.smaller_images(new_height, new_width),
            "estimate",
        )
    if scores and (shape := shape_of(scores[0])) and (length := shape.attention_length):
        tile = 128 if length >= 512 else 32
        shorter = length * 3 // 4 // tile * tile
        return Advice(
            "sequence_length",
            f"Shorten the sequences from {length:,} to {shorter:,} tokens (or image patches).",
            f"Attention scores shrink by {1 - (shorter / length) ** 2:.0%} and other activations "
            f"by {1 - shorter / length:.0%} (estimate). Longer inputs get cut.",
            _respelled(case, length, shorter)
            or (snippets.shorter_sequences(shorter) if case.uses_torch else None),
            "estimate",
        )
    if case.batch == 1:
        effect = "The batch is already 1, and activations grow with the size of one sample."
        return Advice("input_size", "Use smaller images or shorter sequences.", effect)
    return None


def _respelled(case: Case, old: int, new: int) -> str | None:
    spelling = case.facts.size_spelling
    return spelling.set_to(new) if spelling and spelling.value == old else None


def _no_gradients(case: Case) -> Advice | None:
    """Frameworks switch them off, and a run knows whether they are."""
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
    if not (framework and (setting := framework.predictions_to_host_setting)):
        return _keep_on_host(case)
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
    return Advice("precision", text, effect, code, "estimate")


def _optimizer(case: Case) -> Advice | None:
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
        "estimate",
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
    cores = case.facts.world_size if (case.facts.world_size or 0) > 1 else 8
    fixed = batch_memory.fixed_bytes(case.report, case.facts)
    if not fixed or not cores or case.facts.spmd:
        return Advice("sharding", text, effect, snippets.SHARD)
    effect = f"Each of {cores} cores then holds about {format_bytes(fixed / cores)} (estimate)."
    return Advice("sharding", text, effect, snippets.SHARD, "estimate")


def _freeze(case: Case) -> Advice:
    return Advice(
        "freeze",
        "Freeze most of the model, or use a smaller one.",
        "A frozen weight needs no gradient and no optimizer state.",
        snippets.FREEZE if case.uses_torch else None,
    )


def _padding(case: Case) -> Advice | None:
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


def _prefetch(case: Case) -> Advice | None:
    if case.dialect != "torch_xla":
        return None
    return Advice(
        "prefetch",
        "Prefetch fewer batches.",
        "`MpDeviceLoader` keeps up to 16 on the device, which matters for large inputs.",
        snippets.FEWER_PREFETCHED,
    )


def _allocator(case: Case) -> Advice | None:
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


def _embeddings(case: Case) -> Advice:
    return Advice(
        "embeddings",
        "Shrink the embedding tables, or spread them over more chips.",
        "Rows, width and the limit on ids per partition all count.",
    )


_Rules = tuple[Callable[[Case], Advice | None], ...]
_FOR_ACTIVATIONS: _Rules = (smaller_batch, accumulating_loop, _input_size, _precision, _sync)
_SIZED_AS: dict[Callable[[Case], Advice | None], str] = {
    smaller_batch: "batch",
    accumulating_loop: "batch",
    _precision: "precision",
    _checkpointing: "checkpointing",
    _input_size: "size",
}
_RANKING: dict[str, _Rules] = {
    "predictions": (_smaller_predictions, _keep_predictions_on_host),
    "weights": (_weights_precision, _sharding, _optimizer, _freeze, smaller_batch),
    "many_steps": (_sync_each_iteration, smaller_batch),
    "growth": (_keep_on_host, _sync),
    "outputs": (_keep_on_host, _sharding, smaller_batch, accumulating_loop),
    "other_process": (_free_the_gpu,),
    "fragmentation": (_allocator, smaller_batch, accumulating_loop, _restart, _precision),
    "padding": (_padding, smaller_batch, accumulating_loop, _precision),
    "one_tensor": (smaller_batch, accumulating_loop, _input_size, _find_tensor, _precision),
    "resident": (
        _restart,
        _weights_precision,
        _sharding,
        smaller_batch,
        accumulating_loop,
        _prefetch,
    ),
    "kept_tensors": (smaller_batch, accumulating_loop, _keep_on_host, _prefetch, _restart),
    "embeddings": (_embeddings, smaller_batch),
}
