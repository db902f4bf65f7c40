"""Makes room in the download cache, by dropping the stretches that have been there longest.

Whole files will not do: a shuffle has blocks coming in many shards at once, and would lose some of
those with each file that went.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np

from colsnap.engine.storage.reservations import Reservation
from colsnap.engine.storage.sparse import PAGE, STRETCH, Sparse

_OWN_FILE = re.compile(r"[0-9a-f]{20}-[0-9]+\.shard-[0-9a-f]{16}")


class _Stretch(NamedTuple):
    time: float
    path: str
    number: int
    size: int


def contents(folder: str) -> dict[str, int]:
    """The room that each of the cache's files takes. Other files in its folder are left alone."""
    found = {}
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if _OWN_FILE.fullmatch(entry.name):
                found[entry.path] = entry.stat().st_blocks * 512
    return found


def evict(files: dict[str, int], wanted: int) -> None:
    """Free about `wanted` bytes of these files, as far as they are not mapped."""
    stretches = []
    for path, size in files.items():
        with suppress(OSError), Sparse.open(path, None) as file:  # NFS locks only for a writer
            stretches += [] if file.is_shared() else _stretches(path, size, file)
    doomed: dict[str, list[_Stretch]] = {}
    for stretch in sorted(stretches):
        if wanted <= 0:
            break
        doomed.setdefault(stretch.path, []).append(stretch)
        wanted -= stretch.size
    for path, own in doomed.items():
        with suppress(OSError), Sparse.open(path, None) as file:
            if not file.is_shared() and not _thinned(path, file, own):
                os.unlink(path)


def _stretches(path: str, size: int, file: Sparse) -> list[_Stretch]:
    times = file.times(file.pages)
    if not len(numbers := np.flatnonzero(times)):  # nothing tells what it holds
        return [_Stretch(os.fstat(file.descriptor).st_mtime, path, 0, size)]
    flags = file.flags()
    return [
        _Stretch(times.item(n), path, n, PAGE * flags.count(1, n * STRETCH, (n + 1) * STRETCH))
        for n in numbers.tolist()
    ]


def _thinned(path: str, file: Sparse, doomed: list[_Stretch]) -> bool:
    """Drop some stretches. False if the whole file has to go, or nothing of it would be left."""
    times = file.times(file.pages)
    if np.count_nonzero(times) <= len(doomed) and times.max(initial=0) <= doomed[-1].time:
        return False
    # Since they were chosen, another process may have dropped some, or begun to fetch into them.
    numbers = sorted(one.number for one in doomed if times[one.number] == one.time)
    try:
        for _, neighbours in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in neighbours]
            pages = file.pages[run[0] * STRETCH : (run[-1] + 1) * STRETCH]
            with Reservation(path, pages, len(file.pages)).attempt(0) as granted:
                if granted:
                    file.drop(pages)
    except OSError:
        return False
    return True
