from dataclasses import replace

import oom_messages as messages
import pytest

from xla_magics.advice.explain import explain, revise
from xla_magics.base.figures import GIB
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts

STEP = RunFacts(
    batch=32,
    batch_name="CFG.batch_size",
    world_size=8,
    failed_ranks=tuple(range(8)),
    step=1,
    cell_line=9,
    parameter_bytes=GIB // 2,
    optimizer_bytes=GIB,
    optimizer_name="AdamW",
    precision="float32",
    iterations_in_graph=1,
    restarted=True,
    lost_names=("model", "optimizer"),
)
GROWING = tuple((step, step * GIB // 4) for step in range(1, 50))


def advice(diagnosis):
    return {item.action: item for item in diagnosis.advice}


@pytest.mark.parametrize(
    ("text", "facts", "cause", "first_action"),
    [
        (messages.ATTENTION, None, "attention", "batch"),
        (messages.CONVOLUTION, None, "activations", "batch"),
        (messages.PADDING, None, "padding", "padding"),
        (messages.WEIGHTS, None, "weights", "precision"),
        (messages.HUGE_TENSOR, None, "one_tensor", "batch"),
        (messages.UNSYNCED, None, "many_steps", "sync"),
        (messages.ATTENTION, replace(STEP, iterations_in_graph=40), "many_steps", "sync"),
        (messages.FRAGMENTED, None, "fragmentation", "batch"),
        (messages.CUDA_FRAGMENTED, None, "fragmentation", "allocator"),
        (messages.CUDA.replace("14.00 GiB", "1.00 GiB"), None, "other_process", "free_device"),
        (messages.BUFFER, None, "resident", "restart"),
        (messages.BUFFER, STEP, "kept_tensors", "batch"),
        (messages.BUFFER, replace(STEP, memory_by_step=GROWING), "growth", "release"),
        (messages.BUFFER, replace(STEP, optimizer_bytes=14 * GIB), "weights", "precision"),
        (messages.KILLED, None, "killed", "confirm"),
        (messages.KILLED, RunFacts(killed_for_memory=True), "host_copies", "load_once"),
        (messages.MESSAGES["scoped"][0], STEP, "on_chip", "operation"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_the_cause_decides_the_first_advice(text, facts, cause, first_action):
    found = explain(text, facts=facts)
    assert (found.cause_name, found.advice[0].action) == (cause, first_action)


@pytest.mark.parametrize("batch", [128, 64])
def test_a_batch_that_is_padded_to_128_is_cut_until_that_saves_memory(batch):
    # libtpu needs 20 GiB for these tensors at a batch of 128, 64 and 32, and 12.3 GiB at 16.
    shape, unpadded = f"f32[{batch},32,512,512]{{0,1,3,2:T(8,128)}}", batch / 32
    entries = "".join(messages.entry(n, "4.00G", shape, f"{unpadded:.2f}G") for n in range(1, 6))
    first = explain(messages.report(20.0, entries, unpadded=5 * unpadded), batch).advice[0]
    assert first.batch == 16 and first.needed_bytes == pytest.approx(12.3 * GIB, rel=0.1)
    assert "padded to 128" in first.effect


def test_the_run_is_quoted():
    found = explain(messages.ATTENTION, facts=STEP)
    assert found.headline.endswith("on all 8 cores, while compiling step 1 (cell line 9)")
    assert advice(found)["batch"].code.startswith(f"CFG.batch_size = {found.advice[0].batch}")
    assert "global batch of 256" in advice(found)["accumulation"].effect
    assert "`%tpu_fit --batch CFG.batch_size`" in found.check
    assert "More cores do not make it fit" in found.notes[0]
    assert "`model` and `optimizer` are gone" in found.notes[-1]


@pytest.mark.parametrize("batch", [2, 6, 16, 20, 48, 64, 100, 1024])
@pytest.mark.parametrize("used", [15.9, 21.0, 60.0])
def test_the_batch_is_cut_by_more_than_the_excess(batch, used):
    found = advice(explain(messages.headline(used), batch))
    smaller = found["batch"].batch
    assert smaller == 1 or smaller <= 0.8 * batch * 15.75 / used
    assert smaller < 8 or smaller % 8 == 0
    assert abs(smaller * found["accumulation"].accumulation - batch) <= smaller / 2


@pytest.mark.parametrize(("excess", "divisor"), [(1.02, 2), (1.13, 2), (1.7, 4), (3, 8), (9, 16)])
def test_a_headline_s_cut_follows_its_excess(excess, divisor):
    text = messages.headline(15.75 * excess)
    assert f"batch by {divisor}." in explain(text).advice[0].text
    assert explain(text, 16).advice[0].batch in (16 // divisor, 24 // divisor)


def test_a_larger_fixed_part_leaves_a_smaller_batch():
    light, heavy = (explain(messages.report(30.0, arguments=a), 128) for a in (0.5, 9.0))
    assert advice(heavy)["batch"].batch < advice(light)["batch"].batch


def test_an_inferred_batch_is_marked_and_can_be_corrected():
    found = explain(messages.CONVOLUTION)
    assert (found.batch, found.batch_inferred) == (256, True)
    assert "inferred" in found.notes[0]
    corrected = revise(found, batch=64)
    assert (corrected.batch, corrected.batch_inferred) == (64, False)


def test_no_batch_is_offered_where_none_will_fit():
    found = explain(messages.WEIGHTS, 32)
    assert "no batch will fit" in found.cause
    assert set(advice(found)) == {"precision", "sharding", "optimizer", "freeze"}
    assert "batch" not in advice(explain(messages.ATTENTION, 1))


def test_existing_accumulation_is_multiplied():
    found = advice(explain(messages.ATTENTION, facts=replace(STEP, accumulation=3)))
    assert found["accumulation"].accumulation * found["batch"].batch == 3 * 32


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_batch_normalisation_is_mentioned_where_it_matters(has_batch_norm):
    found = explain(messages.CONVOLUTION, facts=RunFacts(has_batch_norm=has_batch_norm))
    assert ("normalisation" in advice(found)["accumulation"].effect) == has_batch_norm


def test_bfloat16_is_not_offered_when_it_is_on():
    assert "precision" in advice(explain(messages.CONVOLUTION))
    assert "precision" not in advice(explain(messages.CONVOLUTION.replace("f32", "bf16")))
    facts = RunFacts(precision="bfloat16 autocast")
    assert "precision" not in advice(explain(messages.CONVOLUTION, facts=facts))


def test_padding_names_the_dimension():
    assert "dimension 1 is padded from 4 to 128" in explain(messages.PADDING).cause


@pytest.mark.parametrize("name", [n for n, m in messages.MESSAGES.items() if m[1] == "host_ram"])
def test_host_ram_gets_no_hbm_advice(name):
    found = explain(messages.MESSAGES[name][0], facts=STEP)
    assert found.advice and found.check is None
    assert not {"batch", "accumulation", "precision", "checkpointing"} & set(advice(found))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("lightning/pytorch/trainer/trainer.py", ["accumulate_grad_batches=", '"bf16-true"']),
        ("pytorch_lightning/loops/fit_loop.py", ["accumulate_grad_batches="]),
        (
            "transformers/trainer.py",
            ["per_device_train_batch_size=", "gradient_accumulation_steps=", "bf16=True"],
        ),
        ("transformers/models/bert/modeling_bert.py", ["xm.optimizer_step"]),
        ("tensorflow/python/eager/execute.py", ["mixed_bfloat16"]),
    ],
)
def test_advice_speaks_the_framework_in_the_traceback(file, words):
    with pytest.raises(ValueError) as caught:
        exec(compile("raise ValueError(text)", file, "exec"), {"text": messages.CONVOLUTION})
    for source in (caught.value, f'File "/lib/{file}", line 3\n{messages.CONVOLUTION}'):
        code = "\n".join(item.code or "" for item in explain(source).advice)
        assert all(word in code for word in words)


def test_compiled_figures_replace_estimates():
    estimated = explain(messages.ATTENTION, facts=STEP)
    assert advice(estimated)["batch"].source == "estimate"
    candidates = [
        CompiledCandidate(8, "float32", 7 * GIB, True),
        CompiledCandidate(16, "float32", 12 * GIB, True),
        CompiledCandidate(24, "float32", 17 * GIB, False),
        CompiledCandidate(24, "bfloat16 autocast", 14 * GIB, True),
    ]
    found = advice(revise(estimated, compiled=candidates))
    assert (found["batch"].batch, found["batch"].needed_bytes) == (16, 12 * GIB)
    assert "12.0 GiB (compiler)" in found["batch"].effect
    assert "batch 24 fits: needs 14.0 GiB (compiler)" in found["precision"].effect


def test_a_batch_that_the_compiler_refused_is_not_advised():
    facts = replace(STEP, compiled=(CompiledCandidate(8, "float32", 17 * GIB, False),))
    found = advice(explain(messages.ATTENTION, facts=facts))["batch"]
    assert found.batch < 8 and found.source != "compiler"
