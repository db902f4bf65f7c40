"""Files of length-prefixed records: TFRecords, and the bare frames of older snapshots."""

from __future__ import annotations

import heapq
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np

from colsnap.codecs.chunk import expand, offsets_of
from colsnap.codecs.protobuf import wire
from colsnap.codecs.protobuf.wire import Parts, Spans, Strings
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError
from colsnap.formats.base import streams
from colsnap.formats.base.streams import BATCH_BYTES, Stream

T = TypeVar("T")

_READ_AHEAD = 32 << 20  # shared among the shards that are read in turns
_HELD_BLOCKS = 128 << 20

_length_at = struct.Struct("<Q").unpack_from
_MASK_DELTA = 0xA282EAD8
# A CRC-32C that has read a message, and then that message's CRC XOR this, is as good as new.
_RESTART = 0x9BE09BAB


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _sound(record: bytes) -> bool:
    """Whether bytes end in their own checksum."""
    return bool(_masked(google_crc32c.value(record[:-4])) == int.from_bytes(record[-4:], "little"))


class Framing(NamedTuple):
    """How many bytes stand before and after each payload. The first 8 are its length."""

    head: int
    tail: int

    def starts(self, head: bytes) -> bool:
        """Whether contents that begin with `head` look like such records."""
        if self == TFRECORD:
            return len(head) >= 12 and _sound(head[:12])
        return head[4:9] == b"\0\0\0\0\x0a"  # a length under 4 GiB, then a message's field 1

    def open(self, file: Location) -> Stream:
        """The file's contents, whatever their compression."""
        head = file.read(0, 16)
        return Stream(file) if self.starts(head) else streams.open_compressed(file, head)

    def build(self, payloads: Sequence[Parts], count: int) -> Array:
        """The bytes of `count` elements, each with one record for each of `payloads`."""
        parts: Parts = []
        for payload in payloads:
            parts += [bytes(self.head), *payload, bytes(self.tail)]
        data = wire.join(parts, count).values
        sizes: Array = np.empty((count, len(payloads)), np.int64)
        for index, payload in enumerate(payloads):
            sizes[:, index] = wire.size_of(payload)
        sizes = sizes.ravel()
        edges = offsets_of(sizes + self.head + self.tail)
        wire.words(data, "<u8")[edges[:-1]] = sizes
        if self == TFRECORD:
            words, stops = wire.words(data, "<u4"), edges[1:] - self.tail
            distinct = np.unique(sizes)
            words[edges[:-1] + 8] = _checksums(distinct[:, None])[np.searchsorted(distinct, sizes)]
            # Short records are quicker to cut from one copy.
            whole: Any = data.tobytes() if len(data) < len(sizes) << 10 else data
            pairs = zip((stops - sizes).tolist(), stops.tolist(), strict=True)
            words[stops] = _checksums(whole[start:stop] for start, stop in pairs)
        return data


def _checksums(messages: Iterable[Any]) -> Any:
    return _masked(np.fromiter(map(google_crc32c.value, messages), np.uint32))


TFRECORD, FRAMES = Framing(12, 4), Framing(8, 0)


class _Run(NamedTuple):
    """Whole elements that are neighbours in one file."""

    data: Array
    edges: Array  # of the elements' records in `data`, with a row for each element
    stream: Stream
    offset: int  # of `data` in the stream
    shard: int
    first: int  # how many elements of the shard came before

    def after(self, count: int) -> _Run:
        """The elements after the first few. A small part of a buffer does not keep the whole."""
        run = self._replace(edges=self.edges[count:], first=self.first + count)
        start, stop = int(run.edges[0, 0]), int(run.edges[-1, -1])
        if 2 * (stop - start) > len(self.data):
            return run
        data = self.data[start:stop].copy()
        return run._replace(data=data, edges=run.edges - start, offset=self.offset + start)


class _Shard:
    """The elements of some files, one file after another. An element is `width` records."""

    def __init__(
        self, files: Sequence[Location], number: int, framing: Framing, width: int
    ) -> None:
        self.number, self.framing, self.width = number, framing, width
        self.count = 0  # of the elements read so far
        self._unopened = map(framing.open, files)
        self._stream: Stream | None = None
        self._rest: Array = np.empty(0, np.uint8)  # the start of the next element
        self._offset = 0  # of that in the stream

    def read(self, size: int, hold: int) -> _Run | None:
        """About `size` bytes of elements, but at least one. None at the end of the last file."""
        data, missing = self._rest, 0
        while stream := self._stream or next(self._unopened, None):
            # A stated length may be false, so the buffer grows towards it by doubling.
            wanted = min(missing, max(64 << 20, len(data))) + max(size, len(data) // 8)
            self._stream, stream.hold, before = stream, hold, len(data)
            if not len(data := stream.read(wanted, after=data)):
                self._stream, self._offset = None, 0
                continue
            ends, missing = self._scan(data)
            whole = ends[: (len(ends) - 1) // self.width * self.width + 1]
            if len(whole) == 1:
                self._check_unfinished(stream, data, ends, len(data) == before)
                continue
            if self.framing == TFRECORD and not _all_sound(data, whole):
                raise self._damage(stream, data, ends, 0, "records from here on fail their CRC")
            edges = np.column_stack(
                [whole[:-1].reshape(-1, self.width), whole[self.width :: self.width]]
            )
            run = _Run(data, edges, stream, self._offset, self.number, self.count)
            self._rest, self._offset = data[whole[-1] :].copy(), self._offset + int(whole[-1])
            self.count += len(edges)
            return run
        return None

    def _scan(self, data: Array) -> tuple[Array, int]:
        """The edges of the whole records, and how many bytes the one after them lacks."""
        view, at, ends = data.data, 0, [0]
        last, overhead = len(data) - 8, sum(self.framing)
        while at <= last:
            at += _length_at(view, at)[0] + overhead
            ends.append(at)
        missing = max(0, at - len(data))
        return np.array(ends[:-1] if missing else ends), missing

    def _check_unfinished(self, stream: Stream, data: Array, ends: Array, ended: bool) -> None:
        """Raise unless more reading can complete the element in `data`."""
        at = int(ends[-1])
        if len(head := bytes(data[at : at + self.framing.head])) == self.framing.head:
            size = _length_at(head)[0]
            if self._offset + at + size + sum(self.framing) > stream.most() or (
                self.framing == TFRECORD and not _sound(head)
            ):
                problem = "runs past the end of the file, which is cut short or damaged"
                raise self._damage(stream, data, ends, at, f"a record of {size} bytes {problem}")
            if size > wire.MAX_MESSAGE:
                place = stream.place(self._offset + at)
                raise FormatError(f"{place}: a record of {size} bytes is past the limit of 2 GiB")
        if ended:
            inside = "an element" if at == len(data) else "a record"
            raise self._damage(stream, data, ends, at, f"cut short inside {inside}")

    def _damage(self, stream: Stream, data: Array, ends: Array, at: int, problem: str) -> Error:
        """The error for the first wrong checksum in `data`, or else for this problem."""
        for start, stop in pairwise([*ends.tolist(), 0] if self.framing == TFRECORD else []):
            if len(head := bytes(data[start : start + 12])) == 12 and not _sound(head):
                at, problem = start, "a record's length fails its CRC check"
                break
            if stop and not _sound(bytes(data[start + 12 : stop])):
                at, problem = start, "a record fails its CRC check"
                break
        return CorruptError(f"{stream.place(self._offset + at)}: {problem}")


def _all_sound(data: Array, ends: Array) -> bool:
    """Check every checksum of some TFRecords with one call. That overwrites sound ones.

    Each stored checksum is swapped for the word that returns a running CRC to its first state if
    the bytes before it are sound. The CRC of the whole is then that of no bytes, which is 0.
    """
    data = data[: ends[-1]]
    words, places = wire.words(data, "<u4"), np.concatenate([ends[:-1] + 8, ends[1:] - 4])
    stored = words[places]
    turned = stored - np.uint32(_MASK_DELTA)
    words[places] = (turned << 15 | turned >> 17) ^ np.uint32(_RESTART)
    if crc := google_crc32c.value(data):
        words[places] = stored
    return not crc


class Records:
    """The payloads of consecutive elements, and where they came from.

    Attributes:
        payloads: those of each element's records, one element after another.
        shards: the number of each element's shard.
        rounds: how many elements of that shard came before it.
    """

    def __init__(self, runs: list[_Run], framing: Framing) -> None:
        counts = [len(run.edges) for run in runs]
        rounds = expand(np.array([run.first for run in runs]), np.array(counts))
        shards = np.repeat([run.shard for run in runs], counts)
        self._order = np.lexsort((shards, rounds))
        self._runs, self.shards, self.rounds = runs, shards[self._order], rounds[self._order]
        data, edges = runs[0].data, np.concatenate([run.edges for run in runs])
        if len(runs) > 1:
            pieces = [run.data[run.edges[0, 0] : run.edges[-1, -1]] for run in runs]
            starts = offsets_of(edges[:, -1] - edges[:, 0])
            joined = Strings(np.concatenate(pieces, out=wire.allocate(int(starts[-1]))), starts)
            if shards.any():
                joined, edges = joined.take(self._order), edges[self._order]
            data, edges = joined.values, edges + (joined.offsets[:-1] - edges[:, 0])[:, None]
        self._width = edges.shape[1] - 1
        starts, stops = edges[:, :-1] + framing.head, edges[:, 1:] - framing.tail
        self.payloads = Spans(data, starts.ravel(), stops.ravel())

    def __len__(self) -> int:
        return len(self._order)

    def parse(self, parser: Callable[[Spans], T], start: int = 0, stop: int | None = None) -> T:
        """Apply `parser` to the payloads of some elements. A ValueError gets file and offset.

        Parsers work on all elements at once, so the one at fault is found here by bisection.
        """
        failure = None
        sound, stop = start, len(self) if stop is None else min(stop, len(self))
        trial = stop
        while trial > sound:
            try:
                result = parser(self.payloads[start * self._width : trial * self._width])
                if failure is None:
                    return result
                sound = trial
            except ValueError as error:
                failure, stop = error.with_traceback(None), trial
            trial = (sound + stop) // 2
        places = ((run, at) for run in self._runs for at in run.edges[:, 0].tolist())
        run, at = next(islice(places, self._order[sound], None))
        kind = type(failure) if isinstance(failure, Error) else CorruptError
        raise kind(f"{run.stream.place(run.offset + at)}: {failure}")


def interleave(
    shards: Sequence[Sequence[Location]], framing: Framing, width: int = 1, peek: bool = False
) -> Iterator[Records]:
    """One element from each shard in turn, until all have ended, in batches of bounded size.

    A shard is its files one after another, and an element is `width` records. With `peek`, batches
    are small, for a look at the first.
    """
    size = 8 << 10 if peek else BATCH_BYTES
    readers = [_Shard(files, number, framing, width) for number, files in enumerate(shards)]
    turns = [(0, number) for number in range(len(shards))]  # a heap of the next element of each
    waiting, added = list[_Run](), 0
    while live := len(turns):
        reader = readers[turns[0][1]]
        share = max(size // live, min(size, 64 << 10, _READ_AHEAD // live), 2 << 10)
        if run := reader.read(share, _HELD_BLOCKS // live if live > 1 else sys.maxsize):
            heapq.heapreplace(turns, (reader.count, reader.number))
            waiting.append(run)
            added += len(run.data) + 1000  # a run's own objects count too
        else:
            heapq.heappop(turns)
        if added > size // 2 or not turns:
            # All that comes before the first element that is yet to be read.
            first, shard = turns[0] if turns else (sys.maxsize, 0)
            due = [(run, max(0, first - run.first + (run.shard < shard))) for run in waiting]
            waiting = [run.after(n) if n else run for run, n in due if n < len(run.edges)]
            if runs := [run._replace(edges=run.edges[:n]) for run, n in due if n]:
                yield Records(runs, framing)
            added = 0
