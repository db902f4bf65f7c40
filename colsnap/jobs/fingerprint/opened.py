"""The net under a forgotten input: the files that Python opens during a run, from audit events.

A record maps a name, such as `file data/a.txt`, to a stamp that changes whenever the file does.
Native code raises no events, so only `inputs=` can cover what that reads.
"""

from __future__ import annotations

import glob
import logging
import os
import re
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Self, TypeAlias

from colsnap.codecs.aliases import Element
from colsnap.engine.catalog.lists import LIST_NAME
from colsnap.engine.storage import Location, StorageOptions, unsigned
from colsnap.jobs.fingerprint import files, origins
from colsnap.jobs.fingerprint.parts import digest

Stamps: TypeAlias = dict[str, str]

_EVENTS = {"open", "sqlite3.connect", "os.listdir", "os.scandir"}
_EVENTS |= {"tempfile.mkstemp", "tempfile.mkdtemp"}
# The system's files, code, and colsnap's shards and lists, which never change.
_NO_DATA = re.compile(
    r"^/(dev(?!/shm(/|$))|proc|sys|etc|usr/share/zoneinfo)(/|$)"
    rf"|^{re.escape(origins.STANDARD)}"
    rf"|/((site|dist)-packages|__pycache__)(/|$)|/shards/([^/]+\.shard|{LIST_NAME}\.list)$"
)

_records: list[OpenedFiles] = []
_is_unheard = ContextVar("unheard", default=False)


@contextmanager
def unheard() -> Iterator[None]:
    """Keep colsnap's own look at files out of every record."""
    token = _is_unheard.set(True)
    try:
        yield
    finally:
        _is_unheard.reset(token)


def _stamp(name: str, output: Location | None, options: StorageOptions = None) -> str:
    """What stands for a `file`, a `folder` less its subfolders, or all `files` of a path."""
    kind, _, path = name.partition(" ")
    try:
        if kind == "file":
            status = os.stat(path)
            has_data = stat.S_ISREG(status.st_mode) and status.st_size  # unlike a lock or a pipe
            return f"{status.st_size} {status.st_mtime_ns}" if has_data else ""
        with unheard():
            if kind == "files":
                return digest(repr(files.listing(path, output, options)))
            real, own = os.path.realpath(path), _own_folders([output] if output else [])
            found = {name: f"{real}/{name}" for name in sorted(os.listdir(path))}
        kept = [
            n for n, whole in found.items() if not (whole in own or files.is_own(whole, output))
        ]
        return digest(repr([(name, _stamp(f"file {found[name]}", output)) for name in kept]))
    except OSError:
        return "absent"


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _own_folders(outputs: Iterable[Location]) -> set[str]:
    """The folders that colsnap makes and lists itself, though the user may have files there."""
    inner = ("", "/shards", "/versions", "/builds")
    return {output.path + name for output in outputs for name in inner}


def stamps_of(paths: Iterable[str], output: Location) -> Stamps:
    """A record of all the files of some paths."""
    return {f"files {path}": _stamp(f"files {path}", output) for path in paths}


def outdated(stamps: Stamps, output: Location, options: StorageOptions) -> str | None:
    """The name of something in a record that has changed, if anything has."""
    return next((n for n, was in stamps.items() if _stamp(n, output, options) != was), None)


def listening() -> list[OpenedFiles]:
    """The records of the runs that this thread may be a part of."""
    thread, main, records = threading.get_ident(), threading.main_thread().ident, list(_records)
    if thread == main or any(record.thread == thread for record in records):
        return [r for r in records if r.thread in (thread, main) and not r.is_paused]
    return records  # a thread that any of them may have started


class OpenedFiles:
    """Notes what is read within its `with` block.

    Args:
        output: the folder being written. With None, nothing is noted.
        options: for looking at addresses.
        covered: the paths, patterns and addresses that the key has already.

    Attributes:
        outputs: the folders in which colsnap's own files are not noted.
        is_paused: whether a stream's consumer is at work, whose files are its own.
    """

    def __init__(
        self, output: Location | None, options: StorageOptions, covered: Iterable[str] = ()
    ) -> None:
        self.thread, self.is_paused = threading.get_ident(), False
        self.outputs = {output} if output else set()
        self._ignored: set[str] = set()  # nothing is noted at or under these
        self._output, self._options, self._here = output, options, os.getcwd()
        self._stamps: Stamps = {}
        self._written: set[str] = set()
        self._scanned: set[str] = set()  # folders listed, and surely by no import nor by colsnap
        self._searched: set[str] = set()  # the folders that one lists to match those patterns
        for path in covered if output else ():
            matches = (
                [path] if "://" in path or files.exists(path) else glob.glob(path, recursive=True)
            )
            self._ignored.update(map(_absolute, matches))
            while glob.has_magic(path):
                path = os.path.dirname(path)
                folders = glob.glob(path or ".", recursive=True)
                self._searched.update(map(os.path.abspath, [path, *folders]))
        # Programs keep their tokens and downloads there, and each machine has its own.
        hidden = os.path.expanduser("~/.")
        self._hidden = () if self._here.startswith(hidden) else (hidden,)

    def __enter__(self) -> Self:
        if self._output:
            _listen()
            _records.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._output:
            _records.remove(self)

    def during(self, elements: Iterator[Element]) -> Iterator[Element]:
        """Pass on elements, and note what is read while they are made but not in between."""
        with self:
            for element in elements:
                self.is_paused = True
                yield element
                self.thread, self.is_paused = threading.get_ident(), False

    def hear(self, event: str, path: str, flags: int) -> None:
        """Take in an audit event."""
        if event.startswith("tempfile"):
            self._ignored.add(os.path.abspath(path))
        elif flags & (os.O_TRUNC | os.O_EXCL):
            if (name := self._name("file", path)) not in self._stamps:
                self._written |= {name, self._name("folder", os.path.dirname(path))}
        elif not flags & os.O_WRONLY:
            self.note("folder" if event.startswith("os.") else "file", path)
            if event == "os.scandir":
                self._scanned.add(self._name("folder", path))

    def note(self, kind: str, path: str, stamp: str | None = None) -> None:
        """Note a path that is about to be read, or that had this `stamp` when it was."""
        name = self._name(kind, path)
        if name not in self._stamps and self._is_input(kind, _absolute(path)):
            self._stamps[name] = (
                _stamp(name, self._output, self._options) if stamp is None else stamp
            )

    def note_input(self, path: str, options: StorageOptions) -> None:
        """Note an input of a cached call within the run, which reaches it with `options`."""
        is_same = (options or {}) == (self._options or {}) and path == unsigned(path)
        if "://" not in path or is_same:
            self.note("files", path)
        elif self._is_input("files", path):  # a record is stored, so it must hold no credentials
            logging.getLogger("colsnap").warning(
                "a cached caller will not see changes to %s, the input of a call within it, "
                "unless both have the same storage_options and its address has no query",
                unsigned(path),
            )

    def adopt(self, stamps: Stamps) -> None:
        """Add the record of a worker, or of a cached call within the run."""
        for name, stamp in stamps.items():
            kind, _, path = name.partition(" ")
            self.note(kind, path, stamp)
            self._scanned.add(name)

    def _name(self, kind: str, path: str) -> str:
        """A relative name lets a project be moved, and tells two checkouts apart."""
        whole = path if path.startswith("/") or "://" in path else f"{os.getcwd()}/{path}"
        is_below = f"{whole}/".startswith(f"{self._here}/")
        return f"{kind} {(whole[len(self._here) :].lstrip('/') or '.') if is_below else whole}"

    def _is_input(self, kind: str, path: str) -> bool:
        if kind != "files" and (_NO_DATA.search(path) or path.startswith(self._hidden)):
            return False
        if kind == "folder" and path in self._searched:
            return False
        if any(files.is_own(path, output) for output in list(self.outputs)):
            return False
        while path and path not in self._ignored:
            path = path.rpartition("/")[0]
        return not path

    def stamps(self) -> Stamps:
        """What the run has read, as it was then. What it made or deleted, as it is now."""
        found, routine = {}, _code_paths() | _own_folders(self.outputs) if self._stamps else set()
        for name, was in list(self._stamps.items()):
            kind, _, path = name.partition(" ")
            if kind == "files" or name in self._scanned or os.path.abspath(path) not in routine:
                is_own = name in self._written or (kind != "files" and not os.path.lexists(path))
                found[name] = _stamp(name, self._output) if is_own else was
        return found


def _code_paths() -> set[str]:
    """The files that imports and tracebacks open, and the folders that imports list."""
    paths = list(map(os.path.abspath, sys.path))
    for module in list(sys.modules.values()):
        with suppress(AttributeError):  # `getattr` would make a lazy module load
            file = object.__getattribute__(module, "__file__")
            paths += _with_folder(file) if isinstance(file, str) else ()
    return {path if path.startswith("/") else os.path.abspath(path) for path in set(paths)}


@cache  # each split of a build asks about thousands of modules
def _with_folder(file: str) -> tuple[str, str]:
    return (file := os.path.normpath(file)), os.path.dirname(file)


@cache
def _listen() -> None:
    """A hook cannot be removed, so only a process that computes something gets one."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        # A descriptor in place of a path was heard of when it was opened.
        if _records and event in _EVENTS and not isinstance(args[0], int) and not _is_unheard.get():
            with suppress(Exception):  # it would fail the call that raised the event
                path, flags = os.fsdecode(args[0] or "."), args[2] if event == "open" else 0
                for record in listening():
                    record.hear(event, path, flags)

    sys.addaudithook(hook)
