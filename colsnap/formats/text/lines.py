"""Text files, with an element for each line."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats.base.foreign import Foreign, Request
from colsnap.formats.text import blocks
from colsnap.formats.text.blocks import CR, LF, Block
from colsnap.formats.text.guessing import Parser, open_text

_SPEC = {"text": Column("str")}


def recognises(file: Location, head: bytes) -> bool:
    """Only by its name, since files of many kinds are text."""
    return blocks.suffix_of(file) in (".txt", ".text")


def read(request: Request) -> Foreign:
    """Each line as `{"text": line}`. The user's spec may give that another name, or bytes."""
    return open_text("text", _Lines, request)


class _Lines(Parser[Block, bool]):
    """All that there is to know is that there is a line."""

    def pieces(self, file: Location) -> Iterator[Block]:
        return blocks.blocks(file, self.options.encoding, _before_blank_lines)

    def parse(self, piece: Block, known: bool | None) -> tuple[bool, Iterator[Batch]]:
        spec = _SPEC if self.spec is None else self.spec
        if self.columns is not None:
            nest.names_under(spec, self.columns)
        columns = list(nest.flatten(spec).values())
        if [(c.dtype, c.shape) for c in columns] not in ([("str", ())], [("bytes", ())]):
            raise SpecError(f"lines make one column of str or bytes, but the spec is {spec!r:.200}")
        if columns[0].dtype == "str":
            piece.check()
        return True, (nest.unflatten(spec, [_chunk(piece, column)]) for column in columns)

    def join(self, first: bool, second: bool) -> bool:
        return True

    def suits(self, before: bool, after: bool) -> bool:
        return True


def _before_blank_lines(block: Block, is_last: bool) -> int:
    """Holds blank lines back, since they are elements only if more text follows."""
    data = block.data[: blocks.last_line_end(block.data)]
    for start in (max(0, len(data) - 4096), 0):
        tail = data[start:].tobytes()
        if filled := len(tail.rstrip(b" \t\r\n")):
            blank = tail[filled:].lstrip(b" \t")
            return len(data) - len(blank) + 1 + blank.startswith(b"\r\n")
    return 0


def _chunk(block: Block, column: Column) -> Chunk:
    data = block.data.tobytes()
    if CR in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == LF)
    offsets = offsets_of(np.diff(ends, prepend=-1) - 1)
    values = np.frombuffer(data.replace(b"\n", b""), np.uint8)
    return Chunk(column, len(ends), values, offsets, owned=True)
