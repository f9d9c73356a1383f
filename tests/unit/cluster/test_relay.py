"""What reaches the notebook of the cores' output, and when."""

import pytest
from clock import Clock

from xla_magics.cluster.kernel import bar_panel
from xla_magics.cluster.kernel import relay as relay_module
from xla_magics.cluster.kernel.relay import Relay
from xla_magics.cluster.messages import Bar, Display, Text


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
    assert capsys.readouterr() == ("\ra note\n\r20%", "")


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


@pytest.fixture
def screen(monkeypatch):
    """What a front end would show of the displays, and how many messages it got."""

    class Screen(list):
        messages = 0

    def publish(data, metadata=None, transient=None, update=False):
        shown.messages += 1
        key = transient and transient["display_id"]
        if update:
            shown[:] = [(key, data) if old == key else (old, was) for old, was in shown]
        else:
            shown.append((key, data))

    shown = Screen()
    for module in (relay_module, bar_panel):
        monkeypatch.setattr(module, "publish_display_data", publish)
    monkeypatch.setattr(relay_module, "clear_output", lambda wait: shown.clear())
    return shown


def texts(screen):
    return [data["text/plain"] for _, data in screen if data]


def test_of_a_flood_of_displays_the_first_and_the_last_are_shown(clock, capsys, screen):
    relay = Relay(False, clock)
    for number in range(300):
        relay.add(Display(0, {"text/plain": number}))
    relay.close()
    assert texts(screen) == [*range(200), *range(250, 300)]
    assert capsys.readouterr().err == "[50 displays not shown]\n"


@pytest.mark.parametrize("show_all", [False, True])
def test_the_last_state_of_every_display_arrives(clock, screen, show_all):
    relay = Relay(show_all, clock)
    for step in range(3000):
        for name in "ab":
            relay.add(Display(0, {"text/plain": f"{name}{step}"}, name, update=step > 0))
        clock.now += 0.001
        relay.tick()
    relay.add(Display(0, {"text/plain": "score", "text/html": "score"}))
    relay.close()
    assert texts(screen) == ["a2999", "b2999", "score"] and screen.messages < 100


def test_an_animation_ends_on_its_last_frame(clock, capsys, screen):
    relay = Relay(False, clock)
    for number in range(300):
        relay.add(Display(0, None))
        relay.add(Display(0, {"text/plain": number}))
    relay.add(Text(0, "stdout", "done\n"))
    relay.close()
    assert texts(screen) == [299] and capsys.readouterr() == ("done\n", "")


def test_each_bar_of_each_shown_rank_has_a_line_that_moves(clock, capsys, screen):
    relay = Relay(True, clock)
    for share in ("1%", "2%"):
        relay.add(Text(1, "stdout", f"\rby hand {share}"))
        relay.add(Bar(0, 7, f"epoch {share}"))
        relay.add(Bar(0, 8, f"batch {share}"))
        relay.note("a note")
    assert texts(screen) == ["[rank 0] epoch 2%\n[rank 0] batch 2%\n[rank 1] by hand 2%"]
    relay.add(Bar(0, 8, None))
    relay.close()
    assert texts(screen) == []
    assert capsys.readouterr() == ("[rank 1] by hand 2%\n", "a note\na note\n[rank 0] epoch 2%\n")


def test_a_terminal_gets_the_innermost_bar(clock, capsys, screen):
    relay = Relay(False, clock, updates_in_place=False)
    relay.add(Bar(0, 7, "epoch"))
    relay.add(Bar(0, 8, "batch"))
    relay.flush()
    assert (screen, capsys.readouterr().err) == ([], "\rbatch")
