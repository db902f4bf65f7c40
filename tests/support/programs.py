"""Runs small programs in processes of their own."""

import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEAD = "import os, sys, time\nfrom pathlib import Path\nimport colsnap\n"


def examples(page, language):
    """A page's blocks in a language as one script, each line at its number in the page."""
    text, script = (ROOT / page).read_text(encoding="utf-8"), ""
    for block in re.finditer(rf"^( *)```{language}\b[^\n]*\n(.*?)^\1```", text, re.M | re.S):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


def save(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(HEAD + textwrap.dedent(text))


def start(folder, *args, **env):
    # A compiled file can outlive an edit that keeps the size, within the same second.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], cwd=folder, env=env, **pipes)


def finish(process, timeout=120):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, out + err
    return out.strip()


def run(folder, *args, **env):
    return finish(start(folder, *args, **env))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def lines(file):
    return file.read_text().split() if file.exists() else []
