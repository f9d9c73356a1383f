"""Optimizers that wrap another, keep fields of their own, or take turns."""

from pathlib import Path

import pytest
from resumed_cells import RATES, assert_resumes_exactly, kill, make_cell, run_cell, unbroken

WRAPPERS = {
    "shares its groups": """
class Sharing(torch.optim.Optimizer):
    def __init__(self, weights, **settings):
        super().__init__(weights, settings)
        self.base = torch.optim.SGD(self.param_groups, **settings)
        self.param_groups = self.base.param_groups
    def step(self):
        self.base.step()
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups
optimizer = Sharing(model.parameters(), lr=LR, momentum=0.5)
""",
    "saves only the inner one": """
class Forwarding(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self._count = inner, inner.param_groups, 0
        self.state, self.fast_state = collections.defaultdict(dict), inner.state
        self.zero_grad = inner.zero_grad
    def step(self):
        self.inner.step()
        self._count += 1
        for weight in self.param_groups[0]["params"] if self._count % 3 == 1 else ():
            slow = self.state[weight].setdefault("slow", weight.data.clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
    def state_dict(self):
        return self.inner.state_dict()
    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
optimizer = Forwarding(optimizer)
""",
    "has slow weights in a list": """
class Slow(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.count = inner, 0
        self.slow = [weight.data.clone() for weight in self.param_groups[0]["params"]]
    def step(self):
        self.inner.step()
        self.count += 1
        for weight, slow in zip(self.param_groups[0]["params"], self.slow):
            if self.count % 3 == 0:
                weight.data.copy_(slow.lerp_(weight.data, 0.5))
optimizer = Slow(optimizer)
""",
    "saves all by itself": """
class Complete(torch.optim.SGD):
    def step(self):
        super().step()
        self.sums = [each + 1 for each in self.sums]
        model[0].bias.data += self.sums[0] / 100
    def state_dict(self):
        return super().state_dict() | {"sums": self.sums}
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.sums = state["sums"]
optimizer = Complete(model.parameters(), LR, momentum=0.5)
optimizer.sums = [torch.zeros(())]
""",
    "a library's": "import timm.optim\noptimizer = timm.optim.Lookahead(optimizer, k=3)\n",
}
PARTS = ["model=model, optimizer=optimizer", "model=model"]


def scheduled(wrapper, parts):
    before = WRAPPERS[wrapper] + "rates, decay = [], lr_scheduler.ExponentialLR(optimizer, 0.8)"
    return make_cell(before=before, each="decay.step()", parts=parts, **RATES)


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_under_a_scheduler_resumes_exactly(wrapper, parts, capsys):
    assert_resumes_exactly(scheduled(wrapper, parts))
    said = capsys.readouterr().err
    assert "dits" not in said and "cannot keep" not in said


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_edited_rate_reaches_a_wrapper(wrapper, parts):
    kill(cell := scheduled(wrapper, parts))
    assert run_cell(cell, LR=0.01)[1][10:] == pytest.approx(unbroken(cell, LR=0.01)[1][10:])


def test_an_edited_rate_reaches_a_wrapper_whose_inner_optimizer_is_listed():
    kill(cell := scheduled("has slow weights in a list", "model=model, inner=optimizer.inner"))
    assert run_cell(cell, LR=0.01)[1][10:] == pytest.approx(unbroken(cell, LR=0.01)[1][10:])


@pytest.mark.parametrize("parts", PARTS)
def test_a_variable_stays_the_optimizer_s_group(parts):
    before = "group = optimizer.param_groups[0]"
    assert_resumes_exactly(make_cell(before=before, each="group['lr'] *= 0.8", parts=parts))


def two_optimizers(size, when):
    return make_cell(
        before=f"extra = nn.Parameter(torch.ones({size})); other = torch.optim.SGD([extra], 0.1)",
        parts="model=model, optimizer=optimizer, other=other",
        weight="(extra * torch.linspace(0, 1, len(extra))).mean()",
        result="extra.data",
        **when,
    )


@pytest.mark.parametrize(
    "when",
    [
        {"each": "if run.batch == 3: other.step(); other.zero_grad()"},
        {"first": "other.zero_grad()", "last": "other.step()"},
        {"last": "if epoch % 3 == 2: other.step(); other.zero_grad()"},
    ],
)
def test_gradients_that_await_another_optimizer_are_kept(when):
    assert_resumes_exactly(two_optimizers(3, when))


def test_gradients_that_were_used_are_not_saved():
    run_cell(two_optimizers(50_000, {"top": "other.zero_grad()", "each": "other.step()"}))
    assert max(path.stat().st_size for path in Path().glob("ckpt/*/*.pt")) < 300_000
