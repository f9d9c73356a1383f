"""Advice names the variable that the user's own code sets, or quotes their line."""

import oom_messages as messages
import pytest

from xla_magics.advice.explain import explain
from xla_magics.base.flags import RunFlags
from xla_magics.diagnose.facts import RunFacts, lines_to_paste
from xla_magics.source.setting_finder import BATCH, SIZE, SettingFinder

NOTEBOOK = """
class CFG:
    BATCH_SIZE, VALID_BATCH_SIZE, n_batches, side, tokens = 64, 64, 64, 512, 384
FLAGS = {"per_core": 64, "total": 128}
world_size = 2
def make(data, size=64):
    return DataLoader(data, size, shuffle=True)
def loaders(cfg):
    n = cfg.BATCH_SIZE
    return DataLoader(valid, batch_size=cfg.VALID_BATCH_SIZE), DataLoader(train, batch_size=n)
"""
REBUILD = "  # run this first, and rebuild any loader made with it"


def spell(cell, setting=BATCH, value=64, trains=True, notebook=NOTEBOOK):
    names = {}
    exec(notebook, names)
    found = SettingFinder([(cell, "cell"), (notebook, "In [1],")], names).find(
        setting, value, trains
    )
    return found and found.set_to(16)


@pytest.mark.parametrize(
    ("cell", "code"),
    [
        ("DataLoader(data, FLAGS['per_core'])", "FLAGS['per_core'] = 16" + REBUILD),
        ("make(data, size=FLAGS['per_core'])", "FLAGS['per_core'] = 16" + REBUILD),
        ("loaders(CFG)", "CFG.BATCH_SIZE = 16" + REBUILD),
        ("n = FLAGS['per_core']\nmake(data, n)", "FLAGS['per_core'] = 16" + REBUILD),
        ("x = 1\nN = 64\nmake(data, N)", "N = 16  # cell line 2"),
        ("class C:\n    b = 64\nmake(data, C.b)", "b = 16  # cell line 2"),
        ("class C:\n    b = 64\nc = C()\nmake(data, c.b)", "b = 16  # cell line 2"),
        ("c = {'a': 64, 'b': 64}\nmake(data, c['b'])", "c = {'a': 64, 'b': 16}  # cell line 1"),
        ("c = Namespace(n=64)\nmake(data, c.n)", "c = Namespace(n=16)  # cell line 1"),
        ("make(data)", "def make(data, size=16):  # In [1], line 6, then rerun that cell"),
        ("if é:\n    é = DataLoader(é, 64, 64)", "é = DataLoader(é, 16, 64)  # cell line 2"),
        ("make(data, FLAGS['total'] // world_size)", "make(data, 16)  # cell line 1"),
        ("train()", "CFG.BATCH_SIZE = 16" + REBUILD),
    ],
)
def test_the_batch(cell, code):
    assert spell(cell) == code


def test_an_evaluation_has_its_own():
    assert spell("loaders(CFG)", trains=False) == "CFG.VALID_BATCH_SIZE = 16" + REBUILD


@pytest.mark.parametrize(
    ("cell", "value", "start"),
    [
        ("A.Resize(CFG.side, CFG.side)", 512, "CFG.side = 16  #"),
        ("T.Resize((512, 512))", 512, "T.Resize((16, 16))  #"),
        ("A.Resize(height=512, width=512)", 512, "A.Resize(height=16, width=16)  #"),
        ("tokenizer(texts, max_length=CFG.tokens)", 384, "CFG.tokens = 16  #"),
    ],
)
def test_the_size(cell, value, start):
    assert spell(cell, SIZE, value).startswith(start)


@pytest.mark.parametrize("cell", ["a = b\nb = a\nmake(data, a)", "make(data, 8)", "make(*both)"])
def test_nothing_is_made_up(cell):
    assert (
        spell(cell, notebook="n_batches = 64\ndef make(d, n): return make(d, DataLoader(d, n))")
        is None
    )


def test_names_that_the_notebook_lacks_are_said_to_be_stand_ins():
    facts = RunFacts(batch=32, names=frozenset({"model", "optimizer", "loader", "x", "y"}))
    notes = " ".join(explain(messages.ATTENTION, facts=facts).notes)
    assert "for `BATCH`, `loss_fn`, `tokenizer` and `texts`, which this notebook does not" in notes


def test_a_step_is_given_flags_with_the_plain_code_beside_them():
    line, flags = "--spmd --accumulate=2  # fold 0", RunFlags(spmd=True, accumulate=2)
    facts = RunFacts(batch=32, accumulation=2, step_line=line, flags=flags)
    advice = {each.action: each for each in explain(messages.ATTENTION, facts=facts).advice}
    steps = 2 * 32 // advice["batch"].batch
    assert advice["batch"].step_line == f"%%tpu_step --spmd --accumulate {steps}"
    assert f"ACCUMULATE = {steps}" in advice["batch"].plain_code and "accumulation" not in advice
    assert advice["precision"].step_line == "%%tpu_step --spmd --accumulate=2 --bf16"


def test_a_loader_that_the_notebook_built_is_built_again():
    notebook = """
from torch.utils.data import DataLoader
BS = 64
data = range(9)
options = dict(batch_size=BS)
train = DataLoader(data, **options)
unused = DataLoader(data, BS)
"""
    assert spell("for x in train: pass", notebook=notebook).splitlines() == [
        "BS = 16  # run these lines first",
        "options = dict(batch_size=BS)",
        "train = DataLoader(data, **options)",
    ]


@pytest.mark.parametrize(
    ("cell", "framework", "line"),
    [
        ("t = L.Trainer()", "lightning", "t = L.Trainer(accumulate_grad_batches=4)"),
        ("L.Trainer(\n  devices=8)", "lightning", "accumulate_grad_batches=4, devices=8)"),
        ("Trainer(accumulate_grad_batches=2)", "lightning", "Trainer(accumulate_grad_batches=4)"),
        ("TrainingArguments('é')", "transformers", "TrainingArguments('é', {}=4)"),
        ("n = 1\nAccelerator({}=n)", "accelerate", "n = 4"),
        ("ACCUM = 2", None, "ACCUM = 4"),
        ("accumulated = 7\nACCUM = 2", None, "ACCUM = 4"),
        ("accumulates = True", None, None),
    ],
)
def test_the_accumulation(cell, framework, line):
    keyword = "gradient_accumulation_steps"
    found = SettingFinder([(cell.format(keyword), "cell")], {}).find_accumulation(framework, 2)
    assert (found and found.set_to(4).partition("  #")[0]) == (line and line.format(keyword))


def test_two_numbers_in_one_line_change_together():
    finder = SettingFinder([("TrainingArguments(per_device_train_batch_size=64)", "cell")], {})
    changes = {finder.find(BATCH, 64): 8, finder.find_accumulation("transformers", 1): 8}
    assert lines_to_paste(changes) == (
        "TrainingArguments(gradient_accumulation_steps=8, per_device_train_batch_size=8)"
        "  # cell line 1"
    )
