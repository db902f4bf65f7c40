"""Leases: files that say who is at work, and that lapse when their holder dies or stalls.

They only save effort. Two holders at once do no harm, because commits are atomic by themselves.
"""

from __future__ import annotations

import json
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Self

from colsnap.engine.storage.location import Location, lacks_room, unique_name
from colsnap.errors import Error, ExistsError, NotFoundError

EXPIRY = 60.0
LEASE_FILE = re.compile(r"((?:\w+-)?[0-9a-f]{20,32})\.(?:([0-9]{1,12})\.lease|[0-9a-f]{20}\.lock)")


def _thread() -> list[Any]:
    return [os.uname().nodename, os.getpid(), threading.get_ident()]


def _files(folder: Location, name: str = "") -> list[re.Match[str]]:
    """The files of the leases of one name, or of all."""
    with suppress(NotFoundError):
        found = [file for file in folder.names() if file.startswith(name)]
        return [m for m in map(LEASE_FILE.fullmatch, found) if m and name in ("", m[1])]
    return []


def _turn(folder: Location, name: str) -> int:
    """The number of a name's latest lease, or 0."""
    return max((int(match[2] or 0) for match in _files(folder, name)), default=0)


def _remove_lapsed(folder: Location, name: str) -> None:
    for match in _files(folder, name):
        if not (folder / match[0]).is_held():
            (folder / match[0]).delete()


def _holder(folder: Location, name: str, turn: int) -> list[Any] | None:
    """The host, process and thread that hold a lease. None if it has lapsed."""
    file = folder / f"{name}.{turn}.lease"
    with suppress(NotFoundError, ValueError, KeyError, TypeError):
        record = json.loads(file.read())
        # A free lock proves at once that its holder died, but only on the holder's own machine.
        if record["lock"] and record["thread"][0] == _thread()[0]:
            lock = LEASE_FILE.fullmatch(record["lock"])
            if not lock or not (folder / lock[0]).is_held():
                return None
        if time.time() - file.modified() < record["expiry"]:
            return list(record["thread"])
    return None


def held(folder: Location) -> set[str]:
    """The names of the leases in a folder that have not lapsed."""
    turns = dict(sorted((match[1], int(match[2])) for match in _files(folder) if match[2]))
    return {name for name, turn in turns.items() if _holder(folder, name, turn)}


class Lease:
    """A lease that a thread renews until `release`.

    Attributes:
        progress: if set, the lease is renewed only while what this returns keeps changing.
        inherited: whether an earlier holder let it lapse.
    """

    def __init__(self, folder: Location, name: str, turn: int, expiry: float) -> None:
        self.progress: Callable[[], object] | None = None
        self.inherited = turn > 1
        self._name, self._turn, self._pid, self._thread = name, turn, os.getpid(), _thread()
        self._file = folder / f"{name}.{turn}.lease"
        self._lock_file = folder / f"{name}.{unique_name()}.lock"
        self._lock: IO[bytes] | None = None
        self._is_recorded = True
        try:
            self._lock = self._lock_file.hold()
            self._file.publish(self._record(expiry))
        except BaseException as error:
            # A full disk must not stop the removal that would free it.
            if not lacks_room(error):
                self._unlock()
                raise
            self._is_recorded = False
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, args=[expiry], daemon=True)
        self._renewer.start()

    @classmethod
    def take(
        cls, folder: Location, name: str, expiry: float = EXPIRY, *, from_self: bool = False
    ) -> Self | None:
        """The lease of this name, unless another holds it.

        With `from_self`, it is taken from the calling thread, which could never wait for itself.
        """
        folder.make_folder()
        turn = _turn(folder, name)
        holder = _holder(folder, name, turn) if turn else None
        if holder is None or (from_self and holder == _thread()):
            with suppress(ExistsError):
                return cls(folder, name, turn + 1, expiry)
        return None

    @classmethod
    def shared(cls, folder: Location) -> Self:
        """A lease that keeps nobody out, and only shows that work goes on in a folder."""
        for name in {match[1] for match in _files(folder) if match[2]} - held(folder):
            _remove_lapsed(folder, name)
        with suppress(NotFoundError):  # the last to leave removes the folder
            folder.make_folder()
            return cls(folder, unique_name(), 1, EXPIRY)
        folder.make_folder()
        return cls(folder, unique_name(), 1, EXPIRY)

    def _record(self, expiry: float) -> bytes:
        lock = self._lock_file.name if self._lock_file.is_held() else None
        return json.dumps({"thread": self._thread, "lock": lock, "expiry": expiry}).encode()

    def _renew(self, expiry: float) -> None:
        last = None
        while not self._ended.wait(expiry / 4):
            if not self.progress or last != (last := self.progress()):
                with suppress(Error):
                    self._file.replace(self._record(expiry))

    def is_current(self) -> bool:
        """Whether nobody has taken over."""
        latest = _turn(self._file.parent, self._name)
        return latest == self._turn or (latest < self._turn and not self._is_recorded)

    def release(self) -> None:
        """Give the lease up, and remove what earlier holders left of it."""
        if self._ended.is_set() or os.getpid() != self._pid:
            return
        self._ended.set()
        self._renewer.join()
        with suppress(Error):
            if self.inherited and self.is_current():
                _remove_lapsed(self._file.parent, self._name)
            self._file.delete()
        self._unlock()

    def _unlock(self) -> None:
        with suppress(Error):
            self._lock_file.delete()
        if self._lock:
            self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
