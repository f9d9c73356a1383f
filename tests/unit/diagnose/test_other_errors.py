"""Errors that are no OOM, texts that hold no error, and causes that lie above the last line."""

import json

import oom_messages as messages
import pytest

from xla_magics.advice.explain import explain
from xla_magics.advice.setup_advice import SETUP_CURES
from xla_magics.diagnose.facts import RunFacts
from xla_magics.diagnose.setup_errors import SETUP_ERRORS

POOL = "BrokenProcessPool: A process in the process pool was terminated abruptly while running."
PORT = "Could not find SliceBuilder port {} in any of the 0 ports provided in `addresses`"
TWICE = "Check failed: !g_computation_client_initialized"
SETUP = {
    "busy": "TPU initialization failed: open(/dev/vfio/0): Device or resource busy",
    "no_tpu": "MisconfigurationException: `XLAAccelerator` can not run on your system since",
    "old_runtime": "KeyError: 'COLAB_TPU_ADDR'",
    "not_installed": "ModuleNotFoundError: No module named 'torch_xla'",
    "libpython": "ImportError: libpython3.11.so.1.0: cannot open shared object file: No such file",
    "versions": messages.MISMATCH,
    "torchvision": "RuntimeError: operator torchvision::nms does not exist",
    "libtpu": "Mismatched PJRT plugin PJRT API version (0.51) and framework PJRT API version 0.40",
    "tensorflow": "init_fns.inc:85] TpuEmbeddingEngine_Create not available in this library.",
    "removed": "ModuleNotFoundError: No module named 'torch_xla.experimental.xla_sharding'",
    "initialized": f"{PORT.format(8471)}\n{TWICE}",
    "nprocs": messages.NPROCS,
    "spawn": "Can't get attribute 'train' on <module '__main__' (<class 'BuiltinImporter'>)>",
    "forked_autograd": "Unable to handle autograd's threading in combination with fork-based",
    "early_backward": "(device_ready_queues_.size()) INTERNAL ASSERT FAILED at engine.cpp:1539",
    "float16": "RuntimeError: Type not supported: Half",
    "gpu_only": "ImportError: Using `bitsandbytes` 4-bit quantization requires bitsandbytes: `pip",
    "inductor": "torch._inductor.exc.InductorError: KeyError: 'xla'",
    "on_host": "Check failed: xtensor\nInput tensor is not an XLA tensor: torch.FloatTensor",
    "no_spmd": "RuntimeError: Please enable SPMD via `torch_xla.runtime.use_spmd()`",
    "mixed_layouts": "HloModule has a mix of layout constrained and unconstrained AllReduce",
    "preset_variables": f"{PORT.format(8478)}\n{TWICE}",
    "checkpointing": "ValueError: XLA currently does not support use_reentrant==False",
    "saving": messages.MESSAGES["saving"][0],
    "no_data": "RuntimeError: torch_xla/csrc/tensor.cpp:191 : Check failed: data()->tensor_data",
    "no_start": "Bad StatusOr access: INTERNAL: Failed to get global TPU topology.",
}


def actions(text, **facts):
    return [each.action for each in explain(text, facts=RunFacts(**facts)).advice]


@pytest.mark.parametrize("form", SETUP_ERRORS)
def test_each_setup_error_has_its_cause_also_above_a_dead_pool(form):
    for text in (SETUP[form], f"{SETUP[form]}\n{POOL}"):
        found = explain(text)
        assert (found.kind, found.cause_name, found.is_oom) == ("setup", form, False)
        assert found.advice


def test_a_removed_name_gets_its_successor():
    text = "AttributeError: module 'torch_xla.core.xla_model' has no attribute '{}'"
    assert "`xr.world_size()`" in explain(text.format("xrt_world_size")).advice[0].text
    assert actions(text.format("optimiser_step")) == ["upgrade"]


def test_the_magic_is_not_advised_to_a_cell_that_uses_it():
    assert actions(messages.NPROCS, step_line="") == ["nprocs"]


def test_a_dead_pool_is_the_error_above_it():
    found = explain(f"{messages.traceback('run')}shape '[3]' is invalid\nEOFError: gone\n{POOL}")
    assert (found.kind, found.cause_name) == ("none", "earlier_error")
    assert found.cause.endswith("RuntimeError: shape '[3]' is invalid")
    assert explain(f"ConnectionResetError: [Errno 104]\n{POOL}").kind == "host_ram"


HEALTHY = "".join(
    f"I0102 03:04:05.678901 88 backend.cc:21] {line}\n"
    for line in messages.ATTENTION.splitlines()[1:]
)
IPYTHON = """\
Cell In[4], line 3
      1 # On CUDA out of memory, halve the batch.
      2 try:
----> 3     step()
      4 except MemoryError:

NameError: name 'step' is not defined"""


@pytest.mark.parametrize(
    "text",
    [
        HEALTHY,
        "XLA::TPU program HBM usage: 1.50G / 15.75G\nProgram hbm requirement 1.50G:",
        "Used 3.00G of 15.75G hbm",
        PORT.format(8471),
        IPYTHON,
        "Unsupported XLA type 15",
        '  File "a.py", line 2, in f\n    if "CUDA out of memory" in text:\nTypeError: no',
        "AttributeError: Can't get attribute 'Net' on <module '__main__' from 'load.py'>",
    ],
)
def test_no_false_alarm(text):
    assert explain(text).kind == "none"


def test_a_healthy_log_does_not_hide_what_follows_it():
    assert explain(HEALTHY + messages.KILLED).cause_name == "killed"
    assert explain(HEALTHY + messages.ATTENTION).kind == "hbm_compile"


def test_of_a_notebook_only_the_outputs_are_read():
    def notebook(*outputs):
        cells = [{"source": [f"# {messages.CUDA}"], "outputs": outputs}, {"source": messages.CUDA}]
        return json.dumps({"cells": cells, "nbformat": 4}, indent=1).encode("utf-8-sig")

    assert explain(notebook()).kind == "none"
    assert (
        explain(notebook({"ename": "NameError", "evalue": "", "traceback": [IPYTHON]})).kind
        == "none"
    )
    printed = {"name": "stderr", "text": messages.ATTENTION.splitlines(keepends=True)}
    assert explain(notebook(printed)).allocations == explain(messages.ATTENTION).allocations
    assert explain(notebook({"ename": "E", "evalue": messages.BUFFER})).kind == "hbm_runtime"


def test_a_kaggle_log_is_joined_where_it_was_cut():
    parts = [messages.BUFFER[start : start + 9] for start in range(0, len(messages.BUFFER), 9)]
    log = json.dumps([{"stream_name": "stderr", "time": 1.5, "data": part} for part in parts])
    assert explain(log).free_bytes == explain(messages.BUFFER).free_bytes


def test_a_kill_elsewhere_on_the_machine_explains_no_exception():
    assert explain("KeyError: 'x'", facts=RunFacts(killed_for_memory=True)).kind == "none"


def test_an_evaluation_gets_an_evaluation_s_cures():
    assert "in evaluation" in explain(messages.EVALUATION).headline
    assert actions(messages.EVALUATION)[:2] == ["no_grad", "batch"]
    assert not {"accumulation", "checkpointing"} & set(actions(messages.EVALUATION))
    assert actions(messages.PREDICTIONS) == ["predictions", "eval_accumulation"]
    in_trainer = messages.traceback("train", "evaluate", file="transformers/trainer.py")
    assert "per_device_eval_batch_size=" in explain(in_trainer + messages.ATTENTION).advice[0].code


@pytest.mark.parametrize("last", ["training_step", "backward", "test_time_training"])
def test_training_is_not_taken_for_evaluation(last):
    text = messages.traceback("train_and_evaluate", "evaluate_folds", last) + messages.ATTENTION
    assert "accumulation" in actions(text)


@pytest.mark.parametrize(
    ("text", "facts", "words"),
    [
        (messages.headline(20), None, ["torch_xla.sync()", "sharding", "accumulat"]),
        (messages.MESSAGES["program"][0], None, ["eval_accumulation_steps", "del model"]),
        (messages.BUFFER, None, ["eval_accumulation_steps", "del model", "sharding"]),
        (messages.headline(20), RunFacts(world_size=8, spmd=True), ["sharding"]),
        (messages.BUFFER, RunFacts(world_size=8), ["del model"]),
        (messages.WEIGHTS, None, []),
    ],
    ids=range(6),
)
def test_the_first_screen_tells_the_causes_that_a_message_cannot_show(text, facts, words):
    found = explain(text, facts=facts)
    first_screen = " ".join(" ".join(repr(found).splitlines()[:24]).split())
    assert len(found.other_causes) == len(words)
    assert all(word in first_screen for word in words)


def test_a_tensor_without_data_is_the_oom_above_it():
    assert explain(f"{messages.BUFFER}\n{SETUP['no_data']}").kind == "hbm_runtime"


def test_a_kernel_that_overflows_vmem_is_told_to_shrink_its_blocks():
    text = messages.MESSAGES["scoped"][0].replace("fusion", "flash_attention")
    assert actions(text)[0] == "block_size"


def test_every_setup_error_has_its_cures():
    assert SETUP_CURES.keys() == SETUP_ERRORS.keys()
