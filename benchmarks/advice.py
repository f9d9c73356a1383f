"""How often the diagnosis's first advice fits, judged by the TPU compiler, beside "halve it".

The diagnosis gets only the compiler's message and the batch. It needs libtpu. A first run compiles
for about two hours; the compiles are cached, so a rerun only traces.

    python benchmarks/advice.py [tune|held-out] [--only-limits]
"""

import argparse
import functools
import statistics
from dataclasses import dataclass

from advice_cases import HELD_OUT, PRELUDE, TUNE, Case
from IPython.core.interactiveshell import InteractiveShell

from xla_magics.advice.explain import explain
from xla_magics.base.figures import GIB
from xla_magics.base.targets import TARGETS
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiler
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import Request
from xla_magics.fit.run import open_judge
from xla_magics.source.named_variable import Variable

SPLITS = {"tune": TUNE, "held-out": HELD_OUT}
RULES = ("advice", "halve it")


@dataclass(frozen=True)
class Outcome:
    """What the compiler said of one case's batch sizes, and of the batch that each rule picked."""

    failing: int
    largest: int  # that was seen to fit
    too_large: int  # the next above it that was seen not to
    picks: dict[str, tuple[int, bool]]  # for each rule, its batch and whether that fits


def measure(shell: InteractiveShell, case: Case, only_limits: bool) -> Outcome:
    shell.user_ns["BATCH"] = case.batch
    request = Request(case.cell, TARGETS[case.target], Variable.parse("BATCH"), finish=True)
    budget, judged = ProcessLimits(ram_limit=11 * GIB, jobs=1), []
    compiler = Compiler(request.target, request.cores, False, budget)
    with open_judge(shell, request, budget) as judge:
        judge.start()

        @functools.cache
        def at(batch: int):
            candidate = judge.judge(batch, {})
            if candidate.fits is None:
                raise RuntimeError(f"{case.model} at {batch}: {candidate.problem}")
            judged.append(judge.confirm(candidate, compiler))
            return judged[-1]

        failing = case.batch
        while at(failing).compiles:
            failing *= 2
        half = failing // 2
        while not at(half).fits:
            half //= 2
        at(half * 3 // 2)
        message = at(failing).message
        picks = {"halve it": failing // 2}
        if not only_limits:
            picks["advice"] = first_advice(message, failing)
        verdicts = {rule: (batch, bool(batch and at(batch).fits)) for rule, batch in picks.items()}
    largest = max(each.batch for each in judged if each.fits)
    too_large = min(each.batch for each in judged if each.batch > largest)
    return Outcome(failing, largest, too_large, verdicts)


def first_advice(message: str, batch: int) -> int:
    """0, which counts as a miss, when the first advice is not a batch."""
    return explain(message, batch).advice[0].batch or 0


def describe(case: Case, outcome: Outcome) -> str:
    cells = [case.family, f"`{case.model}`", case.target, outcome.failing]
    cells.append(f"{outcome.largest} ({outcome.too_large})")
    for batch, fits in (outcome.picks[rule] for rule in RULES if rule in outcome.picks):
        cells.append(f"{batch}, {'fits' if fits else 'fails'}")
    return f"| {' | '.join(map(str, cells))} |"


def summarise(rule: str, outcomes: list[Outcome]) -> str:
    shares = [each.picks[rule][0] / each.largest for each in outcomes if each.picks[rule][1]]
    text = f"{rule}: fits in {len(shares)} of {len(outcomes)}"
    if shares:
        text += (
            f", {sum(share >= 0.5 for share in shares)} at half of the largest batch or more; "
            f"median {statistics.median(shares):.0%} of it, least {min(shares):.0%}"
        )
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("split", nargs="?", choices=list(SPLITS))
    parser.add_argument("--only-limits", action="store_true", help="fill the cache; ask no advice")
    args = parser.parse_args()
    shell = InteractiveShell.instance()
    shell.run_cell(PRELUDE).raise_error()
    rules = RULES[-1:] if args.only_limits else RULES
    for name in [args.split] if args.split else SPLITS:
        titles = ["family", "model", "TPU", "failing", "largest (next fails)", *rules]
        print(f"\n{name}\n| {' | '.join(titles)} |")
        outcomes = []
        for case in SPLITS[name]:
            outcomes.append(measure(shell, case, args.only_limits))
            print(describe(case, outcomes[-1]), flush=True)
        for rule in rules:
            print(summarise(rule, outcomes))


if __name__ == "__main__":
    main()
