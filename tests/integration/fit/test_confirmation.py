"""The seam to libtpu, with a compiler in its place that needs a fixed multiple of our estimate."""

import dataclasses
import threading

import pytest
from kernel import NO_COMPILER

from xla_magics.base.targets import TARGETS
from xla_magics.fit import run
from xla_magics.fit.hlo import estimate
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiled
from xla_magics.fit.process_limits import NoAnswer, ProcessLimits
from xla_magics.fit.request import Request
from xla_magics.fit.views.progress import ProgressDisplay
from xla_magics.source.named_variable import Variable

GIB = 2**30
CELL = """
rows = torch.ones(BATCH, 2**14, 8).to(device)
y = (rows @ rows.transpose(1, 2)).softmax(-1) @ rows  # 1 GiB a row of the batch
"""


class Doubling:
    version = "0.0.0"

    def __init__(self, target, cores, sharded, limits):
        self.seconds = []

    def compile(self, hlo, finish=False):
        found = estimate.estimate(hlo)
        memory = dataclasses.replace(found.memory, temporaries=2 * found.memory.temporaries)
        self.seconds.append(1.0)
        return Compiled(memory, "", dataclasses.replace(found, memory=memory), 1.0, False)


@pytest.fixture
def ask(ask, monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", NO_COMPILER)
    ask.run("BATCH = 12")
    return ask


def test_the_compiler_s_figure_replaces_ours_and_a_refused_winner_gives_way(ask, monkeypatch):
    monkeypatch.setattr(run, "Compiler", Doubling)
    fit = ask.fit(CELL, compiles=True, batch=Variable.parse("BATCH"), other_precision=False)
    assert (fit.fits, fit.source, fit.libtpu, fit.best_batch) == (False, "compiler", "0.0.0", 6)
    assert fit.needed_bytes == pytest.approx(24 * GIB, rel=0.01)
    sources = {each.batch: each.source for each in fit.candidates}
    assert (sources[6], sources[8], sources[16]) == ("compiler", "compiler", "estimate")
    assert "12.0 GiB (compiler)" in fit.recommendations[0].text


def test_the_estimate_shows_at_once_and_the_stop_button_keeps_it(ask, monkeypatch):
    limits, shown = ProcessLimits(), []
    monkeypatch.setattr(run, "Compiler", Doubling)
    monkeypatch.setattr(Doubling, "compile", lambda *_: threading.Event.wait(limits.cancelled))
    monkeypatch.setattr(ProgressDisplay, "_replace", lambda self, content: shown.append(content))
    display = ProgressDisplay(updates_in_place=True)

    def show(progress):
        display.show(progress)
        if progress.estimate:
            raise KeyboardInterrupt

    fit = run.run(ask.shell, Request(CELL, TARGETS["v5e-8"]), limits, show)
    assert shown[-1].text.startswith("Fits on a v5e-8") and "is confirming" in shown[-1].html
    assert (fit.fits, fit.source) == (True, "estimate") and "It was stopped" in fit.notes[0]


def test_a_compiler_that_crashes_leaves_the_estimate(ask):
    fit = ask.fit(CELL, compiles=True)
    assert (fit.fits, fit.source, fit.libtpu) == (True, "estimate", None)
    assert "has not confirmed" in fit.notes[0] and "crashed" in fit.notes[0]


def test_a_refusal_stands_when_a_later_compile_fails(ask, monkeypatch):
    class Once(Doubling):
        def compile(self, hlo, finish=False):
            if self.seconds:
                raise NoAnswer("It crashed.")
            return super().compile(hlo, finish)

    monkeypatch.setattr(run, "Compiler", Once)
    fit = ask.fit(CELL, compiles=True, batch=Variable.parse("BATCH"), other_precision=False)
    assert (fit.fits, fit.source) == (False, "compiler") and "has not confirmed" in fit.notes[0]
    assert fit.best_batch < 12


def test_a_compiler_that_is_not_at_its_path_leaves_the_estimate(ask, monkeypatch, tmp_path):
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "gone.txt"))
    fit = ask.fit(CELL, compiles=True)
    assert (fit.fits, fit.source, fit.libtpu) == (True, "estimate", None)
    assert "Correct or unset `TPU_LIBRARY_PATH`" in fit.notes[0]
