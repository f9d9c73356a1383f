"""`%hbm_watch` in a kernel, in a saved notebook and in a terminal."""

import csv
import subprocess
import sys

import nbclient
import nbconvert
import nbformat
import pytest
from kernel import IMPORTS, Kernel

SAMPLERS = "[t.name for t in __import__('threading').enumerate()].count('hbm_watch')"
ALLOCATE = "block = torch.ones((rank + 1) * 2**20).to(device)\ntime.sleep(1.5)"
LATEST = "{r: (m.used, m.limit, m.source) for r, m in xla_magics.timeline()[-1].cores.items()}"


@pytest.fixture
def watched(nb):
    nb.run("%hbm_watch --interval 0.2")
    yield nb
    nb.run("%hbm_watch stop")
    assert nb.value(SAMPLERS) == 0


def test_it_follows_the_cores_through_a_restart_with_a_gap(watched):
    watched.step(ALLOCATE)
    assert watched.value(LATEST) == {0: (2**22, None, "rehearsal"), 1: (2**23, None, "rehearsal")}
    watched.run("%tpu_reset\ntime.sleep(1)")
    assert watched.value(LATEST) == {}
    watched.step(ALLOCATE)
    assert len(watched.value(LATEST)) == 2


def test_it_moves_during_a_cell_and_writes_into_none(watched):
    watched.run("count = len(xla_magics.timeline())")
    output = watched.run("time.sleep(2)")
    assert output.text.strip() == ""
    assert watched.value("len(xla_magics.timeline()) - count") >= 3


def test_a_second_watch_adds_no_sampler(watched):
    watched.run("%hbm_watch --window 60")
    assert any("image/png" in data for data in watched.step("pass", "--watch").displays)
    assert watched.value(SAMPLERS) == 1


def test_it_saves_a_table_and_a_picture_with_marks(watched):
    watched.step(f"{ALLOCATE}\nblock += 1\ntorch_xla.sync()\ntime.sleep(1)")
    watched.fail("raise MemoryError")
    watched.run("time.sleep(0.6)\n%hbm_watch save 'my run.csv'\n%hbm_watch save run.png")
    with open(watched.folder / "my run.csv") as file:
        rows = list(csv.DictReader(file))
    assert (rows[-1]["core1_used_bytes"], rows[-1]["core_source"]) == (str(2**23), "rehearsal")
    assert {"cell", "compile", "oom"} <= {e for row in rows for e in row["events"].split()}
    assert (watched.folder / "run.png").read_bytes().startswith(b"\x89PNG")


def test_shared_pages_count_once(watched):
    watched.run("big = np.ones(2**26)")
    watched.step("big.sum()", cores=4)
    watched.run("from xla_magics.watch.host_load import read_shares")
    cores = watched.value(f"read_shares({watched.core_pids()}, None).cores")
    assert 2**29 < cores < 3 * 2**29


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("save", "one file"),
        ("save x.txt", ".csv or a .png"),
        ("save absent/x.csv", "No such file"),
        ("show absent.jsonl", "No such file"),
        ("--interval 0", "above 0"),
        ("--log .", "Is a directory"),
        ("start", "invalid choice"),
    ],
)
def test_bad_input(watched, line, phrase):
    assert phrase in watched.fail(f"%hbm_watch {line}").text


def test_the_log_outlives_a_killed_kernel(tmp_path, nb):
    with Kernel(tmp_path) as doomed:
        doomed.run("%hbm_watch --interval 0.1 --log memory.jsonl\nimport time; time.sleep(1)")
        doomed.process.kill()
    output = nb.run(f"%hbm_watch show {tmp_path}/memory.jsonl")
    assert "A replay" in output.stdout and "image/png" in output.displays[-1]


def test_a_kernel_that_holds_the_device_is_read_but_never_started(new_kernel):
    new_kernel.run(f"{IMPORTS}\n%hbm_watch --interval 0.1\ntime.sleep(0.5)")
    assert not new_kernel.value("torch_xla._XLAC._xla_runtime_is_initialized()")
    new_kernel.run("block = torch.ones(2**20).to('xla')\ntime.sleep(1)")
    assert new_kernel.value(LATEST) == {0: (2**22, None, "rehearsal")}


def test_a_saved_notebook_holds_the_latest_chart(tmp_path):
    cells = ["%load_ext xla_magics", "%hbm_watch", "%%tpu_step --cores 2\npass"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.execute(notebook, cwd=tmp_path)
    gauges, chart = notebook.cells[1].outputs
    assert chart.data["image/png"] and "core 1" in gauges.data["text/html"]
    assert "widget" not in nbformat.writes(notebook)


def test_a_stopped_watch_is_exported_with_its_bars_chart_and_findings(tmp_path):
    step = "%%tpu_step --cores 2\nopen('both.txt', 'w').close()"
    cells = ["%load_ext xla_magics", "%hbm_watch --widget", step, "%hbm_watch stop"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.execute(notebook, cwd=tmp_path)
    notebook.cells = [notebook.cells[1]]
    page, _ = nbconvert.HTMLExporter(template_name="basic").from_notebook_node(notebook)
    assert all(part in page for part in ("core 1", "same_file", "data:image/png"))
    assert "widget-view" not in page


def test_a_terminal_gets_text():
    code = "%load_ext xla_magics\n%hbm_watch"
    output = subprocess.check_output([sys.executable, "-m", "IPython", "-c", code], text=True)
    assert "host RAM" in output and "(measured)" in output


def test_tensors_are_only_counted_at_a_sync_and_never_in_the_middle_of_the_cell(nb):
    nb.run("%hbm_watch --interval 0.1")
    nb.step("""
        from xla_magics.xla import memory
        counts, original = [], memory.live_tensors
        memory.live_tensors = lambda: counts.append(1) or original()
        time.sleep(2)
        seen = [len(counts)]
        torch_xla.sync()
        seen.append(len(counts))
    """)
    nb.run("%hbm_watch stop")
    assert nb.on_cores("seen") == [[0, 1]] * 2


def test_counting_leaves_alone_the_tensors_that_another_thread_frees(nb):
    output = nb.step(
        """
        import threading
        from xla_magics.xla.memory import live_tensors
        def churn():
            while threading.current_thread() is thread:
                views = [torch.ones(2, 2)[0] for _ in range(99)]  # only C++ holds their bases
        thread = threading.Thread(target=churn)
        thread.start()
        for _ in range(300):
            live_tensors()
        thread = None
        """,
        cores=1,
    )
    assert output.stderr == ""


def test_the_watch_of_a_cell_outlives_clear_output(watched):
    watched.run("from IPython.display import clear_output")
    output = watched.step("clear_output()\nprint('after')", "--watch")
    kinds = [each["msg_type"] for each in output.messages]
    assert kinds[kinds.index("clear_output") :].count("display_data") >= 2


def test_a_widget_gives_way_to_a_still_when_the_watch_stops(nb):
    live = nb.run("%hbm_watch --widget").displays
    assert all(any("widget" in kind for kind in data) for data in live)
    updates = [
        m["content"]["data"] for m in nb.run("%hbm_watch stop").messages if "data" in m["content"]
    ]
    stills = [sorted(data) for data in updates if "text/plain" in data]
    assert stills == [["text/html", "text/plain"], ["image/png", "text/plain"]]


@pytest.mark.parametrize("inside", ["Monitor.sample", "Chart.draw"])
def test_a_press_of_stop_inside_our_own_code_prints_nothing_and_breaks_nothing(new_kernel, inside):
    new_kernel.run(f"""
        import signal, threading
        from xla_magics.watch.views.chart import Chart
        from xla_magics.watch.monitor import Monitor
        def pressed(*args, original={inside}, **kwargs):
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGINT)
            return original(*args, **kwargs)
        {inside} = pressed
    """)
    texts = [
        new_kernel.run(cell).text
        for cell in ("%hbm_watch", "import time; time.sleep(1.5)", "%hbm_watch stop")
    ]
    assert "KeyboardInterrupt" not in "".join(texts) and "is stopped" in texts[-1]
    assert new_kernel.value(SAMPLERS) == 0
