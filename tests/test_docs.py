"""The Python examples in the documentation run as they are written."""

import ast
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from isolation import isolation
from programs import ROOT, examples


def imported_packages(script):
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    script = examples(page, "python")
    for package in imported_packages(script):
        if package != "colsnap" and not find_spec(package):
            pytest.skip(f"{page.name} needs {package}")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / page.name).write_text(script, encoding="utf-8")  # so tracebacks name the page
    isolated = isolation() if page.name == "trainers.md" else []  # TRL reports its use
    done = subprocess.run(
        [*isolated, sys.executable, page.name],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
