"""Every magic's line may end in a comment."""

import sys

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import xla_magics
from xla_magics.notebook.magics.arguments import duration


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
