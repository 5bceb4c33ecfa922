"""What CONTRIBUTING.md says of the tree, and import-linter cannot hold."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "armlite_core/armlite", *(path.parent for path in ROOT.glob("plugins/*/*/py.typed"))]
PLAIN_LISTS = {"layers", "operators"}


def test_no_folder_is_a_heap():
    assert len(PACKAGES) > 1
    modules = Counter(path.parent for package in PACKAGES for path in package.rglob("*.py") if path.stem != "__init__")
    heaps = {folder: count for folder, count in modules.items() if count > 15 and folder.name not in PLAIN_LISTS}
    assert not heaps, "group the modules by subject"


def imported(path):
    """Each dotted name that a file imports, in parts."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = [node.module] if getattr(node, "module", None) else []
            yield from (".".join([*start, alias.name]).split(".") for alias in node.names)


def test_nothing_imports_a_test_module():
    folders = [ROOT / "tests", ROOT / "support", *ROOT.glob("plugins/*/tests")]
    files = [path for folder in folders for path in folder.rglob("*.py")]
    tests = {path.stem for path in files if path.stem.startswith("test_")}
    assert Path(__file__).stem in tests
    assert not [path for path in files if any(tests.intersection(parts) for parts in imported(path))], "use support/"


def test_no_script_imports_from_the_tests():
    files = [path for folder in ("scripts", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert files
    assert not [path for path in files if any("tests" in parts for parts in imported(path))], "use support/"
