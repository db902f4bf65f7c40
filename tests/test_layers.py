"""Imports run one way, and the public names are few and documented."""

import ast
import re
from pathlib import Path

import pytest

import colsnap

PACKAGE = Path(colsnap.__file__).parent
DOCS = Path(__file__).parent.parent / "docs"

# A module imports only from its own part and from those before it.
LAYERS = [
    *["errors", "codecs", "index", "engine", "formats", "fingerprint", "workers"],
    *["display", "thumbnails", "overview", "preview", "tf"],
    *["dataset", "building", "conversion", "exporting", "maintenance", "cache_entries", "caching"],
    *["mixture", "__init__", "torch", "ray", "cli", "__main__"],
]


def imports(file):
    """The dotted names that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(name):
    return LAYERS.index(name if name in LAYERS or name not in colsnap.__all__ else "__init__")


@pytest.mark.parametrize(
    "file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: str(file.relative_to(PACKAGE))
)
def test_a_module_imports_only_from_the_layers_below_it(file):
    own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for package, *rest in (name.split(".") for name in imports(file)):
        if package == "colsnap":
            assert layer(rest[0] if rest else "__init__") <= layer(own), rest
        elif own in ("codecs", "index"):
            assert package not in ("os", "io", "mmap", "pathlib", "shutil"), "these touch no file"


@pytest.mark.parametrize("name", colsnap.__all__)
def test_a_public_name_is_documented(name):
    assert getattr(colsnap, name).__doc__
    assert re.search(rf"`{name}\b", (DOCS / "api.md").read_text(encoding="utf-8"))
