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
CHART = ".jp-OutputArea img.widget-image"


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
        server.wait(30)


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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_chart_moves_while_a_cell_runs(tmp_path):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=[*map(nbformat.v4.new_code_cell, CELLS)], metadata=kernel
    )
    nbformat.write(notebook, tmp_path / "demo.ipynb")
    pictures = Path(os.environ.get("SCREENSHOTS", tmp_path))
    with jupyter_lab(tmp_path) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1120, "height": 1100})
        page.goto(url)
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]", timeout=120_000)
        page.evaluate("jupyterapp.shell.collapseLeft()")
        run_all_cells(page)
        gauges, step = page.locator(".xla-watch"), page.locator(".jp-CodeCell").nth(1)
        expect(gauges).to_contain_text("core 7", timeout=120_000)
        wait_for_new_charts(page, 3)
        (tmp_path / "rise").touch()
        expect(gauges).to_contain_text("160 MiB", timeout=60_000)
        wait_for_new_charts(page, 3)
        expect(step.locator(".jp-InputPrompt")).to_have_text("[*]:")
        for theme in ("Light", "Dark"):
            command(page, "apputils:change-theme", {"theme": f"JupyterLab {theme}"})
            page.wait_for_selector(
                f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached"
            )
            page.wait_for_selector("#jupyterlab-splash", state="detached")
            picture = pictures / f"hbm_watch_{theme.lower()}.png"
            page.locator(".jp-CodeCell").first.screenshot(path=picture)
        (tmp_path / "enough").touch()
        expect(step).to_contain_text("8 cores (CPU rehearsal)", timeout=60_000)
        assert step.locator(".jp-OutputArea-child").count() == 1
        wait_for_new_charts(page, 1)
