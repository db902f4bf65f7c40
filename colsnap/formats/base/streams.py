"""Whole-file compression: GZIP, Zstandard, ZLIB and TensorFlow's own Snappy stream.

A stream holds no descriptor between reads, so any number can be read in turns.
"""

from __future__ import annotations

import io
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeAlias

import cramjam
import zstandard
from cramjam import snappy
from zlib_ng import zlib_ng  # expands three times as fast as zlib

from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.protobuf import wire
from colsnap.codecs.protobuf.wire import Spans, Strings
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError

Piece: TypeAlias = "bytes | memoryview | Array"
"""Some bytes of a file that is being written."""

BATCH_BYTES = 4 << 20  # about how much of a file is decoded or encoded at a time
SNAPPY_BLOCK = 256 << 10  # `Dataset.load` refuses a block that expands to more
GZIP_MAGIC = b"\x1f\x8b\x08"
ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a frame to skip
_ZSTD_RATIO = 32 << 10
_ZSTD_INPUT = 4 << 10  # the library expands all that it is given, so this bounds the memory
_SNAPPY_RATIO = 22  # no Snappy tag gives more than 64 bytes for 3
_DEFLATE_RATIO = 1032
_DEFLATE_INPUT = 256 << 10
_FIRST_REQUEST, _MAX_REQUEST = 256 << 10, 16 << 20
_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


class Stream:
    """A file's contents, read from front to back."""

    compression: str | None = None
    hold = wire.MAX_MESSAGE  # how many bytes it may keep, stored or expanded, between reads

    def __init__(self, file: Location) -> None:
        self.file, self.size = file, file.size()
        self.position = 0  # in the file, whatever its compression
        self._ahead, self._ahead_start = b"", 0  # what the last request to a bucket brought

    def _stored(self, start: int, size: int) -> bytes:
        """Up to `size` bytes of the file. Requests to a bucket grow, as far as `hold` allows."""
        if not self.file.is_remote:
            return self.file.read(start, size)
        skip, size = start - self._ahead_start, min(size, self.size - start)
        if not 0 <= skip <= len(self._ahead) - size:
            kept = self._ahead[skip:] if skip >= 0 else b""
            most = min(self.hold, _MAX_REQUEST, max(_FIRST_REQUEST, 4 * len(self._ahead)))
            more = min(max(size, most), self.size - start) - len(kept)
            self._ahead = kept + self.file.read(start + len(kept), more)
            self._ahead_start, skip = start, 0
        return self._ahead[skip : skip + size]

    def read(self, size: int, after: Any = b"") -> Array:
        """`after`, and then the next `size` bytes or all that are left, in a new buffer."""
        data = wire.allocate(len(after) + min(size, self.most()))
        room, done = data.data, len(after)
        room[:done] = after
        while done < len(room) and (count := self._read_some(room[done:])):
            done += count
        return data[:done] if 2 * done > len(data) else data[:done].copy()

    def _read_some(self, room: memoryview) -> int:
        """Put more of the contents at the start of `room`. Returns how much: 0 only at the end."""
        count = min(len(room), self.size - self.position)
        if self.file.is_remote and count:
            if not (data := self._stored(self.position, min(count, _MAX_REQUEST))):
                raise self._damaged("the file has become shorter")
            room[: (count := len(data))] = data
        elif count:
            self.file.read_into([(self.position, room[:count])])
        self.position += count
        return count

    def as_file(self) -> IO[bytes]:
        """The rest of the contents, for a library that takes a file."""
        return io.BufferedReader(_Raw(self), 1 << 20)

    def most(self) -> int:
        """A bound on the length of the contents."""
        return self.size

    def place(self, offset: int) -> str:
        """Where an offset in the contents is, for a message."""
        within = f" of its {self.compression} contents" if self.compression else ""
        return f"{self.file} at offset {offset}{within}"

    def _damaged(self, problem: str) -> CorruptError:
        return CorruptError(f"{self.file} at offset {self.position}: {problem}")


class _Raw(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, room: Any) -> int:
        return self._stream._read_some(memoryview(room).cast("B")) if len(room) else 0


class _Deflated(Stream):
    def __init__(self, file: Location, compression: str) -> None:
        super().__init__(file)
        self.compression, self._window = compression, _WINDOWS[compression]
        self._inflater = zlib_ng.decompressobj(self._window)

    def most(self) -> int:
        return self.size * _DEFLATE_RATIO

    def _read_some(self, room: memoryview) -> int:
        while True:
            if self._inflater.eof:
                if self.position == self.size:
                    return 0
                self._inflater = zlib_ng.decompressobj(self._window)  # a further member
            inflater = self._inflater
            packed = self._stored(self.position, min(len(room) + 512, _DEFLATE_INPUT))
            try:
                data = inflater.decompress(packed, min(len(room), 4 * _DEFLATE_INPUT))
            except zlib_ng.error as error:  # type: ignore[misc]  # its stub has an instance
                raise self._damaged(f"the {self.compression} data is damaged ({error})") from None
            unread = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            self.position += len(packed) - len(unread)
            if data:
                room[: len(data)] = data
                return len(data)
            if not packed and not inflater.eof:
                raise self._damaged(f"the {self.compression} stream is cut short")


class _Zstandard(Stream):
    compression = "zstd"

    def __init__(self, file: Location) -> None:
        super().__init__(file)
        self._pieces, self._piece = self._expanded(), memoryview(b"")

    def most(self) -> int:
        return self.size * _ZSTD_RATIO

    def _read_some(self, room: memoryview) -> int:
        piece = self._piece or memoryview(next(self._pieces, b""))
        count = min(len(room), len(piece))
        room[:count], self._piece = piece[:count], piece[count:]
        return count

    def _expanded(self) -> Iterator[bytes]:
        frames = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long` may ask
        frame, packed = frames.decompressobj(), memoryview(b"")
        while self.position < self.size:
            packed = packed or memoryview(self._stored(self.position, 1 << 20))
            frame = frames.decompressobj() if frame.eof else frame
            try:
                data = frame.decompress(some := packed[:_ZSTD_INPUT])
            except zstandard.ZstdError as error:
                raise self._damaged(f"the zstd data is damaged ({error})") from None
            if not some:
                break
            used = len(some) - len(frame.unused_data)
            self.position, packed = self.position + used, packed[used:]
            if data:
                yield data
        if not frame.eof:
            raise self._damaged("the zstd stream is cut short")


class _SnappyBlocks(Stream):
    compression = "snappy"

    _block: memoryview | None = None
    _end = _used = 0  # of the block in the file; of its expanded bytes

    def most(self) -> int:
        return self.size * _SNAPPY_RATIO

    def _read_some(self, room: memoryview) -> int:
        count = 0
        while not count and self.position < self.size:
            block = self._block or self._expand()
            count = min(len(room), len(block) - self._used)
            room[:count] = block[self._used : self._used + count]
            self._used += count
            # Among thousands of streams, a block is expanded again rather than held.
            self._block = block if self._used < len(block) <= self.hold else None
            if self._used == len(block):
                self.position, self._used = self._end, 0
        return count

    def _expand(self) -> memoryview:
        size = int.from_bytes(self._stored(self.position, 4), "big")
        self._end = self.position + 4 + size
        if self._end > self.size:
            raise self._damaged(f"the file is cut short inside a Snappy block of {size} bytes")
        try:
            block = Strings.of([self._stored(self.position + 4, size)])
            return expand_snappy(block.spans()).values.data
        except FormatError as error:
            raise FormatError(f"{self.file} at offset {self.position}: {error}") from None
        except ValueError as error:
            raise self._damaged(str(error)) from None


def expand_snappy(blocks: Spans) -> Strings:
    """Raw Snappy blocks. Their stated sizes are checked before any memory is set aside."""
    sizes = wire.varints_at(blocks.data, blocks.starts)[0]
    if (wrong := (sizes < 0) | (sizes > blocks.sizes * _SNAPPY_RATIO)).any():
        size, stated = blocks.sizes[wrong][0], sizes[wrong][0]
        raise ValueError(f"a Snappy block of {size} bytes claims to hold {stated}")
    if (most := sizes.max()) > wire.MAX_MESSAGE + SNAPPY_BLOCK:
        raise FormatError(f"a Snappy block inflates to {most} bytes, past the limit of 2 GiB")
    expanded = Strings(wire.allocate(int(sizes.sum())), offsets_of(sizes))
    try:
        deque(map(snappy.decompress_raw_into, blocks.views(), expanded.spans().views()), 0)
    except cramjam.DecompressionError:
        raise ValueError("a Snappy block is damaged") from None
    return expanded


def open_contents(file: Location, head: bytes | None = None) -> Stream:
    """The contents of a file that is plain, gzip or zstd. `head` is its start, if that is known."""
    head = file.read(0, 4) if head is None else head
    if head.startswith(GZIP_MAGIC):
        return _Deflated(file, "gzip")
    return _Zstandard(file) if head.startswith(ZSTD_MAGIC) else Stream(file)


def open_compressed(file: Location, head: bytes) -> Stream:
    """The contents of a file that starts with `head`, which is not how its plain form starts.

    This also knows TensorFlow's compressions, whose signs text may have by chance.
    """
    if head.startswith((GZIP_MAGIC, *ZSTD_MAGIC)):
        return open_contents(file, head)
    if head.startswith(b"\x78") and int.from_bytes(head[:2], "big") % 31 == 0:
        return _Deflated(file, "zlib")
    # A Snappy stream has no magic number, but its first block's two sizes must agree.
    size = int.from_bytes(head[:4], "big")
    try:
        expanded = wire.read_varint(head, 4)[0]
    except ValueError:
        return Stream(file)
    agree = 0 < size <= 32 + expanded * 7 // 6 and expanded <= size * _SNAPPY_RATIO
    return _SnappyBlocks(file) if agree else Stream(file)


def compress(pieces: Iterable[Any], compression: str | None) -> Iterator[Piece]:
    """The pieces of a file with these contents."""
    if compression is None:
        yield from pieces
    elif compression == "snappy":
        for piece in pieces:
            for start in range(0, len(piece), SNAPPY_BLOCK):
                block = snappy.compress_raw(piece[start : start + SNAPPY_BLOCK])
                yield len(block).to_bytes(4, "big")
                yield bytes(block)
    else:
        packer: Any = (
            zstandard.ZstdCompressor(write_checksum=True).compressobj()
            if compression == "zstd"
            else zlib.compressobj(wbits=_WINDOWS[compression])
        )
        yield from map(packer.compress, pieces)
        yield packer.flush()
