"""How a magic's line is read, and how a new `%%tpu_step` line is suggested."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import oom_messages as messages
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import xla_magics
from xla_magics.base.flags import RunFlags
from xla_magics.base.hardware import Layout, Tpu, choose_layout
from xla_magics.notebook.magics.arguments import duration, parse_line
from xla_magics.notebook.step.facts import step_facts
from xla_magics.source.cell import Cell
from xla_magics.training.events import Activity


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance()
    xla_magics.load_ipython_extension(shell)
    yield shell
    xla_magics.unload_ipython_extension(shell)
    InteractiveShell.clear_instance()


def complaint(shell, cell):
    return str(shell.run_cell(cell).error_in_exec)


def test_no_magic_reads_its_comment(shell):
    ours = [
        (kind, name)
        for kind, magics in shell.magics_manager.magics.items()
        for name, magic in magics.items()
        if magic.__module__.startswith("xla_magics")
    ]
    assert len(ours) == 11
    for kind, name in ours:
        cell = "%%{} stop --bad  # it's {{open('ran', 'w')}}\npass"
        cell = cell if kind == "cell" else cell[1:].partition("\n")[0]
        error = shell.run_cell(cell.format(name)).error_in_exec
        assert isinstance(error, UsageError) and str(error).endswith("--bad"), name
    assert not shell.run_cell("open('ran')").success


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("run#1.jsonl # the first", "run#1.jsonl"),
        ("'run #1.jsonl'  # don't lose it", "run #1.jsonl"),
        ("$name  # costs $5 {", "given"),
        ('"{name} #2"  #', "given #2"),
    ],
)
def test_only_the_comment_is_dropped(shell, line, path):
    shell.user_ns["name"] = "given"
    assert complaint(shell, f"%hbm_watch show {line}").startswith(f"Cannot use {path}:")


def test_a_function_s_variables_are_still_expanded(shell):
    cell = "def show(name):\n    %hbm_watch show $name  # a comment\nshow('local')"
    assert complaint(shell, cell).startswith("Cannot use local:")


def test_pasted_text_stays_as_it_is(shell):
    text = "Allocation (size=99) would exceed memory (size=9) :: #allocation9 # $x {y}\n"
    assert shell.run_cell(f"%%tpu_explain --label 'run #2'  # why?\n{text}").success
    diagnosis = shell.magics_manager.registry["ExplainMagics"].last_diagnosis
    assert (diagnosis.message, diagnosis.label) == (text, "run #2")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("8h30m", 30600),
        ("90m", 5400),
        ("5s", 5),
        ("2.5", 2.5),
        ("1.5H", 5400),
        ("'1h 1m 1s'", 3661),
    ],
)
def test_a_budget_is_read_in_hours_minutes_and_seconds(text, seconds):
    assert duration(text) == seconds


@pytest.mark.parametrize("text", ["0", "0s", "8h30", "30m8h", "1d", "''"])
def test_a_budget_that_could_be_misread_is_refused(shell, text):
    assert "such as 8h30m" in complaint(shell, f"%%tpu_step --budget {text}\npass")


@pytest.fixture
def parse(shell):
    """Reads a line as `%%tpu_step` does, in a notebook with the variables that the tests use."""
    shell.user_ns.update(
        N=2,
        cfg=SimpleNamespace(n=2, sizes={"a # b": 2}),
        FLAGS="--out a b --accumulate 2 --cores 4",
        FOLDS="--watch --independent --cores 1",
        EMPTY="",
    )
    magics = shell.magics_manager.registry["StepMagics"]
    return lambda line: magics._options(line.removeprefix("%%tpu_step"))


def assert_changes_only(parse, old_line, new_line, **changes):
    old, new = parse(old_line), parse(new_line)
    assert new == replace(old, flags=replace(old.flags, **changes), line=new.line)


def advice_for(shell, options):
    """The advice, by action, after a step with these options has run out of memory."""
    session, (cell, _) = shell.meta.xla_magics.session, Cell.parse("pass")
    facts = step_facts(session, Activity(), Layout(8, 8), cell, options)
    diagnosis = xla_magics.explain(messages.ATTENTION, 32, facts)
    return {each.action: each for each in diagnosis.advice}


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("", ""),
        ("--accumulate $N --watch", "--watch"),
        ("--accumulate $cfg.n", ""),
        ("--accumulate {N} --cores $N", "--cores $N"),
        ("--accumulate {cfg.n * 2} --timeout {cfg.n  *  9}", "--timeout {cfg.n  *  9}"),
        ("--accumulate {cfg.sizes['a # b']} --watch", "--watch"),
        ("--accumulate=4 --watch", "--watch"),
        ("--acc={cfg.n * 2} --watch", "--watch"),
        ("--accumulate 2 --fresh --accumulate 4", "--fresh"),
        ("--acc 2 --c 4", "--c 4"),
        ("--a 2 $EMPTY", "$EMPTY"),
        ("$FLAGS", "$FLAGS"),
        ("--accumulate 4 {FLAGS} --watch", "{FLAGS} --watch"),
        ("{'--acc 2' if N else ''}", "{'--acc 2' if N else ''}"),
        ("--budget '1h  2m' --acc 2", "--budget '1h  2m'"),
        ('--tpu "a --acc 2 # b" --acc 2', '--tpu "a --acc 2 # b"'),
        ("--out a b --accumulate 2 --ignore=would_not_fit", "--out a b --ignore=would_not_fit"),
        ("--out a b", "--out a b"),
        ("--acc 2  # it's not --accumulate {8", ""),
        ("--watch # --accumulate 8", "--watch"),
    ],
)
def test_advised_lines_change_one_flag_and_keep_the_rest_as_typed(shell, parse, line, kept):
    advice = advice_for(shell, parse(line))
    batch = advice["batch"]
    assert batch.batch * batch.accumulation == 32 * parse(line).flags.accumulate
    assert batch.step_line == f"%%tpu_step {kept}".strip() + f" --accumulate {batch.accumulation}"
    assert_changes_only(parse, line, batch.step_line, accumulate=batch.accumulation)
    assert_changes_only(parse, line, advice["precision"].step_line, bf16=True)


@pytest.mark.parametrize(
    ("line", "suggested"),
    [
        ("--c 4 --watch", "--cores 8 --watch"),
        ("--out a b --cores=4 --spmd  # --cores 2", "--cores 8 --out a b --spmd"),
        ("--cores {cfg.n * 2} --cores $N", "--cores 8"),
        ("--cores 4 --budget '1h  2m'", "--cores 8 --budget '1h  2m'"),
        ("$FLAGS --watch", "$FLAGS --watch --cores 8"),
    ],
)
def test_a_refused_number_of_cores_is_corrected(parse, line, suggested):
    flags = parse(line).flags
    with pytest.raises(xla_magics.XlaMagicsError) as caught:
        choose_layout(Tpu("v5e", 8), flags.cores, flags.spmd, line)
    new_line = str(caught.value).splitlines()[-1]
    assert new_line == f"%%tpu_step {suggested}"
    assert_changes_only(parse, line, new_line, cores=8)


def fit_of_last_step(shell, options, fit_line):
    """The flags that `%tpu_fit` takes after a step, and the line that its advice starts from."""
    shell.meta.xla_magics.session.last_cell = "pass", options
    magics = shell.magics_manager.registry["FitMagics"]
    flags = magics._request(parse_line(magics.tpu_fit, fit_line), None).flags
    return flags, str(magics._step_line(flags, is_last_step=True))


@pytest.mark.parametrize(
    ("line", "fit_line", "changes", "suggested"),
    [
        ("--acc $N --c 4", "--bf16", {"bf16": True}, "--acc $N --c 4 --bf16"),
        ("$FLAGS", "--accumulate 8", {"accumulate": 8}, "$FLAGS --accumulate 8"),
        ("--acc $N --watch", "--accumulate 1", {"accumulate": 1}, "--watch"),
        ("$FLAGS", "--accumulate 1", {"accumulate": 1}, "--out a b --cores 4"),
        ("--ind --acc $N", "--spmd", {"spmd": True, "independent": False}, "--acc $N --spmd"),
        (
            "$FOLDS --acc $N",
            "--spmd --cores 8",
            {"spmd": True, "independent": False, "cores": None},
            "--watch --acc $N --spmd",
        ),
    ],
)
def test_a_fit_s_own_flags_reach_the_line(shell, parse, line, fit_line, changes, suggested):
    _, new_line = fit_of_last_step(shell, parse(line), fit_line)
    assert new_line == f"%%tpu_step {suggested}"
    assert_changes_only(parse, line, new_line, **changes)


def test_a_fit_s_line_does_without_a_variable_that_is_gone(shell, parse):
    options = parse("$FOLDS")
    del shell.user_ns["FOLDS"]
    flags, new_line = fit_of_last_step(shell, options, "--spmd")
    assert parse(new_line).flags == flags == RunFlags(cores=1, spmd=True)


@pytest.mark.parametrize("line", ["", "--independent", "--spmd"])
def test_a_fit_of_the_last_step_cannot_be_both_spmd_and_independent(shell, parse, line):
    with pytest.raises(UsageError, match="--independent"):
        fit_of_last_step(shell, parse(line), "--spmd --independent")


@pytest.mark.parametrize("magic", ["tpu_step", "tpu_fit"])
def test_spmd_cannot_be_independent(shell, magic):
    error = shell.run_cell(f"%%{magic} --spmd --independent\npass").error_in_exec
    assert isinstance(error, UsageError) and "--independent" in str(error)
