"""What a search tells the user to paste, given its verdicts."""

import pytest

from xla_magics.base.figures import GIB
from xla_magics.base.flags import RunFlags
from xla_magics.base.targets import TARGETS
from xla_magics.diagnose.batch_memory import keep_global_batch
from xla_magics.fit.conclusions import Conclusions
from xla_magics.fit.request import Request
from xla_magics.fit.result import Candidate
from xla_magics.fit.trace_records import AUTOCAST, FLOAT32, Capture, Graph
from xla_magics.source.named_variable import Variable

FLAGS = "# and after %%tpu_step: "
NEEDS = {(FLOAT32, 64): 40, (FLOAT32, 24): 17, (FLOAT32, 16): 10, (AUTOCAST, 32): 11}


def recommend(seen=1, flag=1, framework="torch_xla"):
    def candidate(precision, batch, need):
        steps, total = keep_global_batch(64, seen, batch, 8)
        verdict = {"fits": need < 15, "within_margin": need < 15, "needed_bytes": need * GIB}
        return Candidate(precision, batch, accumulation=steps, global_batch=total, **verdict)

    request = Request(
        "", TARGETS["v5e-8"], Variable.parse("CFG.bs"), flags=RunFlags(accumulate=flag)
    )
    capture = Capture((Graph(),), FLOAT32, accumulation=seen, framework=framework)
    candidates = [candidate(*setting, need) for setting, need in NEEDS.items()]
    return list(Conclusions(request, capture, candidates, 1).recommendations())


def test_a_plain_loop_gets_flags_with_the_code_beside_them():
    own, halved = recommend()
    assert own.code == f"CFG.bs = 16\n{FLAGS}--accumulate 4"
    assert halved.code == f"CFG.bs = 32\n{FLAGS}--accumulate 2 --bf16"
    assert "ACCUMULATE = 4" in own.loop and "autocast" not in own.loop
    assert "ACCUMULATE = 2" in halved.loop and 'torch.autocast("xla"' in halved.loop


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ({"seen": 2, "flag": 2}, f"{FLAGS}--accumulate 8"),
        ({"seen": 2}, "# and have your loop update once in 8 batches"),
        ({"framework": "lightning"}, "accumulate_grad_batches = 4  # pass it to Trainer"),
    ],
)
def test_the_flag_is_not_advised_where_it_would_be_refused(cell, line):
    assert recommend(**cell)[0].code == f"CFG.bs = 16\n{line}"
