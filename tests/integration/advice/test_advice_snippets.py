"""The code that diagnoses offer, run on torch_xla's CPU device."""

import importlib
import importlib.util
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import oom_messages as messages
import pytest

from xla_magics.advice import snippets
from xla_magics.advice.explain import explain
from xla_magics.diagnose.facts import RunFacts

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")

# Lightning looks for a TPU, and torch_xla needs a type to answer that there is none.
ON_THE_CPU = {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v3-8"}


def _prepare(devices):
    os.environ.update(ON_THE_CPU, CPU_NUM_DEVICES=str(devices))


def _check(name, *args):
    getattr(importlib.import_module("snippet_checks"), name)(*args)


def new_worker(devices=1):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (devices,))


@pytest.fixture(scope="module")
def check():
    with new_worker() as worker:
        yield lambda *args: worker.submit(_check, *args).result()


def code_for(action, text=messages.ATTENTION, batch=None):
    return next(advice.code for advice in explain(text, batch).advice if advice.action == action)


def offered_snippets():
    """One example of each snippet, by the advice and framework that it first appears for."""
    growing = tuple((step, step << 30) for step in range(9))
    runs = [
        RunFacts(),
        RunFacts(spmd=True),
        RunFacts(batch=1),
        RunFacts(input_shapes=((1, 3, 512, 512),), memory_by_step=growing[:2]),
        RunFacts(parameter_bytes=1 << 20),
        RunFacts(memory_by_step=growing),
        *(RunFacts(framework=name) for name in ("lightning", "transformers", "accelerate")),
    ]
    texts = [messages.ATTENTION, messages.WEIGHTS, messages.UNSYNCED, messages.CUDA_FRAGMENTED]
    texts += [messages.EVALUATION, messages.PREDICTIONS]
    texts += [text for text, _, _ in messages.MESSAGES.values() if "allocating tensor" not in text]
    found = {}
    for facts in runs:
        for diagnosis in (explain(text, facts=facts) for text in texts):
            for advice in diagnosis.advice:
                name = f"{diagnosis.kind}-{diagnosis.report.dialect}-{advice.action}"
                if advice.code:
                    key = "".join(letter for letter in advice.code if not letter.isdigit())
                    found.setdefault(
                        key, pytest.param(advice.code, diagnosis.kind != "gpu", id=name)
                    )
    return list(found.values())


OFFERED = offered_snippets()
NEED_THEIR_OWN_PROCESS = (snippets.SHARD, snippets.LAUNCH)


def test_the_examples_reach_every_fixed_snippet():
    fixed = {code for name, code in vars(snippets).items() if name.isupper() and name[0] != "_"}
    assert fixed <= {example.values[0] for example in OFFERED}


@pytest.mark.parametrize(
    ("code", "on_xla"), [e for e in OFFERED if e.values[0] not in NEED_THEIR_OWN_PROCESS]
)
def test_snippet_runs(check, tmp_path, code, on_xla):
    check("runs_and_the_model_still_trains", code, tmp_path, on_xla)


@pytest.mark.parametrize(
    "code",
    [
        "model = model.cpu().to(device)  # the optimizer keeps the old weights",
        "for x, y in loader:\n    optimizer.step()",
    ],
)
def test_a_snippet_that_learns_nothing_is_caught(check, tmp_path, code):
    with pytest.raises(AssertionError, match="learn"):
        check("runs_and_the_model_still_trains", code, tmp_path, True)


def test_accumulation_gives_the_large_batch(check):
    advice = next(a for a in explain(messages.CONVOLUTION, 24).advice if a.action == "accumulation")
    check("accumulation_gives_the_large_batch", advice.code, 24, advice.batch)


@pytest.mark.parametrize("architecture", ["sequential", "gpt2"])
def test_checkpointing_recomputes_the_same_gradients(check, architecture):
    code = code_for("checkpointing", batch=1)
    check("checkpointing_recomputes_the_same_gradients", code, architecture)


def test_autocast_computes_in_bfloat16(check):
    check("autocast_computes_in_bfloat16", code_for("precision"))


def test_sharding_on_eight_devices():
    with new_worker(devices=8) as worker:
        code = code_for("sharding", messages.WEIGHTS)
        worker.submit(_check, "sharding_splits_the_state_and_trains_the_same", code).result()


def test_launch_starts_the_function():
    command = [sys.executable, "-c", code_for("nprocs", messages.NPROCS)]
    assert "0 xla:0" in subprocess.check_output(command, env=os.environ | ON_THE_CPU, text=True)
