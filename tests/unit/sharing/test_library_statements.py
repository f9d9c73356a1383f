"""Which statements are named as changes to a library."""

import ast
import sys

import pytest

from xla_magics.sharing.kernel.library_statements import LibraryStatements

IMPORTS = """
import logging, os, random, sys, warnings, matplotlib.pyplot as plt, numpy as np, pandas as pd
import timm, torch, transformers
from PIL import ImageFile
from timm.models import register_model
from torch import nn
from tqdm.auto import tqdm
from transformers import AutoModel, set_seed
from transformers.activations import ACT2FN
"""


def said_of(cell, step="pass", setup="", namespace=None):
    statements = LibraryStatements(namespace or {}, [IMPORTS])
    statements.notice(ast.parse(cell))
    return " ".join(statements.before_step(step, setup, are_cores_new=False))


@pytest.mark.parametrize(
    "statement",
    [
        "ImageFile.LOAD_TRUNCATED_IMAGES = True",
        "nn.Tanh.forward = mine",
        "setattr(nn.Tanh, 'forward', mine)",
        "del nn.Tanh.forward",
        "ACT2FN['gelu'] = Mine",
        "pd.options.mode.copy_on_write = True",
        "pd.set_option('mode.copy_on_write', True)",
        "old = np.seterr(all='raise')",
        "plt.rcParams.update(style)",
        "plt.style.use('ggplot')",
        "sys.setrecursionlimit(9999)",
        "tqdm.pandas()",
        "AutoModel.register(Config, Model)",
        "torch.serialization.add_safe_globals([Config])",
        "torch.autograd.set_detect_anomaly(True)",
        "nn.modules.module.register_module_forward_hook(hook)",
    ],
)
def test_a_change_is_named_unless_the_cores_make_it_too(statement):
    assert f"`{statement}`" in said_of(statement)
    assert f"`{statement}`" in said_of(f"try:\n  if x:\n    {statement}\nexcept E: pass")
    assert said_of(statement, step=statement) == said_of(statement, setup=statement) == ""
    assert said_of(f"def later():\n  {statement}") == ""


@pytest.mark.parametrize("decorator", ["register_model", "timm.models.register_model"])
def test_so_is_a_registering_decorator(decorator):
    assert f"`@{decorator}`" in said_of(f"@{decorator}\ndef mine(): pass")


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ['A'] = '1'; os.environ.update(more); sys.path.insert(0, 'a')",
        "warnings.filterwarnings('ignore'); transformers.logging.set_verbosity_error()",
        "set_seed(0); torch.set_rng_state(state); random.setstate(state)",
        "torch.set_default_dtype(kind); torch.use_deterministic_algorithms(True)",
        "torch.backends.cudnn.benchmark = True; torch.cuda.set_device(0)",
        "frame = pd.read_csv(path).set_index('id'); np.setdiff1d(a, b); plt.plot(x)",
        "CFG.rate = 1; table['a'] = 1; model.register_forward_hook(hook); table.update(more)",
        "mask = np.apply_along_axis(f, 0, x); copy = torch.set_grad_enabled(False)",
        "@torch.no_grad()\ndef predict(): pass",
    ],
)
def test_what_follows_or_changes_no_library_is_not(statement):
    assert said_of(statement) == ""


def test_the_user_s_own_module_is_no_library(tmp_path, monkeypatch):
    (tmp_path / "own_config.py").write_text("class CFG: pass\ncfg = CFG()")
    monkeypatch.syspath_prepend(tmp_path)
    cell = "import own_config as c\nfrom own_config import CFG, cfg\nc.a = 1; CFG.b = 1; cfg.c = 1"
    exec(cell, namespace := {})
    try:
        assert said_of(cell, namespace=namespace) == ""
    finally:
        del sys.modules["own_config"]


def test_a_class_under_another_name_is_still_the_library_s():
    assert "`kind.visit = mine`" in said_of(
        "kind.visit = mine", namespace={"kind": ast.NodeVisitor}
    )


def test_an_imported_name_that_the_user_has_taken_over_is_theirs():
    assert (
        said_of("timm = {}; timm['a'] = 1")
        == said_of("timm['a'] = 1", namespace={"timm": {}})
        == ""
    )
