"""A patch is checked and recorded, and an untested version is named."""

import types

import pytest

from xla_magics import XlaMagicsError
from xla_magics.base import installation, patching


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


@pytest.mark.parametrize(("version", "warnings"), [("2.9.1", 0), ("2.10.0+git1a", 1), ("3.0", 1)])
def test_a_newer_torch_xla_gets_one_warning(monkeypatch, capsys, version, warnings):
    monkeypatch.setattr(installation, "installed_version", lambda _: version)
    for _ in range(2):
        installation.check_installation()
    assert capsys.readouterr().err.count(f"torch_xla {version} is newer") == warnings
