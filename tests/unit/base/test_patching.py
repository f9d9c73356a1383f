"""A patch is checked and recorded, and an untested version is named."""

import importlib
import multiprocessing
import sys
import types
import uuid

import pytest

from xla_magics import XlaMagicsError
from xla_magics.base import import_patches, installation, patching


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(patching, "targets", set())
    library = types.ModuleType("library")
    library.size, library.double = 1, lambda x: 2 * x
    return library


def test_patches_apply_and_are_recorded(library):
    patching.replace(library, size=2)
    patching.wrap(library, "double")(lambda original, x: original(x) + 1)
    assert (library.size, library.double(5)) == (2, 11)
    assert patching.targets == {"library.size", "library.double"}


def test_a_renamed_target_fails_by_name(library):
    with pytest.raises(XlaMagicsError, match=r"`library\.length`"):
        patching.replace(library, length=2)
    with pytest.raises(XlaMagicsError, match=r"`library\.twice`"):
        patching.wrap(library, "twice")(print)
    assert not hasattr(library, "length") and patching.targets == set()


SCORES = """
def double(x):
    return 2 * x
class Base:
    def name(self):
        return "base"
class Scorer(Base):
    drops_rows = False
    @staticmethod
    def size():
        return 1
    def score(self):
        return 0.5
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a made-up package that is not imported yet."""
    name = f"made_up_{uuid.uuid4().hex}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "scores.py").write_text(SCORES)
    (tmp_path / name / "rows.py").write_text("count = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "targets", set())
    monkeypatch.setattr(import_patches, "_warned", [])
    monkeypatch.setattr(import_patches, "_unheard", [])
    yield name
    for module in [each for each in sys.modules if each.startswith(name)]:
        del sys.modules[module]


def patch_what_has_moved(module):
    patching.replace(module, moved=1)


def test_a_patch_waits_for_the_import(package):
    import_patches.on_import(
        f"{package}.rows", lambda rows: patching.replace(rows, count=2), "Lost."
    )
    importlib.import_module(package)
    assert f"{package}.rows" not in sys.modules
    assert importlib.import_module(f"{package}.rows").count == 2
    assert import_patches.warnings_so_far() == []


@pytest.mark.parametrize("fail", [patch_what_has_moved, lambda module: module.moved])
def test_a_patch_that_fails_is_undone_and_the_import_goes_on(package, fail):
    def patch(module):
        patching.replace(module.Scorer, size=staticmethod(lambda: 2))
        patching.wrap(module.Scorer, "name")(lambda original, scorer: "wrapped")
        patching.wrap_everywhere([(module, "double", lambda original, x: 0)])
        patching.add(module, added=1)
        fail(module)

    import_patches.on_import(f"{package}.scores", patch, "Scores will be slow.")
    scores = importlib.import_module(f"{package}.scores")
    assert (scores.Scorer().size(), scores.Scorer().name(), scores.double(2)) == (1, "base", 4)
    assert "name" not in vars(scores.Scorer) and not hasattr(scores, "added")
    assert patching.targets == set()
    [warning] = import_patches.warnings_so_far()
    assert warning.startswith("Scores will be slow.") and "moved" in warning


def test_a_failure_leaves_the_patches_that_its_imports_set_off(package):
    def patch(module):
        importlib.import_module(f"{package}.rows")
        patch_what_has_moved(module)

    import_patches.on_import(f"{package}.rows", lambda rows: patching.replace(rows, count=2))
    import_patches.on_import(f"{package}.scores", patch)
    importlib.import_module(f"{package}.scores")
    assert sys.modules[f"{package}.rows"].count == 2 and len(import_patches.warnings_so_far()) == 1


def test_a_module_that_has_moved_is_noticed_unless_it_is_optional(package):
    import_patches.on_import(f"{package}.optional", print)
    import_patches.on_import(f"{package}.older.scores", print, "Lost.")
    assert import_patches.warnings_so_far() == []
    importlib.import_module(package)
    [warning] = import_patches.warnings_so_far()
    assert f"`{package}.older.scores`" in warning


@pytest.mark.parametrize("order", [("rows", "scores"), ("scores", "rows")])
@pytest.mark.parametrize("has_moved", [False, True])
def test_only_a_call_that_would_go_wrong_is_refused(package, order, has_moved):
    unsafe = import_patches.UnsafeMethods(
        f"{package}.scores", "Scorer", ("score",), lambda scorer: scorer.drops_rows
    )
    patch = patch_what_has_moved if has_moved else id
    import_patches.on_import(f"{package}.rows", patch, "Rows are lost.", unsafe)
    for name in order:
        importlib.import_module(f"{package}.{name}")
    scorer = sys.modules[f"{package}.scores"].Scorer()
    assert scorer.score() == 0.5
    scorer.drops_rows = True
    if has_moved:
        with pytest.raises(XlaMagicsError, match="Rows are lost"):
            scorer.score()
    else:
        assert scorer.score() == 0.5


def test_a_warning_waits_for_a_listener_and_is_told_once(package):
    heard = []
    import_patches.warn_of_missing("library.early", "Lost.")
    for _ in range(2):
        with import_patches.warning_through(heard.append):
            import_patches.warn_of_missing("library.late", "Lost.")
    assert heard == import_patches.warnings_so_far() and len(heard) == 2


@pytest.mark.parametrize(("version", "warnings"), [("2.9.1", 0), ("2.10.0+git1a", 1), ("3.0", 1)])
def test_a_newer_torch_xla_gets_one_warning(monkeypatch, capsys, version, warnings):
    monkeypatch.setattr(installation, "installed_version", lambda _: version)
    for _ in range(2):
        installation.check_installation()
    assert capsys.readouterr().err.count(f"torch_xla {version} is newer") == warnings


def test_a_forked_worker_prints_its_warning_and_leaves_its_core_s_listener_alone(tmp_path, capfd):
    heard = tmp_path / "heard"
    worker = multiprocessing.get_context("fork").Process(
        target=import_patches.warn_of_missing, args=("library.moved", "Flipping will not work.")
    )
    with import_patches.warning_through(heard.write_text):
        heard.unlink(missing_ok=True)
        worker.start()
        worker.join()
    assert "Flipping will not work." in capfd.readouterr().err and not heard.exists()
