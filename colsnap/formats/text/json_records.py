"""Finds the values in a file of JSON: one on each line, in one array, or spread over lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from colsnap.codecs import json_text
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError
from colsnap.formats.text import blocks
from colsnap.formats.text.blocks import Block

_SPACE = re.compile(r"[ \t\r\n]*")
_OPENS_LINES = re.compile(rb"\s*(\[|\{[ \t]*[\r\n])")
_LONGEST_WORD = 16  # an error this near the end of the text so far may be a word that is cut off
_AFTER = {
    ("start", "["): "first item",
    ("first item", "]"): "nothing",
    ("comma", ","): "item",
    ("comma", "]"): "nothing",
}
_scan = json.JSONDecoder().raw_decode


class Records(NamedTuple):
    """A block with one JSON value on each line that is not blank.

    Attributes:
        origins: if the values were put on these lines, the line of the file where each starts.
    """

    block: Block
    origins: Sequence[int] | None = None

    def lines(self) -> list[bytes]:
        """The text of each value."""
        data = self.block.data.tobytes()
        return list(filter(bytes.strip, data.splitlines() if b"\r" in data else data.split(b"\n")))

    def place(self, row: int) -> str:
        """Where one of the `lines` is, for a message."""
        lines = enumerate(self.block.data.tobytes().splitlines(), self.block.line_at())
        numbers = self.origins or [number for number, line in lines if line.strip()]
        return blocks.place(self.block.file, numbers[row])


def malformed(place: str, error: ValueError | RecursionError) -> Error:
    """The error for text that the standard library would not parse."""
    if isinstance(error, RecursionError) or "nested" in str(error):
        return FormatError(f"{place}: a value is nested past the limit of {json_text.MAX_DEPTH}")
    if not isinstance(error, json.JSONDecodeError):
        return FormatError(f"{place}: {error}")
    near = error.doc[error.pos : error.pos + 30].rstrip()
    where = repr(near) if near else "the end"
    return CorruptError(f"{place}: this is not JSON ({error.msg.removesuffix(' at')} at {where})")


def records(file: Location, encoding: str | None) -> Iterator[Records]:
    """A file's values, whichever way it holds them."""
    if not _is_spread(file, encoding):
        yield from map(Records, blocks.blocks(file, encoding))
        return
    scanner = _Scanner()
    for block in blocks.blocks(file, encoding, scanner.cut):
        if scanner.texts:
            data = np.frombuffer("\n".join(chain(scanner.texts, [""])).encode(), np.uint8)
            yield Records(block._replace(data=data), scanner.origins)
    if scanner.expected not in ("value", "nothing"):
        raise CorruptError(f"{blocks.place(file, scanner.line)}: the array is not closed")


def _is_spread(file: Location, encoding: str | None) -> bool:
    """Whether the file is one array, or objects that each take several lines."""
    first = next(blocks.blocks(file, encoding, blocks.everything), None)
    head = b"" if first is None else first.data.tobytes().strip()
    if not _OPENS_LINES.match(head):
        return False
    line, *rest = head.splitlines()
    named_lines = blocks.suffix_of(file) in (".jsonl", ".ndjson")
    if named_lines and line[1:].lstrip()[:1] not in (b"{", b""):  # lists, however long or few
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return not rest


class _Scanner:
    """Cuts a file after whole values, and keeps those of the last block, each without line ends."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.origins: list[int] = []
        self.expected, self.line = "start", 1
        self._passed = 0  # line ends in earlier blocks since `line`, where the last step began

    def cut(self, block: Block, is_last: bool) -> int:
        """A `Cut`."""
        size = len(block.data)
        while not is_last and size > max(0, len(block.data) - 4) and block.data[size - 1] > 127:
            size -= 1  # the last character may be incomplete
            if block.data[size] >= 0xC0:
                break
        text = block._replace(data=block.data[:size]).text()
        if "\r" in text:  # one kind of line end, at the same length
            text = text.replace("\r\n", " \n").replace("\r", "\n")
        self.texts, self.origins = [], []
        done = counted = 0
        while (start := _SPACE.match(text, done).end()) < len(text):  # type: ignore[union-attr]
            self.line += self._passed + text.count("\n", counted, start)
            counted, self._passed = start, 0
            try:
                done = self._step(text, start, is_last)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", start)
                cut_off = "Unterminated" in str(error) or at > len(text) - _LONGEST_WORD
                if cut_off and not is_last:
                    return size - len(text[start:].encode())
                line = self.line + text.count("\n", start, min(at, len(text.rstrip())))
                raise malformed(blocks.place(block.file, line), error) from None
        self._passed += text.count("\n", counted)
        return size

    def _step(self, text: str, start: int, is_last: bool) -> int:
        """Take the value or the punctuation that starts here. Returns its end."""
        if after := _AFTER.get((self.expected, text[start])):
            self.expected = after
            return start + 1
        if self.expected in ("comma", "nothing"):
            problem = "Expecting ',' or ']'" if self.expected == "comma" else "Extra data"
            raise json.JSONDecodeError(problem, text, start)
        end: int = _scan(text, start)[1]
        if not is_last and end > len(text) - _LONGEST_WORD:  # a number may go on
            raise json.JSONDecodeError("Unterminated", "", 0)
        # No line ends within a string, where JSON escapes that.
        self.texts.append("".join(map(str.lstrip, text[start:end].split("\n"))))
        self.origins.append(self.line)
        self.expected = "value" if self.expected in ("start", "value") else "comma"
        return end
