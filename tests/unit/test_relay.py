"""What reaches the notebook of the cores' output, and when."""

import pytest
from clock import Clock

from xla_magics.cores import relay as relay_module
from xla_magics.cores.relay import Relay
from xla_magics.protocol.messages import Display, Text


@pytest.fixture
def clock():
    return Clock()


def test_text_is_sent_in_batches_with_only_a_bar_s_last_state(clock, capsys):
    relay = Relay(False, clock)
    for text in ("one\n", "\r10%", "\r20%"):
        relay.add(Text(0, "stdout", text))
    relay.tick()
    assert capsys.readouterr().out == ""
    clock.now += 0.2
    relay.tick()
    assert capsys.readouterr().out == "one\n\r20%"
    relay.note("a note")
    assert capsys.readouterr() == ("\n", "a note\n")


def test_other_ranks_keep_their_first_and_last_lines(clock, capsys):
    relay = Relay(False, clock)
    relay.add(Text(3, "stdout", "".join(f"{number}\n" for number in range(1000))))
    lines = relay.close()[3].splitlines()
    assert lines == [*map(str, range(100)), "[800 lines not shown]", *map(str, range(900, 1000))]
    assert capsys.readouterr().out == ""


def test_shown_ranks_do_not_cut_into_each_other_s_lines(clock, capsys):
    relay = Relay(True, clock)
    for rank, text in ((0, "a"), (1, "b\nrest"), (0, "c\n")):
        relay.add(Text(rank, "stdout", text))
    assert relay.close() == {}
    assert capsys.readouterr().out == "[rank 1] b\n[rank 0] ac\n[rank 1] rest\n"


def test_a_flood_shows_its_latest_lines_now_and_then(clock, capsys):
    relay = Relay(False, clock)
    relay.add(Text(0, "stdout", "".join(f"line {number}\n" for number in range(20_000))))
    relay.flush()
    shown = capsys.readouterr().out.count("\n")
    assert 5000 < shown < 6000
    clock.now += 6
    relay.tick()
    gap, *tail = capsys.readouterr().out.splitlines()
    assert gap == f"[{20_000 - shown - 10:,} lines not shown]" and tail[-1] == "line 19999"
    relay.add(Text(0, "stdout", "calm\n"))
    relay.close()
    assert capsys.readouterr().out == "calm\n"


def test_displays_past_the_allowance_are_counted_and_it_recovers(clock, capsys, monkeypatch):
    published = []
    monkeypatch.setattr(relay_module, "publish_display_data", lambda *a: published.append(a))
    relay = Relay(False, clock)
    for _ in range(205):
        relay.add(Display(0, {"text/html": "early"}))
    clock.now += 1
    relay.add(Display(0, {"image/png": "late"}, metadata={"width": 9}))
    relay.close()
    assert len(published) == 201 and published[-1] == ({"image/png": "late"}, {"width": 9})
    assert capsys.readouterr().err == "[5 displays not shown]\n"
