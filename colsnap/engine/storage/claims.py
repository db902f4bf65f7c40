"""Gives a finished file a name unless that is taken, so that of two writers only one succeeds.

A hard link does that in one step. Volumes without links (exFAT, gcsfuse, SMB on macOS) have only
`rename`, which replaces whatever is there, and their locks may not reach other machines. There,
writers bid for the name:

    draft  --rename-->  draft.<hash of the name>  --rename, if no other bid is listed-->  name

Each lists the folder after placing its bid, so of two bidders at least one sees the other. Anyone
may withdraw a bid by renaming it back. Its owner's last rename then fails, so a writer that has
died blocks nobody, and one that only stalled replaces nothing. These functions raise `OSError`.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
import zlib
from contextlib import suppress

from colsnap.errors import CommitUnknownError

BID_SUFFIX = r"\.[0-9a-f]{8}"

_PATIENCE = 2.0  # seconds that a rival's bid may stand before it is withdrawn
_LISTING_PATIENCE = 10.0  # seconds that a listing may take to show a writer's own bid
_NO_HARD_LINKS = {
    *(errno.EPERM, errno.EACCES, errno.EINVAL, errno.EXDEV, errno.EMLINK),
    *(errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS),
}


def claim(draft: str, target: str) -> None:
    """Give the file `draft` the path `target` in the same folder. It may keep its old name too.

    Raises:
        FileExistsError: the name is taken.
        CommitUnknownError: there is a file of that name now, which may be this one.
    """
    try:
        os.link(draft, target)
        return
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            if _is_linked(draft, target):  # over NFS, a link's reply can be lost
                return
            raise
    folder = os.open(os.path.dirname(target), os.O_RDONLY)
    try:
        with suppress(OSError):  # where it works, bidders queue here and never meet
            fcntl.flock(folder, fcntl.LOCK_EX)
        _bid(draft, target)
    finally:
        os.close(folder)


def _is_linked(draft: str, target: str) -> bool:
    try:
        return os.path.samestat(os.stat(draft), os.lstat(target))
    except FileNotFoundError:
        return False
    except OSError as error:
        raise CommitUnknownError(f"{target!r} may or may not be there: {error}") from error


def _bid(draft: str, target: str) -> None:
    folder, name = os.path.split(target)
    suffix = f".{zlib.crc32(os.fsencode(name)):08x}"
    own, began = draft + suffix, time.monotonic()
    first_seen: dict[str, float] = {}
    pause = 0.001
    try:
        while True:
            with suppress(FileNotFoundError):  # the bid stands already
                os.rename(draft, own)
            names = (found for found in os.listdir(folder) if found.endswith(f".tmp{suffix}"))
            bids = sorted(os.path.join(folder, found) for found in names)
            if _is_there(target):  # asked after the listing, since a bid may become the file
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            if bids == [own] and _accept(own, target):
                return
            now = time.monotonic()
            if own in bids:
                began = now
            elif now - began > _LISTING_PATIENCE:
                raise OSError("the volume has no hard links, and does not list a new file")
            if own in bids[1:]:  # of bids that meet, the first stays, so that someone wins soon
                _withdraw(own)
            for bid in bids:
                if bid != own and now - first_seen.setdefault(bid, now) > _PATIENCE:
                    _withdraw(bid)
            time.sleep(pause := min(2 * pause, _PATIENCE / 4))
    finally:
        with suppress(OSError):
            _withdraw(own)


def _withdraw(bid: str) -> None:
    with suppress(FileNotFoundError):
        os.rename(bid, os.path.splitext(bid)[0])


def _accept(bid: str, target: str) -> bool:
    """Turn a bid into the file. False if it has been withdrawn."""
    try:
        os.rename(bid, target)
        return True
    except OSError as error:
        try:
            is_taken = _is_there(target)
        except OSError:
            is_taken = True
        if is_taken:  # a mount's rename may be a copy and a delete, and fail between them
            raise CommitUnknownError(f"{target!r} may or may not be this file: {error}") from error
        if isinstance(error, FileNotFoundError):
            return False
        raise


def _is_there(path: str) -> bool:
    # A mount may remember for a while that a name was free, but a listing asks the server.
    return os.path.basename(path) in os.listdir(os.path.dirname(path)) or os.path.lexists(path)
