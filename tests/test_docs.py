"""The manual's Python examples run as they are written, and its links lead somewhere."""

import ast
import json
import re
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


def write_reviews(folder):
    """The reader's own files, which the README starts from."""
    folder.mkdir()
    for part in range(2):
        rows = ({"text": f"Review {part}.{n}", "stars": n % 5} for n in range(200))
        (folder / f"{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    script = examples(page, "python")
    for package in imported_packages(script):
        if package != "colsnap" and not find_spec(package):
            pytest.skip(f"{page.name} needs {package}")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if page.name == "README.md":
        write_reviews(tmp_path / "reviews")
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


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
