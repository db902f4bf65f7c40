"""Imports run one way, and the public names are few and documented."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import colsnap

PACKAGE = Path(colsnap.__file__).parent
DOCS = Path(__file__).parent.parent / "docs"

# A module imports only from its own part and from those before it.
LAYERS = [
    *["errors", "forks", "lazy"],
    *["codecs", "codecs.protobuf", "codecs.forms", "codecs.arrow", "index"],
    *["engine", "engine.storage", "engine.catalog", "engine.read", "engine.write"],
    *["views", "formats", "show", "tf", "images", "jobs.fingerprint", "jobs.parallel"],
    *["dataset", "mixture", "jobs", "__init__"],
    *["torch", "ray", "cli", "__main__"],
]
READ_PATH = ("codecs", "index", "engine.catalog", "engine.read", "views", "dataset")


def name_of(file):
    parts = file.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {name_of(file): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}


def import_statements(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def imports(module):
    """The dotted names that a module imports, inside functions and for type checkers too."""
    for node in import_statements(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        else:
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def longest_prefix(name, among):
    found = [one for one in among if f"{name}.".startswith(f"{one}.")]
    return max(found, key=len, default="__init__")


def needs(module):
    """The modules of colsnap that a module imports."""
    ours = (name.partition(".") for name in imports(module))
    return {longest_prefix(rest, MODULES) for top, _, rest in ours if top == "colsnap"} - {module}


def package_of(module):
    is_package = (PACKAGE / module.replace(".", "/")).is_dir()
    return module if is_package else module.rpartition(".")[0] or module


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_module_imports_only_from_the_layers_below_it(module):
    layer = longest_prefix(module, LAYERS)
    assert layer != "__init__" or module == layer, "a new part needs its place in LAYERS"
    for needed in needs(module):
        assert LAYERS.index(longest_prefix(needed, LAYERS)) <= LAYERS.index(layer), needed
    if layer.startswith(("codecs", "index")):
        outside = {name.partition(".")[0] for name in imports(module) if name != "io.BytesIO"}
        assert not outside & {"os", "io", "mmap", "pathlib", "shutil"}, "these touch no file"


def test_neither_modules_nor_packages_import_each_other_in_a_circle():
    packages = {}
    for module in MODULES:
        own = package_of(module)
        packages.setdefault(own, set()).update({*map(package_of, needs(module))} - {own})
    for graph in ({module: needs(module) for module in MODULES}, packages):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize("module", sorted(m for m in MODULES if m.startswith(READ_PATH)))
def test_an_import_that_a_read_puts_off_holds_back_forks(module):
    def inside(wanted):
        nodes = filter(wanted, ast.walk(MODULES[module]))
        return {found.lineno for node in nodes for found in import_statements(node)}

    deferred = inside(lambda node: isinstance(node, ast.FunctionDef))
    held = inside(lambda n: isinstance(n, ast.With) and "IMPORTING" in ast.unparse(n.items[0]))
    assert deferred <= held


@pytest.mark.parametrize("name", colsnap.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(colsnap, name).__doc__
    assert re.search(rf"`{name}\b", (DOCS / "api.md").read_text(encoding="utf-8"))
