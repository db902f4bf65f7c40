"""Reads many whole files, a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from colsnap.engine.storage import Location
from colsnap.errors import CorruptError
from colsnap.formats.base import folders
from colsnap.formats.base.streams import BATCH_BYTES

_MOST_FILES, _IN_FLIGHT = 256, 64 << 20  # that come from a bucket together
_AHEAD, _ANNOUNCED = 64, 512 << 10  # files on a disk, and the bytes of each
_PARTS, _LEAST_FILES = 64, 16  # for `workers`


def in_batches(files: Sequence[Location], dtype: str) -> Iterator[list[bytes]]:
    """The bytes of each file, which is to be a row of a column of this dtype."""
    batch: list[bytes] = []
    size = 0
    for file, data in zip(files, each(files), strict=True):
        check(file, data, dtype)
        batch.append(data)
        if (size := size + len(data) + 256) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def check(file: Location, data: bytes, dtype: str) -> None:
    """Raise if a file only stands in for what its name says."""
    if not data and dtype != "bytes":
        raise CorruptError(f"{file} is empty, which no {dtype} file is")
    folders.refuse_pointer(file, data)


def each(files: Sequence[Location]) -> Iterator[bytes]:
    """The bytes of each file. From a bucket, as many come at once as their sizes so far allow."""
    if not (files and files[0].is_remote):
        yield from _from_disk(files)
        return
    done, largest = 0, 1
    while done < len(files):
        count = max(1, min(8 * done, _MOST_FILES, _IN_FLIGHT // largest))
        for data in folders.each(lambda file: file.read(), files[done : done + count]):
            largest = max(largest, len(data))
            yield data
        done += count


def _from_disk(files: Sequence[Location]) -> Iterator[bytes]:
    """The disk hears of the next files early, so that it works on many at once."""
    for start in range(0, len(files), _AHEAD):
        for file in files[start + _AHEAD if start else 0 : start + 2 * _AHEAD]:
            file.announce([(0, _ANNOUNCED)])
        yield from (file.read() for file in files[start : start + _AHEAD])


def runs(count: int) -> list[range]:
    """The elements of each part, for `workers`."""
    step = max(-(-count // _PARTS), _LEAST_FILES)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]
