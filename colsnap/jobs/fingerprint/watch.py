"""The inputs that a run really reads, as Python's audit events tell of them.

Inputs map a name, such as `file data/a.txt`, to a stamp that changes whenever that does.
"""

from __future__ import annotations

import glob
import operator
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import PurePath
from typing import Any, Self, TypeAlias, cast

from colsnap.engine.storage import Location
from colsnap.jobs.fingerprint import inputs, origins
from colsnap.jobs.fingerprint.parts import digest

Inputs: TypeAlias = dict[str, str]

_EVENTS = {
    *("open", "os.listdir", "os.scandir", "sqlite3.connect", "subprocess.Popen"),
    *("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"),
    *("tempfile.mkstemp", "tempfile.mkdtemp"),
}
# Modules that open code or locks rather than data, and those that read for the cache itself.
_NO_READERS = re.compile(
    r"importlib\.(_bootstrap$|metadata)|linecache|filelock|colsnap\.(fingerprint|cach|building)"
)
_GLOBBING = re.compile(r"_?i?r?glob|_select_from|select_\w+")
_HOUSEKEEPING = re.compile(
    r"^/(etc|usr/share/zoneinfo)/|/(site|dist)-packages(/|$)|/__pycache__/"
    r"|/\d+\.\d+\.\d+/[0-9a-f]{16,}\b"  # where Hugging Face's `datasets` keeps what it has made
)
# Formats that libraries tend to open in native code, which raises no event.
_NATIVE = re.compile(
    r"\.(parquet|arrow|feather|orc|csv|jsonl|h5|hdf5|nc|tfrecords?|safetensors|model"
    r"|jpe?g|png|tiff?|wav|flac|ogg|mp[34]|avi)$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[\w./~+=@-]+")
_MAX_LISTS, _HEAD = 16, 4096

_watches: list[Watch] = []


def stamp(name: str, output: Location | None) -> str:
    """What stands for a `file`, a `folder` less its subfolders, or all `files` of a path."""
    kind, _, path = name.partition(" ")
    try:
        if kind == "files":
            return digest(repr(inputs.listing(path, output)))
        if kind == "folder":
            found = [e for e in os.scandir(path) if Location(os.path.abspath(e)) != output]
            return digest(repr(sorted((e.name, stamp(f"file {e.path}", output)) for e in found)))
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else ""
    except OSError:
        return "absent"


def outdated(found: Inputs, output: Location) -> str | None:
    """The name of an input that has changed, if any has."""
    return next((name for name, was in found.items() if stamp(name, output) != was), None)


def listening() -> list[Watch]:
    """The watches whose function may be what this thread is running."""
    thread, main = threading.get_ident(), threading.main_thread().ident
    watches = list(_watches)
    if thread == main or any(watch.thread == thread for watch in watches):
        return [watch for watch in watches if watch.runs and thread in (watch.thread, main)]
    return watches  # a thread that any of them may have started


def _each(elements: Iterable[Any]) -> Iterator[Any]:
    yield from elements


class Watch:
    """Notes what a function reads while `follow` runs it, and not what its consumer does.

    Args:
        output: the folder being written, which is no input. With None, nothing is noted.
        covered: paths and patterns that need no note, since a fingerprint has them.

    Attributes:
        run: the generator within which the function runs.
        generators: the libraries whose seeds the cached calls within it have depended on.
    """

    def __init__(self, output: Location | None, covered: Iterable[str] = ()) -> None:
        self.thread, self.generators = threading.get_ident(), set[str]()
        self._output, self._here = output, os.getcwd()
        matches = ([p] if inputs.exists(p) else glob.glob(p, recursive=True) for p in covered)
        self._skipped = {os.path.abspath(path) for match in matches for path in match}
        self._skipped |= {"/dev", "/proc", "/sys", output.path} if output else set()
        self.run: Any = None
        self._seen: Inputs = {}
        self._written: set[str] = set()
        self._first_files: set[str] = set()

    def __enter__(self) -> Self:
        if self._output:
            _listen()
            _watches.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._output:
            _watches.remove(self)

    def follow(
        self, function: Callable[[], Iterable[Any]], through: Callable[[Any], Any] = _each
    ) -> Iterator[Any]:
        """The elements that `function` gives, passed on by the generator function `through`."""
        self.run = through(chain.from_iterable(map(operator.call, [function])))  # a lazy call
        return cast(Iterator[Any], self.run)

    @property
    def runs(self) -> bool:
        """Whether the function is at work, rather than waiting for its consumer."""
        return bool(self.run and self.run.gi_running)

    def note(self, kind: str, path: str, access: str = "r") -> None:
        """Note that a path is about to be read (`r`), written from scratch (`w`), or either."""
        whole = path if path.startswith("/") else f"{os.getcwd()}/{path}"
        if kind == "temporary":
            self._skipped.add(whole)
        elif kind == "file" and "r" in access and len(self._first_files) < _MAX_LISTS:
            self._first_files.add(whole)
        if self._skips(whole):
            return
        # A relative name lets a project be moved, and tells two checkouts apart.
        is_below = f"{whole}/".startswith(f"{self._here}/")
        path = (whole[len(self._here) :].lstrip("/") or ".") if is_below else whole
        name = f"{kind} {path}"
        if "w" in access and name not in self._seen:
            self._written.add(name)
        if "r" in access and name not in self._seen:
            self._seen[name] = stamp(name, self._output)

    def adopt(self, found: Inputs) -> None:
        """Add what the watches of other processes have noted."""
        for name, was in found.items():
            if not self._skips(os.path.abspath(name.partition(" ")[2])):
                self._seen[name] = was

    def _skips(self, path: str) -> bool:
        path = os.path.normpath(path)
        while path and path not in self._skipped:
            path = path.rpartition("/")[0]
        return bool(path)

    def inputs(self) -> Inputs:
        """What the function has read, as it was then. What it made itself, as it is now."""
        for file in list(self._first_files):
            for path in _listed_in(file):
                self.note("file", path)
        found = dict(self._seen)
        for name in found:
            kind, _, path = name.partition(" ")
            if name in self._written or (kind != "files" and not os.path.lexists(path)):
                found[name] = stamp(name, self._output)  # what it has deleted should stay so
        return found


def _listed_in(file: str) -> list[str]:
    """The files that a list of files names, if native code may have opened them unheard."""

    def named(text: str) -> list[str]:
        words = filter(_NATIVE.search, dict.fromkeys(_WORD.findall(text)))
        folders = {"", os.path.dirname(file)}
        return [p for word in words for f in folders if inputs.exists(p := os.path.join(f, word))]

    if os.path.isfile(file) and not inputs.SYSTEM.match(file):  # a pipe can be read only once
        with suppress(OSError), open(file, errors="replace") as lines:
            if named(lines.read(_HEAD)):
                lines.seek(0)
                return [path for line in lines for path in named(line)]
    return []


@cache
def _listen() -> None:
    """A hook cannot be removed, so only a process that computes something gets one."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _watches and event in _EVENTS and (watches := listening()):
            with suppress(Exception):  # it would fail the call that raised the event
                callers = _callers(sys._getframe(1))
                pattern = event == "os.scandir" and _searched_for(sys._getframe(1))
                for kind, path, access in (
                    [("files", pattern, "r")] if pattern else _uses(event, args)
                ):
                    if not callers or _is_input(kind, path, callers):
                        for watch in watches:
                            watch.note(kind, path, access)

    sys.addaudithook(hook)


def _uses(event: str, args: tuple[Any, ...]) -> list[tuple[str, str, str]]:
    """The arguments of `Watch.note` for each path in an event."""
    if event == "subprocess.Popen":
        return [("file", arg, "rw") for arg in map(os.fsdecode, args[1][1:]) if os.path.isfile(arg)]
    if isinstance(args[0], int):  # a descriptor, which was heard of when it was opened
        return []
    path = os.fsdecode("." if args[0] is None else args[0])
    if event == "open":
        if args[2] & (os.O_TRUNC | os.O_EXCL):
            return [("file", path, "w")]
        return [] if args[2] & os.O_WRONLY else [("file", path, "r")]
    if event.startswith("pathlib"):
        below = "**" if event.endswith("rglob") else ""
        return [("files", str(PurePath(glob.escape(path), below, args[1])), "r")]
    if event.startswith("tempfile"):
        return [("temporary", path, "w")]
    if event == "glob.glob/2":
        return [("files", os.path.join(glob.escape(os.fsdecode(args[2] or "")), path), "r")]
    return [("file" if event == "sqlite3.connect" else "folder", path, "r")]


def _searched_for(frame: Any) -> str | None:
    """The pattern of one type of file that fsspec is matching, which raises no event itself."""
    while frame:
        if frame.f_code.co_name == "glob" and frame.f_globals.get("__name__") == "fsspec.spec":
            pattern: str = frame.f_locals["path"]
            is_local = "file" in frame.f_locals["self"].protocol
            return pattern if is_local and pattern.rpartition(".")[2].isalnum() else None
        frame = frame.f_back
    return None


def _callers(frame: Any) -> list[tuple[str, str, str]]:
    """The module, function and file of each library frame, up to the user's code."""
    found, runs = [], [watch.run.gi_frame for watch in _watches if watch.run]
    while frame and frame not in runs:
        module, code = frame.f_globals.get("__name__") or "", frame.f_code
        file = code.co_filename
        is_library = "-packages/" in file or file.startswith((origins.STANDARD, "<frozen"))
        if not is_library and not module.startswith("colsnap."):
            break
        found.append((module, code.co_name, file))
        frame = frame.f_back
    return found


def _is_input(kind: str, path: str, callers: list[tuple[str, str, str]]) -> bool:
    """Whether a path that libraries use is data, rather than their own business."""
    modules = [module for module, _, _ in callers]
    if any(map(_NO_READERS.match, modules)):
        return False
    if any(module.startswith("colsnap.") for module in modules):  # shards never change
        return "/versions" in path or any(m.startswith("colsnap.formats") for m in modules)
    if kind == "folder" and any(
        module.startswith(("glob", "pathlib")) and _GLOBBING.fullmatch(function)
        for module, function, _ in callers
    ):
        return False  # only what the pattern matches counts
    if path.startswith(os.path.expanduser("~/.")):  # where libraries keep tokens and downloads
        return not any("-packages/" in file for _, _, file in callers)
    return not _HOUSEKEEPING.search(path)
