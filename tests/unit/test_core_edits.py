"""New cores name what step cells had set in libraries."""

import csv
import fractions
import json

import pytest

from xla_magics.notebook.core_edits import CoreEdits


def said_after_restart(*cells, then="pass"):
    own = type("CFG", (), {"__module__": "__main__"})
    names = {"__name__": "__main__", "json": json, "Fraction": fractions.Fraction, "CFG": own}
    names |= {"log": {}, "field_size_limit": csv.field_size_limit}
    exec("def set_lr(): pass", names)
    edits = CoreEdits(names)
    edits.begin_run("import torch, cv2, numpy as np, pandas as pd, transformers", False)
    assert [note for cell in cells for note in edits.begin_run(cell, False)] == []
    return " ".join(edits.begin_run(then, True))


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["json.dumps = repr"], "json.dumps"),
        (["setattr(Fraction, 'limit', 1)"], "Fraction.limit"),
        (["import os.path\nos.environ['MODE'] = '1'"], "os.environ['MODE']"),
        (["from PIL import ImageFile as files", "files.MAXBLOCK = 1"], "files.MAXBLOCK"),
        (["import a.b as c\ndef patch(): c.D.forward = f\npatch()"], "c.D.forward"),
        (["torch.set_default_dtype(torch.bfloat16)"], "torch.set_default_dtype"),
        (["torch.use_deterministic_algorithms(True)"], "torch.use_deterministic_algorithms"),
        (["torch.autograd.set_detect_anomaly(True)"], "torch.autograd.set_detect_anomaly"),
        (["old = np.seterr(all='raise')"], "np.seterr"),
        (["pd.set_option('display.width', width)"], "pd.set_option"),
        (["cv2.setNumThreads(0)"], "cv2.setNumThreads"),
        (["field_size_limit(10**9)"], "field_size_limit"),
        (["from tqdm import tqdm\ntqdm.pandas()"], "tqdm.pandas"),
        (
            ["from torch.serialization import add_safe_globals", "add_safe_globals([])"],
            "add_safe_globals",
        ),
        (
            ["from a import register_module_forward_hook", "h = register_module_forward_hook(f)"],
            "register_module_forward_hook",
        ),
    ],
)
def test_an_edit_is_named_in_the_user_s_spelling(cells, named):
    assert f"set: `{named}`. " in said_after_restart(*cells)


@pytest.mark.parametrize(
    "cell",
    [
        "CFG.lr = 1",
        "log['loss'] = 1",
        "model = f(); model.head = None",
        "json.dumps(1)",
        "set_lr()",
        "import peft\npeft.set_peft_model_state_dict(model, weights)",
        "torch.nn.utils.parametrize.register_parametrization(layer, 'weight', Symmetric())",
        "model.register_buffer('b', b); sampler.set_epoch(1)",
        "frame = pd.read_csv('train.csv').set_index('id')",
        "rest = np.setdiff1d(a, b)",
        "transformers.set_seed(0); torch.set_rng_state(state); np.random.set_state(state)",
        "with torch.set_grad_enabled(phase == 'train'): pass",
    ],
)
def test_other_code_is_no_edit(cell):
    assert said_after_restart(cell) == ""


def test_a_cell_that_sets_it_again_is_not_told():
    assert said_after_restart("json.dumps = repr", then="json.dumps = str") == ""
