#!/usr/bin/env python3
"""Runs colsnap from a fresh checkout. Each command installs what it needs into .venv.

python3 run.py example [SNAPSHOT [OUTPUT]]   convert a tf.data snapshot and read it
python3 run.py test [pytest arguments]       run the tests; --slow adds the long ones
python3 run.py bench [arguments]             measure against the peers
python3 run.py lint                          check style, formatting and types
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin/python"


def call(*command: object, cwd: Path = ROOT) -> None:
    """Runs a command with the environment's programs on the path, and exits if it fails."""
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", os.defpath)])
    status = subprocess.call(list(map(str, command)), cwd=cwd, env={**os.environ, "PATH": path})
    if status:
        sys.exit(status if status > 0 else 128 - status)


def install(*extras: str) -> None:
    """Installs colsnap with these extras, unless that is done and nothing has changed."""
    # An editable install points at the checkout, so a moved one needs another.
    state = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamps = [VENV / f"installed-{name}" for name in ("base", *extras)]
    if PYTHON.exists() and all(stamp.exists() and stamp.read_text() == state for stamp in stamps):
        return
    target = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {target} into {VENV}; later runs skip this.", file=sys.stderr)
    if not (PYTHON.exists() and stamps[0].exists()):  # also mends one that was left half made
        call(sys.executable, "-m", "venv", VENV)
    call(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", target)
    for stamp in stamps:
        stamp.write_text(state)


def example(*args: str) -> None:
    install()
    call(PYTHON, ROOT / "examples" / "quickstart.py", *args, cwd=Path.cwd())


def test(*args: str) -> None:
    install("test")
    call(PYTHON, "-m", "pytest", *args)


def bench(*args: str) -> None:
    install("bench")
    call(PYTHON, "-m", "bench", *args)


def lint(*paths: str) -> None:
    install("test", "lint")  # mypy reads the types of torch and the other extras
    call(PYTHON, "-m", "ruff", "check", *paths)
    call(PYTHON, "-m", "ruff", "format", "--check", *paths)
    call(PYTHON, "-m", "mypy")


def main() -> None:
    commands = {command.__name__: command for command in (example, test, bench, lint)}
    name, *args = sys.argv[1:] or [""]
    if name in ("-h", "--help"):
        print(__doc__)
    elif name not in commands:
        sys.exit(__doc__)
    elif sys.version_info < (3, 11):  # noqa: UP036 (this script runs on whatever Python is there)
        sys.exit(f"error: colsnap needs Python 3.11 or later, found {sys.version.split()[0]}")
    else:
        commands[name](*args)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
