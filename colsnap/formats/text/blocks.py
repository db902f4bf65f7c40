"""A text file as blocks of whole lines in UTF-8, which know where in the file they are."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.protobuf.wire import Strings, allocate
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import FormatError, UsageError
from colsnap.formats.base import streams

MAX_LINE = 256 << 20
FIRST_BYTES = 256 << 10  # all that is read for a look at the first rows
BLOCK_BYTES = 4 << 20
LF, CR = b"\n\r"

_PACKING = re.compile(r"(-\d+-of-\d+)?(\.gz|\.zstd?)?$")


class Block(NamedTuple):
    """Some bytes of a file, which come after `start` others in its text as UTF-8."""

    file: Location
    encoding: str | None
    start: int
    data: Array

    def line_at(self, offset: int = 0) -> int:
        """The number of the line that holds a byte.

        Only messages need it, so the file is read again rather than have all its lines counted.
        """
        line = 1 + count_lines(self.data[:offset])
        for block in blocks(self.file, self.encoding, everything) if self.start else ():
            line += count_lines(block.data[: self.start - block.start])
            if block.start + len(block.data) >= self.start:
                break
        return line

    def check(self) -> None:
        """Raise unless the bytes are UTF-8."""
        if not Strings(self.data, offsets_of([len(self.data)])).is_text():
            self.text()

    def text(self) -> str:
        """The bytes, decoded."""
        try:
            return str(self.data.data, "utf-8")
        except UnicodeDecodeError as error:
            raise _undecodable(self.file, self.line_at(error.start), "UTF-8") from None


Cut: TypeAlias = Callable[[Block, bool], int]
"""How many bytes at the start make whole records. It is told whether the file ends with them."""


def place(file: Location, line: int) -> str:
    """The start of a message about a line."""
    return f"{file}, line {line}"


def suffix_of(file: Location) -> str:
    """The suffix in lower case, under any that tell of compression and shards."""
    name = _PACKING.sub("", file.name.lower())
    return name[name.rfind(".") :] if "." in name else ""


def matches(data: Array, byte: int) -> Array:
    """`data == byte`, in memory that is used again. Fresh pages would cost five times as much."""
    found: Array = np.equal(data, byte, out=allocate(len(data)).view(bool))
    return found


def count_lines(data: Array) -> int:
    """The number of line ends, each a LF, a CR, or the two together."""
    returns = np.flatnonzero(matches(data, CR))
    alone = data.take(returns + 1, mode="clip") != LF
    return int(np.count_nonzero(matches(data, LF)) + np.count_nonzero(alone))


def last_line_end(data: Array) -> int:
    """The length of the whole lines at the start."""
    stop, size = len(data), 4096
    while stop:
        start = max(0, stop - size)
        tail = data[start:stop].tobytes()
        if (found := max(tail.rfind(LF), tail.rfind(CR))) >= 0:
            return start + found + 1
        stop, size = start, min(4 * size, BLOCK_BYTES)
    return 0


def whole_lines(block: Block, is_last: bool) -> int:
    """The `Cut` for records of one line."""
    return last_line_end(block.data)


def everything(block: Block, is_last: bool) -> int:
    """The `Cut` that minds no records."""
    return len(block.data)


def blocks(
    file: Location, encoding: str | None, cut: Cut = whole_lines, size: int = 0, skip: int = 0
) -> Iterator[Block]:
    """The file without its byte-order mark, and with an end to its last line.

    Blocks after the first have about `size` bytes. The first `skip` bytes are left out, and so is
    whatever `cut` declines at the end of the file. The bytes are not yet checked.
    """
    stream = streams.open_contents(file)
    if not _is_utf8(encoding):
        stream = _Recoded(stream, str(encoding))
    data = stream.read(FIRST_BYTES)
    ended = len(data) < FIRST_BYTES
    if data[:3].tobytes() == codecs.BOM_UTF8:
        data = data[3:]
    if len(data) > 1 and not data[:2].all():  # without a mark, UTF-16 can pass for UTF-8
        raise _undecodable(file, 1, encoding or "UTF-8")
    if skip > len(data):
        data = stream.read(skip - len(data), data)
    start, data = skip, data[skip:]
    while len(data) or not ended:
        if ended and data[-1] != LF:
            data = np.append(data, np.uint8(LF))
        # A CR at the very end may be half of a line end.
        usable = data[:-1] if len(data) and data[-1] == CR else data
        if end := cut(block := Block(file, encoding, start, usable), ended):
            yield block._replace(data=data[:end])
            start, data = start + end, data[end:]
        elif ended:
            return
        elif len(data) > MAX_LINE:
            raise FormatError(
                f"{place(file, block.line_at())}: the record that starts here is longer than the "
                f"limit of {MAX_LINE >> 20} MiB"
            )
        if not ended:
            more = min(max(size or BLOCK_BYTES, len(data)), MAX_LINE + 2 - len(data))
            wanted, data = len(data) + more, stream.read(more, data)
            ended = len(data) < wanted


def first_block(file: Location, encoding: str | None) -> Block:
    """The first few lines, which are none only if the file is empty."""

    def cut(block: Block, is_last: bool) -> int:
        enough = is_last or count_lines(block.data) >= 8 or len(block.data) > MAX_LINE // 16
        return last_line_end(block.data) if enough else 0

    return next(blocks(file, encoding, cut), Block(file, encoding, 0, np.empty(0, np.uint8)))


def _is_utf8(encoding: str | None) -> bool:
    try:
        return encoding is None or "é".encode(encoding, "replace").endswith("é".encode())
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"encoding must be one that Python knows, such as 'cp1252'; found {encoding!r}"
        ) from None


def _undecodable(file: Location, line: int, encoding: str) -> FormatError:
    return FormatError(
        f"{place(file, line)}: this is not {encoding} text; name the file's encoding with "
        "encoding= (--encoding), such as 'cp1252' or 'utf-16'"
    )


class _Recoded(streams.Stream):
    """Text of another encoding as UTF-8."""

    def __init__(self, stream: streams.Stream, encoding: str) -> None:
        super().__init__(stream.file)
        self._stream, self._encoding = stream, encoding
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._held, self._line = memoryview(b""), 1

    def most(self) -> int:
        return 4 * self._stream.most()

    def _read_some(self, room: memoryview) -> int:
        ended = False
        while not self._held and not ended:
            data = self._stream.read(FIRST_BYTES).tobytes()
            ended = not data
            try:
                text = self._decoder.decode(data, ended)
                self._held = memoryview(text.encode())
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    sound = error.object[: error.start].decode(self._encoding, "replace")
                    self._line += sound.count("\n")
                raise _undecodable(self.file, self._line, self._encoding) from None
            self._line += text.count("\n")
        count = min(len(room), len(self._held))
        room[:count], self._held = self._held[:count], self._held[count:]
        return count
