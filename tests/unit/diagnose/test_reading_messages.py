import html
import json
import random
import re
import textwrap

import oom_messages as messages
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xla_magics.advice.explain import explain
from xla_magics.base.figures import GIB
from xla_magics.diagnose.input_text import MAX_BYTES, UnreadableInput
from xla_magics.diagnose.model import Allocation

FIGURES = ("used", "capacity", "exceeded", "requested", "free")
NOISE = "step 12 loss 0.693 memory 41% ███\n"


def prefixed(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


def shuffled_copies(text, seed=0):
    generator = random.Random(seed)
    copies = [iter(text.splitlines()) for _ in range(8)]
    turns = copies * len(text.splitlines())
    generator.shuffle(turns)
    return "\n".join(next(copy) for copy in turns)


DAMAGE = {
    "none": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "colour": lambda text: re.sub(r"\d[\d.]*", "\x1b[1;36m\\g<0>\x1b[0m", text),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "repr": repr,
    "json": json.dumps,
    "html": html.escape,
    "one line": lambda text: " ".join(text.split()),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "wrapped": lambda text: textwrap.fill(text, 37),
    "wrapped and prefixed": lambda text: prefixed("81.5s 204 ")(textwrap.fill(text, 37)),
    "quoted": prefixed("> "),
    "glog": prefixed("E0102 03:04:05.678901 140 error_handling.py:75] "),
    "ranks": prefixed("[rank3]: "),
    "eight copies": lambda text: f"{text}\n" * 8,
    "eight in step": lambda text: "".join(f"{line}\n" * 8 for line in text.splitlines()),
    "eight shuffled": shuffled_copies,
    "inside a long log": lambda text: f"{NOISE * 20_000}{text}\n{NOISE * 20_000}",
}


@pytest.mark.parametrize("name", messages.MESSAGES)
def test_kind_and_figures_survive_damage(name):
    text, kind, figures = messages.MESSAGES[name]
    for damage_name, damage in DAMAGE.items():
        if damage_name == "inside a long log" and name not in ("report", "killed", "nprocs"):
            continue
        found = explain(damage(text))
        stated = {f: size for f in FIGURES if (size := getattr(found, f"{f}_bytes")) is not None}
        assert (found.kind, stated) == (kind, figures), damage_name


@pytest.mark.parametrize("damage", DAMAGE)
def test_allocations_survive_damage(damage):
    found = explain(DAMAGE[damage](messages.ATTENTION))
    assert [(a.size_bytes / GIB, a.shape) for a in found.allocations] == [
        (2, "f32[32,16,1024,1024]"),
        (2, "f32[32,16,1024,1024]"),
        (0.5, "f32[32,1024,4096]"),
        (0.125, "f32[32,1024,1024]"),
    ]


def test_an_allocation_has_its_operator_and_line():
    assert explain(messages.ATTENTION).allocations[0] == Allocation(
        size_bytes=2 * GIB,
        shape="f32[32,16,1024,1024]",
        layout="{3,2,1,0:T(8,128)}",
        unpadded_bytes=2 * GIB,
        operator="aten__softmax",
        label="fusion.1",
        source_file="/My Drive/net.py",
        source_line=41,
    )


def test_an_entry_number_does_not_join_the_line_before_it():
    found = explain(messages.ATTENTION.replace("  2. Size", "step 7\n  2. Size"))
    assert found.allocations == explain(messages.ATTENTION).allocations


def test_the_list_for_another_memory_space_is_left_out():
    vmem = "".join(messages.entry(n, "4.0K", "f32[8,128]{1,0}") for n in range(1, 9))
    found = explain(f"{messages.ATTENTION}Largest program allocations in vmem:\n{vmem}")
    assert found.allocations == explain(messages.ATTENTION).allocations


def test_a_cut_message_never_gives_a_wrong_figure():
    for text, _, figures in messages.MESSAGES.values():
        for length in range(1, min(len(text), 260), 3):
            found = explain(text[:length])
            for name in FIGURES:
                size = getattr(found, f"{name}_bytes")
                assert size is None or size == pytest.approx(figures[name], rel=0.01), text[:length]


def test_a_report_without_its_first_line_says_what_is_missing():
    found = explain(messages.ATTENTION.partition("\n")[2])
    assert (found.kind, found.used_bytes, len(found.allocations)) == ("hbm_compile", None, 4)
    assert any("missing" in note for note in found.notes)


def test_the_last_of_several_errors_is_explained():
    found = explain(messages.CONVOLUTION + messages.ATTENTION)
    assert (found.used_bytes, found.batch) == (22 * GIB, 32)
    assert any("more than one" in note for note in found.notes)


@pytest.mark.parametrize(
    ("cause", "kind"), [(messages.BUFFER, "hbm_runtime"), (messages.PRESETS, "setup")]
)
def test_a_cause_outranks_the_deaths_that_follow_it(cause, kind):
    assert explain(f"{cause}\nBrokenProcessPool\n{messages.KILLED}").kind == kind


@pytest.mark.parametrize(
    "text",
    [
        "RESOURCE_EXHAUSTED: Quota exceeded for TPUs",
        "    except MemoryError:\nKeyError: 'x'",
        "java.lang.OutOfMemoryError: Java heap space",
        "CUDA error: an illegal memory access was encountered",
        "libgomp.so.1: cannot allocate memory in static TLS block",
        "process 0 terminated with exit code 17",
        "process 0 terminated with signal SIGTERM",
        "Killed 3 stale jobs",
        '"OOMKilled": false',
    ],
)
def test_other_errors_get_no_diagnosis(text):
    found = explain(text)
    assert (found.kind, found.is_oom, found.advice) == ("none", False, ())


def test_an_exception_is_read_by_its_text_and_its_cause():
    error = RuntimeError("training failed")
    error.__cause__ = ValueError(messages.ATTENTION)
    assert explain(error).used_bytes == 22 * GIB


def test_source_lines_in_a_traceback_prove_nothing():
    with pytest.raises(KeyError) as caught:
        {"CUDA out of memory. Tried to allocate 1.00 GiB": 1}["other"]
    assert explain(caught.value).kind == "none"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [(" \n", "empty"), (b"\x1f\x8b\x08abc", "compressed"), (bytes(range(32)) * 9, "binary")],
)
def test_bad_input_is_named(source, complaint):
    with pytest.raises(UnreadableInput, match=complaint):
        explain(source)


def test_input_past_the_limit_is_refused():
    with pytest.raises(UnreadableInput, match="limit of 256 MiB"):
        explain(bytes(MAX_BYTES + 1))


@pytest.mark.parametrize("batch", [0, -4, 2.5, "8", True])
def test_a_bad_batch_is_named(batch):
    with pytest.raises(UnreadableInput, match="whole number"):
        explain(messages.ATTENTION, batch)


TEXTS = st.sampled_from([messages.PADDING, *(text for text, _, _ in messages.MESSAGES.values())])
PIECES = st.text(max_size=6) | st.sampled_from(["0", "0.00", ",", ".", "9" * 30, "[", "{}", "\n"])
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), PIECES), max_size=6)


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(TEXTS, EDITS, st.none() | st.integers(1, 10**6))
def test_edited_messages_never_crash(text, edits, batch):
    for where, removed, inserted in edits:
        at = int(where * len(text))
        text = text[:at] + inserted + text[at + removed :]
    found = explain(f"Error: {text}" + " " * 200, batch)
    assert json.loads(json.dumps(found.to_dict()))["kind"] == found.kind
    assert found.headline in str(found)
    assert all(a.batch < found.batch for a in found.advice if a.action == "batch" and a.batch)


def test_any_figure_may_be_zero():
    for text in (messages.PADDING, *(text for text, _, _ in messages.MESSAGES.values())):
        for number in re.finditer(r"\d+(\.\d+)?", text):
            found = explain(f"{text[: number.start()]}0{text[number.end() :]}", 16)
            assert found.headline in str(found)
