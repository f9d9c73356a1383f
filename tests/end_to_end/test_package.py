"""Installed outside the checkout, as users install it."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from kernel import NO_COMPILER
from pages import ROOT, cells_of

MESSAGE = "Ran out of memory in memory space hbm. Used 24.61G of 15.98G hbm."


def run(*command, folder, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(folder, requirement, *flags):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        *flags,
        requirement,
        folder=folder,
    )
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=folder)
    return next(folder.glob("*.whl"))


def test_without_torch_explain_works_and_a_step_says_what_is_missing(wheel, tmp_path):
    python = install(tmp_path, wheel, "--no-compile")
    assert not [*tmp_path.glob("env/lib/*/site-packages/*torch*"), *tmp_path.glob("**/libtpu*")]
    answer = run(python, "-m", "xla_magics", "explain", "--json", folder=tmp_path, input=MESSAGE)
    assert json.loads(answer)["kind"] == "hbm_compile"
    cells = (
        "shell = __import__('IPython').InteractiveShell.instance()\n"
        "shell.run_cell('%load_ext xla_magics')\n"
        f"shell.run_cell('%%tpu_explain\\n{MESSAGE}')\n"
        "shell.run_cell('%%tpu_step\\npass')"
    )
    shown = run(python, "-c", cells, folder=tmp_path)
    assert "Out of TPU memory" in shown and "torch is not installed" in shown
    on_kaggle = os.environ | {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}
    assert "Settings > Accelerator" in run(python, "-c", cells, folder=tmp_path, env=on_kaggle)

    # As on Colab's default image.
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("torch_tpu.py").touch()
    cells = f"import sys; sys.stderr = sys.stdout\n{cells}\nshell.run_cell('%hbm_watch')"
    on_load, after = run(python, "-c", cells, folder=tmp_path).split("Out of TPU memory")
    for said in (on_load, after):
        assert "runtime version 2026.07" in said and "pip install" not in said
    assert re.search(r"host RAM .* \(measured\)", after)


def test_the_folder_of_wheels_installs_with_no_network(tmp_path):
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    said = run(ROOT / "scripts/wheels", "data set", folder=tmp_path, env=os.environ | path)
    line = said.splitlines()[-1]
    assert line in (ROOT / "README.md").read_text()
    wheels = {wheel.name.split("-")[0] for wheel in (tmp_path / "data set").iterdir()}
    assert wheels == {"xla_magics", "cloudpickle", "wrapt", "xxhash"}

    # An image with all that we have here, but for those.
    venv.create(tmp_path / "env")
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in wheels):
            (packages / entry.name).symlink_to(entry)
    script = (
        "shell = __import__('IPython').InteractiveShell.instance()\n"
        f"shell.run_cell({line.replace('/kaggle/input/NAME', repr('data set'))!r})\n"
        "shell.run_cell('%load_ext xla_magics')\n"
        "shell.run_cell('%%tpu_step --cores 1\\nimport xla_magics; print(xla_magics.__file__)')"
    )
    offline = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*offline, "true"], check=False).returncode:
        pytest.skip("this machine cannot take the network away from a process")
    shown = run(*offline, tmp_path / "env/bin/python", "-c", script, folder=tmp_path)
    assert f"{packages}/xla_magics/__init__.py" in shown and "1 core (CPU rehearsal)" in shown


def test_with_the_xla_extra_the_readme_trains_and_fits(wheel, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # With uv and the lock's versions, torch comes from the cache that scripts/setup filled.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", python]
    run(*uv, "--constraint", ROOT / "requirements/kaggle.lock", f"{wheel}[xla]", folder=tmp_path)
    assert not [*tmp_path.glob("env/lib/*/site-packages/libtpu*")]
    script = (
        "import os; os.environ.pop('TPU_LIBRARY_PATH', None)\n"
        "shell = __import__('IPython').InteractiveShell.instance()\n"
        f"for cell in {cells_of(ROOT / 'README.md')}: shell.run_cell(cell)\n"
        "assert shell.ev('(model(inputs).argmax(1) == labels).float().mean()') > 0.8"
    )
    shown = run(python, "-c", script, folder=tmp_path)
    assert "8 cores (CPU rehearsal)" in shown and "Fits on a v5e-8" in shown


def test_every_child_finds_its_libraries_on_the_notebook_s_path(tmp_path):
    venv.create(tmp_path / "env")
    cell = "import torch\nx = torch.nn.Linear(2, 2).to(device)(torch.ones(2).to(device))"
    script = (
        f"import sys; sys.path += {[str(ROOT), sysconfig.get_path('purelib')]}\n"
        "shell = __import__('IPython').InteractiveShell.instance()\n"
        "shell.run_cell('%load_ext xla_magics')\n"
        f"shell.run_cell_magic('tpu_step', '--cores 1', {cell!r})\n"
        "shell.run_cell('%tpu_fit')"
    )
    python = tmp_path / "env/bin/python"
    environment = os.environ | {"TPU_LIBRARY_PATH": NO_COMPILER}
    shown = run(python, "-I", "-c", script, folder=tmp_path, env=environment)
    assert "Fits on" in shown and "invalid ELF" in shown  # so the compiler's child ran


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_installed_from_a_git_url_it_runs_the_quick_start(tmp_path):
    python = install(tmp_path, f"git+{ROOT.as_uri()}", "--no-deps")
    # The rest comes from here. Its link to the checkout is in a .pth file, which is not followed.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import xla_magics; print(xla_magics.__file__)", folder=tmp_path)
    assert where.startswith(str(packages))
    quickstart = ROOT / "demo_notebooks/quickstart.ipynb"
    script = (
        "import nbclient, nbformat, sys\n"
        "print(nbformat.writes(nbclient.execute(nbformat.read(sys.argv[1], 4))))"
    )
    path = {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    saved = run(python, "-c", script, quickstart, folder=tmp_path, env=os.environ | path)
    assert "Test accuracy: 9" in saved and "image/png" in saved
