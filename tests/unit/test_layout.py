"""The rules of the source tree that neither ruff nor the import contracts can hold."""

import ast
import collections
import re
from pathlib import Path

import xla_magics

PACKAGE = Path(xla_magics.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
MOST_FILES_IN_A_FOLDER = 25


def test_no_two_public_classes_share_a_name():
    files_by_name = collections.defaultdict(list)
    for path in MODULES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files_by_name[node.name].append(path.name)
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}


def test_no_folder_is_crowded():
    counts = collections.Counter(path.parent for path in MODULES)
    assert [folder for folder, count in counts.items() if count > MOST_FILES_IN_A_FOLDER] == []


def test_the_architecture_page_names_files_that_exist():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    assert named and [name for name in named if not (PACKAGE / name).exists()] == []
