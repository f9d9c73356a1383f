"""Until a loop is cut, the rewritten code does what the user's does."""

import ast
import itertools
from pathlib import Path

import pytest

import xla_magics
from xla_magics.source.loop_rewriting import HOOK, LoopRewriter


class Bystander:
    def run(self, number, items, *tests):
        return itertools.repeat(None) if items is ... else items

    def decide(self, number, test):
        return test

    is_due = decide


PROGRAM = """
seen, queue = [], [3, 2, 1, 0]
while (n := queue.pop(0)):
    if n % 2 == 0:
        continue
    seen.append(n)
else:
    seen.append("else")
class Table:
    width = 3
    rows = [k for k in range(width)]
    for __k in rows:
        if __k > width - 2:
            last = abs(__k)
def outer(limit):
    def count():
        for k in range(limit):
            yield k
    for a, *b in [(1, 2), (3, 4, 5)]:
        while True:
            if a >= limit:
                break
            a = sum([a, *b])
        else:
            seen.append("never")
        seen.append({k: a for k in count()})
    else:
        seen.append(b)
outer(3)
seen.append(Table.last)
"""


def test_the_values_are_the_same():
    plain, rewritten = {}, {HOOK: Bystander()}
    exec(PROGRAM, plain)
    exec(LoopRewriter().compile(ast.parse(PROGRAM), "cell"), rewritten)
    assert rewritten["seen"] == plain["seen"] and len(plain["seen"]) == 7


def test_any_module_can_be_rewritten():
    rewriter = LoopRewriter()
    for path in Path(xla_magics.__file__).parent.glob("sharing/*/*.py"):
        rewriter.compile(ast.parse(path.read_bytes()), str(path))
    assert len(rewriter.sites) > 100


def test_what_another_library_hung_on_a_shared_node_is_not_copied(monkeypatch):
    load = ast.parse("x").body[0].value.ctx  # IPython's tracebacks give this one a parent
    monkeypatch.setattr(load, "parent", (line for line in ()), raising=False)
    rewriter = LoopRewriter()
    rewriter.compile(ast.parse("for epoch in range(9):\n    if epoch > 3: grow()"), "cell")
    assert [branch.text for branch in rewriter.branches] == ["epoch > 3"]


@pytest.mark.parametrize(
    ("branch", "is_followed"),
    [
        ("if epoch > 3: unfreeze(model)", True),
        ("if epoch > 3: size = 512", True),
        ("if epoch > 3: CFG.size = large", True),
        ("if not epoch % 5: print(evaluate(model))", True),
        ("if epoch % 5 == 0: xm.master_print(loss.item())", False),
        ("if loss < best: best = loss; xm.save(model.state_dict(), path)", False),
        ("if CFG.views > 1: augment()", False),
    ],
)
def test_a_branch_is_followed_if_a_later_pass_could_take_it_and_need_more(branch, is_followed):
    rewriter = LoopRewriter()
    rewriter.compile(ast.parse(f"for epoch in range(9):\n    {branch}"), "cell")
    assert bool(rewriter.branches) == is_followed
