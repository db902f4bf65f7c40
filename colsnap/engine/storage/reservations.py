"""Which pages of the download cache somebody is fetching, so that nobody else asks for them.

A reservation is a lock on a range of one empty file in the cache's folder, so it ends with its
process. A process that is only stopped keeps its locks. So a holder also stamps the time into
the copy, twice a second, and a reservation whose stamps have grown old is passed over.

Reservations only save traffic: two processes that fetch one page write the same bytes.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

LOCK_FILE = ".reservations"

_RENEWAL = 0.5  # seconds from one stamp to the next
_EXPIRY = 3.0
_PAGES_PER_STAMP = 256
_STAMP = struct.Struct("d")


@dataclass(frozen=True, eq=False)
class Reservation:
    """Some pages of the copy at `path`, whose stamps begin at the offset `stamps`."""

    path: str
    pages: range
    stamps: int

    def _own_stamps(self) -> tuple[int, int]:
        """The offset and the number of the stamps for these pages."""
        first, last = self.pages[0] // _PAGES_PER_STAMP, self.pages[-1] // _PAGES_PER_STAMP
        return self.stamps + first * _STAMP.size, last + 1 - first

    def _renew(self) -> None:
        offset, count = self._own_stamps()
        with suppress(OSError), self._copy("r+b") as copy:
            os.pwrite(copy.fileno(), _STAMP.pack(time.time()) * count, offset)

    def _is_fresh(self) -> bool:
        offset, count = self._own_stamps()
        with self._copy("rb") as copy:
            found = os.pread(copy.fileno(), size := count * _STAMP.size, offset).ljust(size, b"\0")
        return any(abs(time.time() - stamp) < _EXPIRY for (stamp,) in _STAMP.iter_unpack(found))

    def _copy(self, mode: str) -> IO[bytes]:
        return open(self.path, mode, buffering=0, opener=_without_links)

    def _overlaps(self, other: Reservation) -> bool:
        ours, theirs = self.pages, other.pages
        return self.path == other.path and ours.start < theirs.stop and theirs.start < ours.stop

    @contextmanager
    def attempt(self, waited: float) -> Iterator[bool]:
        """Whether the caller, who has `waited` so many seconds, should now fetch the pages."""
        holder = _holders[-1]
        # A rival gets a moment between taking its lock and writing its first stamp.
        granted = holder.take(self, force=waited > _RENEWAL and not self._is_fresh())
        try:
            if granted:
                self._renew()
            yield granted
        finally:
            if granted:
                holder.release(self)


def _without_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


class _Holder:
    """One process's reservations. The system's locks keep only other processes out."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._held: set[Reservation] = set()
        self._lock_files: dict[str, IO[bytes]] = {}  # kept open, since any close unlocks all
        self._is_renewing = False

    def take(self, wanted: Reservation, force: bool) -> bool:
        with self._mutex:
            if any(map(wanted._overlaps, self._held)):
                return False
            if not self._lock(wanted, fcntl.LOCK_EX | fcntl.LOCK_NB) and not force:
                return False
            if not self._is_renewing:
                threading.Thread(target=self._renew, name="colsnap-stamps", daemon=True).start()
                self._is_renewing = True
            self._held.add(wanted)
            return True

    def release(self, held: Reservation) -> None:
        with self._mutex:
            self._held.remove(held)
            self._lock(held, fcntl.LOCK_UN)

    def _lock(self, reservation: Reservation, action: int) -> bool:
        """False if another process is in the way. Where the volume has no locks, none is."""
        folder, name = os.path.split(reservation.path)
        start = (zlib.crc32(name.encode()) << 30) + reservation.pages.start
        with suppress(OSError):
            file = self._lock_file(f"{folder}/{LOCK_FILE}")
            try:
                fcntl.lockf(file, action, len(reservation.pages), start)
            except OSError as error:
                return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def _lock_file(self, path: str) -> IO[bytes]:
        if file := self._lock_files.pop(path, None):
            with suppress(OSError):  # users may delete the cache
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    return self._lock_files.setdefault(path, file)
            file.close()
        file = open(path, "ab", buffering=0, opener=_without_links)  # noqa: SIM115
        return self._lock_files.setdefault(path, file)

    def _renew(self) -> None:
        while True:
            time.sleep(_RENEWAL)
            with self._mutex:
                if not (held := list(self._held)):
                    self._is_renewing = False
                    while self._lock_files:
                        self._lock_files.popitem()[1].close()
                    return
            for reservation in held:
                reservation._renew()


_holders = [_Holder()]
os.register_at_fork(after_in_child=lambda: _holders.append(_Holder()))
