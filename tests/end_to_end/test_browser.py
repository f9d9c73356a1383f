"""JupyterLab in Chromium. With SCREENSHOTS=docs, this saves the pictures that the README shows."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

CELLS = [
    "%load_ext xla_magics\n%hbm_watch",
    """\
%%tpu_step --cores 8
import os, time, torch, torch_xla
blocks = []
while not os.path.exists("enough"):
    if os.path.exists("rise") and len(blocks) < 4 + rank // 4:
        blocks.append(torch.ones(2**23).to(device))
    torch_xla.sync()
    time.sleep(2)""",
]
MESSAGE = "Ran out of memory in memory space hbm. Used 24.61G of 15.75G hbm."
OUTPUT_CELLS = [
    "%load_ext xla_magics\nimport time, torch, torch_xla.distributed.parallel_loader as pl\n"
    "from tqdm.auto import tqdm\nclass CFG:\n    batch_size = 64",
    """\
%%tpu_step --cores 2 --show all
import os
for epoch in tqdm(range(1), "epoch"):
    for _ in tqdm(iter(lambda: os.path.exists("enough"), True), "batch", leave=False):
        time.sleep(0.1)""",
    f"""\
%%tpu_step --cores 2
model = torch.nn.Linear(8, 8).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.ones(640, 8), CFG.batch_size)
for x in pl.MpDeviceLoader(loader, device):
    model(x).mean().backward()
    raise RuntimeError({MESSAGE!r})""",
    "%tpu_explain --label 'a made-up message, not from a TPU'",
]
FIT_CELLS = [
    """\
%load_ext xla_magics
import torch, torch_xla.core.xla_model as xm, torch_xla.distributed.parallel_loader as pl
from transformers import BertConfig, BertForSequenceClassification as Bert
rows, BATCH = torch.ones(1, 512, dtype=torch.long).expand(20_000, -1), 2""",
    """\
%%tpu_fit --no-compile --batch BATCH
model = torch.nn.Linear(8, 8).to(device)
for x in pl.MpDeviceLoader(torch.utils.data.DataLoader(torch.ones(4, 8), BATCH), device):
    model(x).sum().backward()""",
    *(
        f"""\
%%tpu_fit --no-compile {flags}
model = Bert(BertConfig()).to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
for x in pl.MpDeviceLoader(torch.utils.data.DataLoader(rows, {batch}), device):
    model(x, labels=x[:, 0]).loss.backward()
    xm.optimizer_step(optimizer)
    optimizer.zero_grad()"""
        for flags, batch in (("--time", 24), ("", 64))
    ),
]
CHART = ".jp-OutputArea .jp-RenderedImage img"
COLUMN = 800  # Kaggle's
OVERFLOWING = """[...document.querySelectorAll('.jp-OutputArea-output')]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.innerText)"""
SCREEN = 900  # the height of a laptop's
# Words with less than WCAG's contrast of 4.5 against the cell's ground.
DIM = """() => {
    const channels = colour => colour.match(/[\\d.]+/g).map(Number);
    const linear = c => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
    const light = ([r, g, b]) => .2126 * linear(r) + .7152 * linear(g) + .0722 * linear(b) + .05;
    const notebook = document.querySelector('.jp-Notebook');
    const ground = channels(getComputedStyle(notebook).backgroundColor);
    return [...document.querySelectorAll('.jp-OutputArea .jp-RenderedHTML *')].filter(each => {
        if (![...each.childNodes].some(node => /\\w/.test(node.nodeValue ?? ''))) return false;
        const ink = channels(getComputedStyle(each).color);
        let share = ink[3] ?? 1;
        for (let up = each; up; up = up.parentElement) share *= getComputedStyle(up).opacity;
        const ratio = light(ink.map((c, n) => c * share + ground[n] * (1 - share))) / light(ground);
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map(each => each.textContent);
}"""
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@contextlib.contextmanager
def jupyter_lab(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    settings = folder / "settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    options = [
        *(
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            f"--port={port}",
            "--expose-app-in-browser",
        ),
        f"--IdentityProvider.token={token}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        f"--LabApp.user_settings_dir={folder}/settings",
        f"--LabApp.workspaces_dir={folder}/workspaces",
    ]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder)
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/doc/tree/demo.ipynb?token={token}"
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it can wait on a restarted kernel
            server.wait(15)
        server.kill()
        server.wait()


def command(page, name, arguments=None):
    page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments or {}])


def run_all_cells(page):
    """JupyterLab drops the command while its session is starting, even if the kernel is idle."""
    page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.isReady")
    prompt = page.locator(".jp-CodeCell .jp-InputPrompt").first
    for _ in range(12):
        command(page, "notebook:run-all-cells")
        with contextlib.suppress(AssertionError):
            expect(prompt).to_contain_text(re.compile(r"[*\d]"), timeout=10_000)
            return
    pytest.fail("JupyterLab never ran the cells")


def wait_for_new_charts(page, count):
    for _ in range(count):
        shown = page.locator(CHART).get_attribute("src")
        expect(page.locator(CHART)).not_to_have_attribute("src", shown, timeout=30_000)


@contextlib.contextmanager
def running(folder, cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel
    )
    nbformat.write(notebook, folder / "demo.ipynb")
    with jupyter_lab(folder) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": COLUMN + 100, "height": 1600})
        page.goto(url)
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]", timeout=120_000)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        run_all_cells(page)
        yield page


def photograph(page, part, name, folder):
    for theme in ("Dark", "Light"):
        command(page, "apputils:change-theme", {"theme": f"JupyterLab {theme}"})
        page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        pictures = Path(os.environ.get("SCREENSHOTS", folder))
        part.screenshot(path=pictures / f"{name}_{theme.lower()}.png")
        assert page.evaluate(OVERFLOWING) == [] and page.evaluate(DIM) == []
    assert page.locator(".jp-OutputArea-output").first.bounding_box()["width"] <= COLUMN


def test_the_chart_moves_while_a_cell_runs_and_is_there_after_a_restart(tmp_path):
    with running(tmp_path, CELLS) as page:
        gauges, step = page.locator(".xla-watch"), page.locator(".jp-CodeCell").nth(1)
        expect(gauges).to_contain_text("core 7", timeout=120_000)
        wait_for_new_charts(page, 3)
        (tmp_path / "rise").touch()
        expect(gauges).to_contain_text("160 MiB", timeout=60_000)
        wait_for_new_charts(page, 3)
        expect(step.locator(".jp-InputPrompt")).to_have_text("[*]:")
        photograph(page, page.locator(".jp-CodeCell").first, "hbm_watch", tmp_path)
        (tmp_path / "enough").touch()
        expect(step).to_contain_text("8 cores (CPU rehearsal)", timeout=60_000)
        wait_for_new_charts(page, 1)
        # The watch may rightly warn that the host's RAM is rising, since this cell fills it.
        outputs = step.locator(".jp-OutputArea-child").all_inner_texts()
        assert len([text for text in outputs if not text.startswith("Host RAM ")]) == 1, outputs

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        page.reload()
        expect(gauges).to_contain_text("160 MiB", timeout=120_000)
        assert page.locator(CHART).evaluate("image => image.naturalWidth") > 0
        assert "Error displaying widget" not in page.inner_text(".jp-Notebook")


def test_bars_move_in_place_and_a_diagnosis_fits_the_column(tmp_path):
    with running(tmp_path, OUTPUT_CELLS) as page:
        cells = page.locator(".jp-CodeCell")
        bars = cells.nth(1).locator(".jp-OutputArea")
        expect(bars).to_contain_text(re.compile(r"\[rank 1\] batch: [2-9]\dit"), timeout=120_000)
        assert [bars.inner_text().count(name) for name in ("epoch", "batch")] == [2, 2]
        (tmp_path / "enough").touch()
        expect(cells.nth(2)).to_contain_text("The diagnosis is above", timeout=60_000)
        assert [bars.inner_text().count(name) for name in ("epoch: 100%", "batch")] == [2, 0]
        cells.nth(3).locator(".jp-InputPrompt").click()
        command(page, "notebook:run-cell")
        diagnosis = cells.nth(3).locator(".xla-diagnosis")
        expect(diagnosis).to_contain_text("CFG.batch_size = ", timeout=60_000)
        photograph(page, diagnosis, "diagnosis", tmp_path)


def test_a_fit_shows_its_memory_and_its_time_on_one_screen(tmp_path):
    with running(tmp_path, FIT_CELLS) as page:
        search, fits, too_large = (page.locator(".xla-fit").nth(n) for n in range(3))
        expect(too_large).to_contain_text("Does not fit", timeout=300_000)
        expect(fits).to_contain_text(re.compile(r"Fits on a v5e-8.*Roughly.*A pass over", re.S))
        assert search.inner_text().count("The loader gave only 4 samples") == 1
        photograph(page, fits, "fit", tmp_path)
        for fit in (fits, too_large):
            chart = fit.get_by_alt_text("Memory in use over the step")
            assert chart.evaluate("image => image.naturalWidth") > 0
            assert "encoder.layer.*.attention" in fit.inner_text()
        expect(too_large.get_by_text("Set the per-core batch")).to_be_visible()
        expect(too_large.get_by_text("Compute in bfloat16")).to_be_hidden()
        assert max(fit.bounding_box()["height"] for fit in (fits, too_large)) <= SCREEN
