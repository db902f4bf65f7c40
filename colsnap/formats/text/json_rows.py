"""JSON objects split into the text of each top-level value, which is parsed only if need be."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from colsnap.codecs import json_text
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import JSON
from colsnap.codecs.protobuf import arrays
from colsnap.codecs.protobuf.wire import Strings
from colsnap.errors import CorruptError
from colsnap.formats.text import blocks
from colsnap.formats.text.json_records import Records, malformed

BATCH_CELLS = 2 << 20  # a key that a row lacks takes a slot all the same

Text: TypeAlias = Any  # `bytes`, or a `msgspec.Raw` that shares its line's memory

# Python parses at most 4,300 digits. Among every 64th byte, more would show as this.
_HUGE_INTEGER = re.compile(rb"\d{64}")
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Rows(NamedTuple):
    """Some of the values in `records`, from number `first`, as the text under each key."""

    records: Records
    first: int
    rows: list[dict[Any, Text]]

    def texts(self, key: str | None) -> list[Text]:
        return [row.get(key, b"null") for row in self.rows]

    def values(self, key: str | None) -> list[Any]:
        """The value under a key, for each row that has it."""
        with suppress(ValueError):
            texts = [row[key] for row in self.rows if key in row]
            values: list[Any] = json_text.decode(b"[%b]" % b",".join(texts))
            return values
        values = self.each(json_text.decode, list(map(bytes, self.texts(key))))
        return list(compress(values, self.having(key)))

    def having(self, key: str | None) -> list[bool]:
        return [key in row for row in self.rows]

    def each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """`function` of an item for each row, with the row's line in any error."""
        done: list[Any] = []
        try:
            done.extend(map(function, items))
        except (ValueError, RecursionError) as error:
            raise malformed(self.place(len(done)), error) from None
        return done

    def place(self, row: int) -> str:
        return self.records.place(self.first + row)

    def json_chunk(self, texts: list[Text]) -> Chunk:
        """A JSON column of these texts, in which a null is None."""
        valid = np.array([len(text) != 4 or bytes(text) != b"null" for text in texts])
        stored = Strings.of(texts if valid.all() else [texts[at] for at in np.flatnonzero(valid)])
        brackets = (np.flatnonzero(blocks.matches(stored.values, byte)) for byte in b"[{")
        opened = np.diff(sum(np.searchsorted(found, stored.offsets) for found in brackets))
        if _HUGE_INTEGER.search(stored.values[::64].tobytes()):
            self.each(json_text.decode, list(map(bytes, texts)))
        for row in np.flatnonzero(valid)[opened > json_text.MAX_DEPTH].tolist():
            self._replace(first=self.first + row).each(json_text.check, [bytes(texts[row])])
        return arrays.of_bytes(JSON, stored).spread(valid)


def rows_of(records: Records, whole: bool) -> Rows:
    """The objects split by key, or with `whole` any values under the key None."""
    records.block.check()
    lines, blank = records.lines(), Rows(records, 0, [])
    if whole:
        blank.each(json_text.check, lines)
        return blank._replace(rows=[{None: line.strip()} for line in lines])
    with suppress(msgspec.DecodeError, RecursionError):
        return blank._replace(rows=list(map(_split, lines)))
    rows = blank.each(_split_any, lines)
    if None in rows:
        raise stray(records, rows.index(None))
    return blank._replace(rows=rows)


def _split_any(line: bytes) -> dict[str, Any] | None:
    """`_split` for what Python writes beyond the standard, such as NaN. None for no object."""
    with suppress(msgspec.DecodeError, RecursionError):
        return _split(line)
    if not isinstance(row := json.loads(line.decode()), dict):
        return None
    return {key: json_text.encode(value) for key, value in row.items()}


def stray(records: Records, row: int) -> CorruptError:
    return CorruptError(
        f"{records.place(row)}: some rows are objects and some are not, such as "
        f"{records.lines()[row].decode()!r:.60}; to keep each whole, pass spec='json'"
    )
