"""The views, the magic and the command line."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import oom_messages as messages
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from xla_magics.__main__ import main
from xla_magics.advice.explain import explain
from xla_magics.base.figures import GIB
from xla_magics.diagnose.facts import CompiledCandidate, RunFacts
from xla_magics.errors import XlaMagicsError
from xla_magics.notebook.magics.explain import ExplainMagics

OUR_TAGS = {
    "div",
    "span",
    "ol",
    "li",
    "pre",
    "code",
    "details",
    "summary",
    "table",
    "tr",
    "th",
    "td",
}
MARKUP = ["<script>", "</pre>", "<img src=x onerror=f()>", "`", "'", "&lt;b&gt;", "{{7}}", "<b>"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.sampled_from(MARKUP), min_size=1, max_size=5).map("".join))
def test_markup_stays_text(markup):
    operator = f'op_name="{markup}" source_file="{markup}" source_line=1'
    entry = messages.entry(1, "16.00G", "f32[33554432,4]{1,0:T(8,128)}", "512.00M", operator)
    text = markup + messages.report(20.0, entry, unpadded=4.5)
    facts = RunFacts(batch=8, batch_name=markup, lost_names=(markup,))
    page = Page(explain(text, facts=facts, label=markup)._repr_html_())
    assert page.tags <= OUR_TAGS and page.attributes <= {"style", "class", "title"}
    assert text in page.text


def test_text_leads_with_the_verdict_and_names_its_sources():
    lines = str(explain("\x1b]0;title\x07" + messages.ATTENTION, label="recorded")).splitlines()
    assert lines[:3] == [
        "[recorded]",
        "Out of TPU memory (HBM), while compiling",
        "  Needs at least 22.0 GiB per core, has 15.7 GiB, 6.3 GiB over (compiler)",
    ]
    assert all(line.isprintable() for line in lines)


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    magics = ExplainMagics(shell)
    shell.register_magics(magics)
    shell.events.register("post_run_cell", magics.after_cell)
    shell.user_ns.update(report=messages.ATTENTION)
    yield shell
    shell.events.unregister("post_run_cell", magics.after_cell)
    InteractiveShell.clear_instance()


def run(shell, cell):
    with capture_output() as captured:
        result = shell.run_cell(cell)
    return result.error_in_exec, [output.data["text/plain"] for output in captured.outputs]


def test_an_oom_is_explained_under_its_cell_and_still_raised(shell):
    error, shown = run(shell, "raise ValueError(report)")
    assert isinstance(error, ValueError)
    assert len(shown) == 1 and "22.0 GiB" in shown[0]


def test_a_real_failed_allocation_is_explained(shell):
    error, shown = run(shell, "bytearray(2**60)")
    assert isinstance(error, MemoryError) and shown[0].startswith("Out of host RAM")


def test_a_setup_error_is_explained_under_its_cell(shell):
    [shown] = run(shell, f"raise ValueError({messages.NPROCS!r})")[1]
    assert shown.startswith("Not out of memory") and "Leave out `nprocs`" in shown


def test_other_errors_are_untouched_until_asked_about(shell):
    assert run(shell, "1 / 0")[1] == []
    assert run(shell, "%tpu_explain")[1][0].startswith("No out-of-memory error found")


def test_our_own_error_is_shown_again_only_on_request(shell):
    error = shell.user_ns["error"] = XlaMagicsError(messages.BUFFER)
    error.diagnosis = explain(messages.ATTENTION, facts=RunFacts(batch=32, cell_line=9))
    assert run(shell, "raise error")[1] == []
    run(shell, "%tpu_explain --bach 3")
    shown = run(shell, "%tpu_explain --batch 128")[1][0]
    assert "cell line 9" in shown and "128 samples" in shown


def test_compiled_figures_appear_after_a_fit(shell):
    run(shell, "raise ValueError(report)")
    magics = shell.magics_manager.registry["ExplainMagics"]
    magics.add_compiled([CompiledCandidate(16, "float32", 13 * GIB, True)])
    assert "13.0 GiB (compiler)" in run(shell, "%tpu_explain")[1][0]


def test_pasted_text_and_variables(shell):
    pasted = run(shell, f'%%tpu_explain --batch 64 --label "a recording"\n{messages.ATTENTION}')[1]
    named = run(shell, 'size = 64\n%tpu_explain report --batch size --label "a recording"')[1]
    assert pasted == named and pasted[0].startswith("[a recording]")


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        ("%tpu_explain", "no error to explain"),
        ("%tpu_explain missing", "Cannot read `missing`"),
        ("%tpu_explain len", "not an exception or a message"),
        ("%tpu_explain report --batch 0", "whole number"),
        ("%tpu_explain report --batch 1.5", "whole number"),
        ("%%tpu_explain report\ntext", "not both"),
    ],
)
def test_bad_usage_is_named(shell, cell, complaint):
    error, _ = run(shell, cell)
    assert isinstance(error, UsageError) and complaint in str(error)


@pytest.mark.parametrize(
    ("content", "status"),
    [(messages.CUDA, 0), (messages.NPROCS, 0), ("all is well", 1), ("", 2), (None, 2)],
    ids=["oom", "setup", "none", "empty", "missing"],
)
def test_exit_status(tmp_path, capsys, content, status):
    log = tmp_path / "log"
    if content is not None:
        log.write_text(content)
    assert main(["explain", str(log)]) == status
    assert capsys.readouterr().err.startswith("error:") == (status == 2)


def test_standard_input_to_json_imports_no_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "xla_magics", "explain", "--json", "--batch=64"],
        input=messages.ATTENTION.encode("utf-16"),
        capture_output=True,
        check=True,
    )
    found = json.loads(process.stdout)
    assert (found["used_bytes"], found["free_bytes"], found["batch"]) == (22 * GIB, None, 64)
    assert {"action", "text", "code"} <= set(found["advice"][0])
    assert b" torch" not in process.stderr
