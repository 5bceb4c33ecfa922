"""The project's own plugins use only what the docs give a stranger."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from armlite import backends

ROOT = Path(__file__).parents[2]
PAGES = {
    "armlite": "api.md",
    "armlite.backends": "writing-a-backend.md",
    "armlite.native": "native.md",
    "armlite.native.host": "native.md",
    "armlite.sizes": "open-sizes.md",
    "armlite.layers": "layers.md",
    "armlite.layers.fixed_point": "layers.md",
    "armlite.layers.numerics": "layers.md",
}


def documented(page):
    """Every word that the page shows as code."""
    code = re.findall(r"```.*?```|`[^`]+`", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def names_from_core(source):
    """Each name that is imported from core, or looked up in one of its modules, with that module."""
    nodes, modules = list(ast.walk(ast.parse(source))), {"armlite": "armlite"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "armlite":
            for alias in node.names:
                if (path := f"{node.module}.{alias.name}") in PAGES:
                    modules[alias.asname or alias.name] = path
                else:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            first, *rest = ast.unparse(node.value).split(".")
            module = ".".join([modules.get(first, ""), *rest])
            if module in PAGES and hasattr(importlib.import_module(module), node.attr):
                yield module, node.attr


def undocumented(names):
    words = {module: documented(page) for module, page in PAGES.items()}

    def is_public(module, name):
        exported = getattr(importlib.import_module(module), "__all__", [name])
        return f"{module}.{name}" in PAGES or (name in words.get(module, ()) and name in exported)

    return {f"{module}.{name}" for module, name in names if not is_public(module, name)}


@pytest.mark.parametrize("plugin", ["armlite_cpu", "armlite_cl", "armlite_neon"])
def test_a_plugin_uses_only_documented_names(plugin):
    files = (ROOT / "plugins" / plugin / plugin).rglob("*.py")
    names = {name for file in files for name in names_from_core(file.read_text(encoding="utf-8"))}
    assert names
    assert not undocumented(names), "export it, and describe it in docs/; python -m scripts.layer_reference may do"


def test_the_guide_has_every_name_of_the_contract():
    assert not undocumented(("armlite.backends", name) for name in backends.__all__)


def test_private_names_are_found():
    source = "from armlite import layers; from armlite.graph import State; layers.checks.product; layers.Pad"
    assert undocumented(names_from_core(source)) == {"armlite.graph.State", "armlite.layers.checks"}
