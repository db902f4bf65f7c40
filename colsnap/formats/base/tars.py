"""The files in a tar, from front to back. Nothing is extracted.

`tarfile` parses the headers, but does not walk them: it takes a damaged header, a cut or the seam
of two joined tars for the end, and stops without a word.
"""

from __future__ import annotations

import bz2
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tarfile import BLOCKSIZE, ReadError, TarInfo
from typing import IO, Any

from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError
from colsnap.formats.base import streams

MAX_FILE = 4 << 30

_MAX_EXTENSIONS = 16 << 20  # before one file
_OTHER_COMPRESSIONS: dict[bytes, Any] = {b"BZh": bz2, b"\xfd7z": lzma}
_END = bytes(BLOCKSIZE)
_PAX, _LONG_NAMES = (b"x", b"X", b"g"), (b"L", b"K")  # types of headers that extend the next
_PAX_THAT_MATTERS = re.compile(rb" (path|size)=")
# The name, size, checksum and type of a file or its extended header, if the name has no prefix.
_USUAL_HEADER = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})\0.{12}([0-7]{6})\0 ([0x]).{188}\0.{166}")


@contextmanager
def _contents(file: Location) -> Iterator[tuple[IO[bytes], bool]]:
    """The tar itself, and whether it can seek. What goes wrong within names the file."""
    head = file.read(0, 4)
    try:
        if head.startswith((streams.GZIP_MAGIC, *streams.ZSTD_MAGIC)):
            yield streams.open_contents(file, head).as_file(), False
            return
        with file.stream() as stream:
            module = _OTHER_COMPRESSIONS.get(head[:3])
            yield (module.open(stream), False) if module else (stream, True)
    except Error:
        raise
    except (tarfile.TarError, lzma.LZMAError, EOFError, OSError) as error:
        if getattr(error, "errno", None):
            with file.doing("read"):
                raise
        raise CorruptError(f"{file} is a damaged tar: {error}") from None


def is_tar(file: Location, head: bytes) -> bool:
    """Whether the file, plain or compressed, starts with a header whose checksum is right."""
    if head[:3] in _OTHER_COMPRESSIONS:
        with _contents(file) as (stream, _):
            block = stream.read(BLOCKSIZE)
    else:
        block = bytes(streams.open_contents(file, head).read(BLOCKSIZE))
    try:
        return bool(_parsed(block, 0))
    except ReadError:
        return block == _END and ".tar" in file.name  # one with no files


def members(file: Location, with_data: bool) -> Iterator[tuple[TarInfo, bytes]]:
    """Each entry's name, type and size, and if asked for its bytes."""
    with _contents(file) as (stream, can_seek):
        most, offset = min(MAX_FILE, file.size()) if can_seek else MAX_FILE, 0
        while found := _next_header(file, stream, offset):
            member, offset = found
            has_data = member.isreg() or not (
                member.isdir() or member.islnk() or member.issym() or member.isdev()
            )
            if not 0 <= (size := member.size * has_data) <= most:
                raise CorruptError(
                    f"{file} is cut short, or {member.name!r} with its {size:,} bytes is past the "
                    "limit of 4 GiB"
                )
            data, padding = b"", -size % BLOCKSIZE
            if can_seek and not with_data:
                stream.seek(size, io.SEEK_CUR)
            elif len(data := stream.read(size)) < size:
                raise CorruptError(f"{file} is cut short inside {member.name!r}")
            stream.read(padding)
            offset += size + padding
            yield member, data


def _next_header(file: Location, stream: IO[bytes], offset: int) -> tuple[TarInfo, int] | None:
    """The next entry, and the offset of its data. None at the end."""
    extensions, may_end, is_sparse = b"", False, False
    while block := stream.read(BLOCKSIZE):
        at, offset = offset, offset + BLOCKSIZE
        if not extensions and _END.startswith(block):  # another tar may follow, joined with `cat`
            may_end = True
            continue
        header, may_end = _parsed(block, at), False
        if header.type not in _PAX and header.type not in _LONG_NAMES:
            if is_sparse or header.type == tarfile.GNUTYPE_SPARSE:
                raise FormatError(f"{file} holds a sparse file; make the tar without --sparse")
            return _extended(extensions + block) if extensions else header, offset
        if not 0 <= header.size <= _MAX_EXTENSIONS - len(extensions):
            raise ReadError(f"at offset {at}, a header of {header.size:,} bytes")
        body = stream.read(header.size + -header.size % BLOCKSIZE)
        offset += len(body)
        is_sparse |= header.type in _PAX and b" GNU.sparse." in body
        if header.type in _LONG_NAMES or _PAX_THAT_MATTERS.search(body):
            extensions += block + body
    if not may_end:
        raise ReadError(f"at offset {offset}, it is cut short")
    return None


def _parsed(block: bytes, offset: int) -> TarInfo:
    """A header. A usual one is spared the owners and times that take most of tarfile's time."""
    usual = _USUAL_HEADER.fullmatch(block)
    # The checksum adds up the bytes, with spaces in its own place, as Adler-32's low half does.
    if usual and zlib.adler32(block, 0) & 0xFFFF == int(usual[3], 8) + sum(usual[3]) - 7 * 32:
        found = TarInfo(usual[1].partition(b"\0")[0].decode("utf-8", "surrogateescape"))
        found.size, found.type = int(usual[2], 8), usual[4]
        return found
    try:
        return TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        raise ReadError(f"at offset {offset}, {error}") from None


def _extended(headers: bytes) -> TarInfo:
    """An entry whose name or size is in headers that come before its own."""
    try:
        with tarfile.open(fileobj=io.BytesIO(headers), mode="r:", encoding="utf-8") as tar:
            return next(iter(tar))
    except (StopIteration, ValueError, RecursionError):
        raise ReadError("an extended header is not valid") from None
