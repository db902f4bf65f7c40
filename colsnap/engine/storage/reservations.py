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
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from colsnap.engine.storage.sparse import Sparse, without_links

LOCK_FILE = ".reservations"

_RENEWAL = 0.5  # seconds from one stamp to the next
_EXPIRY = 3.0


@dataclass(frozen=True, eq=False)
class Reservation:
    """Some pages of the copy at `path`, which has `total` of them."""

    path: str
    pages: range
    total: int

    def _renew(self) -> None:
        with suppress(OSError), Sparse.open(self.path, self.total) as copy:
            copy.stamp(self.pages)

    def _is_fresh(self) -> bool:
        with Sparse.open(self.path, self.total, os.O_RDONLY) as copy:
            return bool((abs(time.time() - copy.times(self.pages)) < _EXPIRY).any())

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
        file = open(path, "ab", buffering=0, opener=without_links)  # noqa: SIM115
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
