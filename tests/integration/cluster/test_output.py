"""What the cores print and display."""

import pytest
from kernel import step_cell


def test_output_streams_before_the_cell_ends(nb):
    nb.start(step_cell("print('early')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)"))
    nb.read(until="early")
    (nb.folder / "go").touch()
    assert nb.read().error is None


def test_other_ranks_are_folded_and_stay_text(nb):
    output = nb.step("print(f'<b>rank {rank}</b>')")
    assert "<b>rank 0</b>" in output.stdout and "rank 1" not in output.stdout
    assert "<details" in output.html and "&lt;b&gt;rank 1&lt;/b&gt;" in output.html


def test_show_all_prefixes_whole_lines(nb):
    lines = nb.step("print('a', end='')\nprint(rank)", "--show all").stdout.splitlines()
    assert {"[rank 0] a0", "[rank 1] a1"} <= set(lines)


def test_the_last_expression_and_figures_are_shown(nb):
    assert [d["text/plain"] for d in nb.step("rank + 41").displays] == ["41"]
    assert nb.step("rank + 41;").displays == []
    nb.run("import matplotlib.pyplot as plt")
    output = nb.step("plt.plot([1, 2])\nplt.show()")
    assert sum("image/png" in data for data in output.displays) == 1


def test_a_value_is_formatted_as_ipython_formats_it(nb):
    nb.run("""
        class Card:
            def _repr_mimebundle_(self, **_):
                return {"text/html": "<i>card</i>", "application/json": {"a": 1}}
    """)
    [card] = nb.step("Card()").displays
    assert (card["text/html"], card["application/json"]) == ("<i>card</i>", {"a": 1})
    [image] = nb.step(
        "from PIL import Image\ndisplay(Image.new('L', (1, 1))) if not rank else None"
    ).displays
    assert image["image/png"].startswith("iVBOR")


def test_progress_bars_are_text(nb):
    nb.run("from tqdm.auto import tqdm\nfrom tqdm.notebook import trange")
    output = nb.step("for _ in tqdm(range(3)): pass\nfor _ in trange(5): pass")
    assert "3/3" in output.stderr and "5/5" in output.stderr


@pytest.mark.parametrize("flag", ["--show all", "--independent"])
def test_nested_bars_move_in_place_and_leave_only_what_tqdm_would(nb, flag):
    nb.run("from tqdm.auto import tqdm")
    cell = """
        for _ in tqdm(range(2), "epoch"):
            for _ in tqdm(range(4), "batch", leave=False):
                time.sleep(0.2)
            tqdm.write("saved")
    """
    output = nb.step(cell, flag)
    panels = [
        m["content"]["data"].get("text/plain", "")
        for m in output.messages
        if "data" in m["content"]
    ]
    starts = [[line[:14] for line in panel.splitlines()] for panel in panels]
    assert [f"[rank {r}] {name}" for r in (0, 1) for name in ("epoch", "batch")] in starts
    left = sorted(line[:20] for line in output.stderr.splitlines())
    assert left == ["[rank 0] epoch: 100%", "[rank 1] epoch: 100%"]
    assert output.stdout.count("saved") == 4 and not any(output.displays)


def test_another_rank_s_figure_is_folded_with_its_output(nb):
    nb.run("import matplotlib.pyplot as plt")
    assert 'src="data:image/png;base64,iVBOR' in nb.step("if rank: plt.plot([1]); plt.show()").html


def test_native_output_and_the_notebook_s_loggers_are_captured(nb):
    nb.run("""
        import logging
        log = logging.getLogger("mine")
        log.setLevel(logging.INFO)
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("LOG %(message)s"))
    """)
    output = nb.step("""
        import ctypes
        ctypes.CDLL(None).puts(b"from C")
        log.info("from a logger")
    """)
    assert "from C" in output.stdout
    assert output.stderr.count("LOG from a logger") == 1


def test_a_flood_is_capped_and_its_end_is_shown(nb):
    output = nb.step("for i in range(300_000):\n    print('line', i)")
    assert len(output.text) + len(output.html) < 600_000 and len(output.messages) < 500
    assert "line 0\n" in output.stdout and "line 299999" in output.stdout
    assert "lines not shown" in output.stdout


def test_a_display_ends_on_its_last_update_and_the_next_one_arrives(nb):
    output = nb.step("""
        from IPython.display import HTML
        handle = display(HTML("step 0 of 300"), display_id=True)
        for step in range(1, 301):
            handle.update(HTML(f"step {step} of 300"))
        display(HTML("score 0.9"));
    """)
    shown = [
        m["content"]["data"].get("text/html") for m in output.messages if "data" in m["content"]
    ]
    assert [text for text in shown if text.startswith("step")][-1] == "step 300 of 300"
    assert shown.count("score 0.9") == 1
