"""The estimate against steps that libtpu and real chips have sized."""

import json
import runpy
import statistics
from pathlib import Path

import pytest

from xla_magics.base.figures import GIB
from xla_magics.fit.hlo import estimate

SHARED = Path(__file__).parents[4] / "shared/memory"
pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="needs the shared recorded steps")


def test_the_largest_recorded_step_of_each_kind_is_within_our_stated_error(ask, monkeypatch):
    monkeypatch.syspath_prepend(SHARED)
    ask.run("from models import *")
    template = runpy.run_path(SHARED / "score.py")["CELL"].partition("\n")[2]
    cases = json.loads((SHARED / "recorded.json").read_text())
    scored = [
        c for c in cases if {"temporaries_gib", "total_gib"} & {*c} and not c.get("recomputed")
    ]
    errors = []
    for case in {(each["model"], each.get("autocast")): each for each in scored}.values():
        defaults = {"optimizer": "torch.optim.AdamW", "autocast": False, "gradients_kept": False}
        dtype = "torch.long" if len(case["shape"]) == 2 else "torch.float32"
        fit = ask.fit(template.format(**defaults | case, dtype=dtype), target=case["tpu"])
        ours = fit.needed_bytes if "total_gib" in case else fit.split.temporaries
        errors.append(ours / GIB / (case.get("total_gib") or case["temporaries_gib"]) - 1)
        assert fit.fits == case["fits"] and not fit.candidates[0].unknown_operations, case
    assert min(errors) >= -estimate.WORST_UNDERESTIMATE and max(errors) <= 0.1, errors
    assert statistics.median(map(abs, errors)) <= 0.06, errors
