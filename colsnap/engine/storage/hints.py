"""A small file beside numbered files, which spares listing them all to find the highest.

On a disk the hint records the folder's state too. Whoever adds or removes a name changes that, so
a hint is believed only while the folder is as its writer left it: not after a copy, a restore or a
deletion by hand. A bucket needs no such proof, since it can list just the names after the hint.
"""

from __future__ import annotations

import os
from contextlib import suppress

from colsnap.engine.storage.location import Location
from colsnap.errors import Error

_SIZE = 96  # always, so that a new hint covers the old one in place


def note(file: Location, number: int, added: Location) -> None:
    """Record the folder's highest number, that of a file just `added`. Failing is harmless."""
    with suppress(OSError, Error):
        if file.is_remote:
            file.replace(_record(number))
            return
        # In place, since a rename would change the folder again.
        descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            found = os.stat(folder := os.path.dirname(file.path))
            keeps_time = found.st_mtime_ns >= os.stat(added.path).st_mtime_ns  # some mounts do not
            if keeps_time:
                # The clock ticks in milliseconds. Set back a little, the time differs from that of
                # any later change, even one within this tick.
                with suppress(PermissionError):
                    os.utime(folder, ns=(found.st_atime_ns, found.st_mtime_ns - 1000))
            os.write(descriptor, _record(number, *_state(folder) if keeps_time else ()))
        finally:
            os.close(descriptor)


def _state(folder: str) -> tuple[int, ...]:
    found = os.stat(folder)
    return found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def _record(*numbers: int) -> bytes:
    return " ".join(map(str, numbers)).encode().ljust(_SIZE - 1) + b"\n"


def read(file: Location) -> int:
    """The number that was noted last. 0 if there is none, or if a disk's folder has changed."""
    with suppress(OSError, Error, ValueError, IndexError):
        number = int((data := file.read()).split()[0])
        if file.is_remote or data == _record(number, *_state(os.path.dirname(file.path))):
            return max(0, number)
    return 0
