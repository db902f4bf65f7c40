"""Files of length-prefixed records: TFRecords, and the bare frames of older snapshots."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np

from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError
from colsnap.formats import streams, wire
from colsnap.formats.wire import Parts, Spans, Strings

T = TypeVar("T")

BATCH_BYTES = 4 << 20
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

    def open(self, file: Location, hold: int = wire.MAX_MESSAGE) -> streams.Stream:
        """The file's contents, whatever their compression."""
        head = file.read(0, 16)
        return (
            streams.Stream(file) if self.starts(head) else streams.open_compressed(file, head, hold)
        )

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
            distinct, which = np.unique(sizes, return_inverse=True)
            words[edges[:-1] + 8] = _checksums(distinct.reshape(-1, 1), len(distinct))[which]
            ranges = map(slice, (stops - sizes).tolist(), stops.tolist())
            words[stops] = _checksums(map(data.__getitem__, ranges), len(sizes))
        return data


def _checksums(messages: Any, count: int) -> Any:
    return _masked(np.fromiter(map(google_crc32c.value, messages), np.uint32, count))


TFRECORD, FRAMES = Framing(12, 4), Framing(8, 0)


class _Run(NamedTuple):
    """Whole elements that are neighbours in one file."""

    data: Array
    ends: Array  # of each record in `data`
    stream: streams.Stream
    offset: int  # of `data` in the stream
    first: int  # how many elements of the shard came before


class Shard:
    """The elements of some files, one file after another. An element is `width` records."""

    def __init__(self, files: Sequence[Location], framing: Framing, width: int) -> None:
        self.files, self.framing, self.width = files, framing, width
        self.count = 0  # of the elements taken so far
        self.share, self.hold = BATCH_BYTES, wire.MAX_MESSAGE
        self._unopened = iter(files)
        self._stream: streams.Stream | None = None
        self._buffer: Array = np.empty(0, np.uint8)
        self._offset = 0  # of the buffer in the stream
        self._ends: Array = np.empty(0, np.int64)

    def ready(self) -> int:
        """Read ahead by this shard's share of memory, and say how many elements that makes."""
        if len(self._buffer) <= self.share // 2:
            self._read(self.share - len(self._buffer))
        return len(self._ends) // self.width

    def take(self, count: int) -> _Run | None:
        """The next elements: one, or as many as are ready. None at the end of the last file."""
        while len(self._ends) < self.width:
            # A stated length is not yet there, so the buffer grows towards it by doubling.
            wanted = min(self._missing(), max(64 << 20, len(self._buffer)))
            if not self._read(max(self.share, wanted)):
                if not len(self._buffer):
                    return None
                self._find_damage()
                inside = "an element" if self._scanned() == len(self._buffer) else "a record"
                raise CorruptError(f"{self._place(self._scanned())}: cut short inside {inside}")
        ends = self._ends[: count * self.width]
        size = int(ends[-1])
        if self.framing == TFRECORD:
            self._verify(ends)
        assert self._stream is not None
        run = _Run(self._buffer[:size], ends, self._stream, self._offset, self.count)
        self._buffer, self._ends = self._buffer[size:].copy(), self._ends[len(ends) :] - size
        if size < len(self._buffer):  # or a small run would keep a large buffer
            run = run._replace(data=run.data.copy())
        self._offset += size
        self.count += count
        return run

    def _read(self, size: int) -> bool:
        """Add to the buffer, which never mixes two files. False if nothing more can be added."""
        before = len(self._buffer)
        grown = wire.allocate(before + size)
        grown[:before], filled = self._buffer, before
        while True:
            filled += self._stream.read_into(grown[before:].data) if self._stream else 0
            if filled or not (file := next(self._unopened, None)):
                break
            self._stream, self._offset = self.framing.open(file, self.hold), 0
        self._buffer = grown[:filled] if filled > len(grown) // 2 else grown[:filled].copy()
        buffer, at, ends = self._buffer.data, self._scanned(), list[int]()
        last, overhead = len(buffer) - 8, sum(self.framing)
        while at <= last:
            at += _length_at(buffer, at)[0] + overhead
            ends.append(at)
        if at > len(buffer):
            ends.pop()
        self._ends = np.append(self._ends, np.array(ends, np.int64))
        return len(buffer) > before

    def _scanned(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def _place(self, at: int) -> str:
        assert self._stream is not None
        return self._stream.place(self._offset + at)

    def _missing(self) -> int:
        """How much of the record being read is yet to come, once its length can be believed."""
        at = self._scanned()
        if not self._stream or len(self._buffer) < at + self.framing.head:
            return 0
        if self.framing == TFRECORD and not _sound(bytes(self._buffer[at : at + 12])):
            self._find_damage()
        size: int = _length_at(self._buffer.data, at)[0]
        end = at + size + sum(self.framing)
        if self._offset + end > self._stream.most():
            raise CorruptError(
                f"{self._place(at)}: a record of {size} bytes runs past the end of the file, "
                "which is cut short or damaged"
            )
        if size > wire.MAX_MESSAGE:
            raise FormatError(
                f"{self._place(at)}: a record of {size} bytes is past the limit of 2 GiB"
            )
        return end - len(self._buffer)

    def _verify(self, ends: Array) -> None:
        """Check every checksum with one call.

        Each stored checksum is swapped for the word that returns a running CRC to its first state
        if the bytes before it are sound. The CRC of the whole is then that of no bytes, which is 0.
        """
        data = self._buffer[: ends[-1]]
        words, places = wire.words(data, "<u4"), np.concatenate([[8], ends[:-1] + 8, ends - 4])
        stored = words[places]
        turned = stored - np.uint32(_MASK_DELTA)
        words[places] = (turned << 15 | turned >> 17) ^ np.uint32(_RESTART)
        if google_crc32c.value(data):
            words[places] = stored
            self._find_damage()
            raise CorruptError(f"{self._place(0)}: records from here on fail their CRC check")

    def _find_damage(self) -> None:
        """Raise for the first wrong checksum in the buffer, if there is one."""
        if self.framing != TFRECORD:
            return
        starts = [0, *self._ends.tolist()]
        for at, end in zip(starts, [*starts[1:], None], strict=True):
            head = bytes(self._buffer[at : at + 12])
            if len(head) == 12 and not _sound(head):
                raise CorruptError(f"{self._place(at)}: a record's length fails its CRC check")
            if end and not _sound(bytes(self._buffer[at + 12 : end])):
                raise CorruptError(f"{self._place(at)}: a record fails its CRC check")


@dataclass
class Records:
    """The payloads of consecutive elements, and where they came from."""

    payloads: Spans
    _runs: list[_Run]
    _order: Array | None
    _width: int

    def __len__(self) -> int:
        return len(self.payloads) // self._width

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
        kind = type(failure) if isinstance(failure, Error) else CorruptError
        raise kind(f"{self._place(sound)}: {failure}")

    def origins(self, label: Callable[[Location], int]) -> tuple[Array, Array]:
        """For each element, the `label` of its file, and how many of its shard came before it."""
        counts = [len(run.ends) // self._width for run in self._runs]
        labels = np.repeat([label(run.stream.file) for run in self._runs], counts)
        order = slice(None) if self._order is None else self._order
        return labels[order], _rounds(self._runs, self._width)[order]

    def _place(self, element: int) -> str:
        record = (element if self._order is None else int(self._order[element])) * self._width
        for run in self._runs:
            if record < len(run.ends):
                break
            record -= len(run.ends)
        return run.stream.place(run.offset + (int(run.ends[record - 1]) if record else 0))


def peek(files: Sequence[Location], framing: Framing) -> Iterator[Records]:
    """The records of some files in batches that start small, for a look at the first."""
    shard = Shard(files, framing, 1)
    shard.share = 4 << 10
    while run := shard.take(max(1, shard.ready())):
        yield _merge([run], framing, 1)
        shard.share = min(2 * shard.share, BATCH_BYTES)


def interleave(shards: Sequence[Shard]) -> Iterator[Records]:
    """One element from each shard in turn, until all have ended, in batches of bounded size."""
    live, runs, size = list(shards), list[_Run](), 0
    while live:
        share = max(BATCH_BYTES // len(live), min(64 << 10, _READ_AHEAD // len(live)), 2 << 10)
        for shard in live:
            shard.share = share
            shard.hold = _HELD_BLOCKS // len(live) if len(live) > 1 else wire.MAX_MESSAGE
        count = max(1, min(shard.ready() for shard in live))
        turns, live = live, []
        for shard in turns:
            if run := shard.take(count):
                live.append(shard)
                runs.append(run)
                size += len(run.data) + 1000  # a run's own objects count too
            # Runs of several elements are yet to be dealt out, so they are batched together.
            if size > BATCH_BYTES // 2 and (count == 1 or shard is turns[-1]):
                yield _merge(runs, shard.framing, shard.width)
                runs, size = [], 0
    if runs:
        yield _merge(runs, shards[0].framing, shards[0].width)


def _rounds(runs: list[_Run], width: int) -> Array:
    return np.concatenate([run.first + np.arange(len(run.ends) // width) for run in runs])


def _merge(runs: list[_Run], framing: Framing, width: int) -> Records:
    bases, data = offsets_of([len(run.data) for run in runs]), runs[0].data
    if len(runs) > 1:
        data = np.concatenate([run.data for run in runs], out=wire.allocate(int(bases[-1])))
    edges = np.concatenate([[0], *(run.ends + at for run, at in zip(runs, bases, strict=False))])
    rounds, order = _rounds(runs, width), None
    if (rounds[1:] < rounds[:-1]).any():
        order = np.argsort(rounds, kind="stable")
        data = Strings(data, edges[::width].copy()).take(order).values
        edges = offsets_of(np.diff(edges).reshape(-1, width)[order].ravel())
    payloads = Spans(data, edges[:-1] + framing.head, edges[1:] - framing.tail)
    return Records(payloads, runs, order, width)
