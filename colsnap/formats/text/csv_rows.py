"""Cuts a CSV file between its rows, and has Arrow split those into cells of text.

Arrow takes any quoting without a word, so that `"a" b` loses its quotes and an open quote swallows
the rows after it. The cutting therefore checks each quote.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from colsnap.codecs.arrow.batches import one_array
from colsnap.codecs.arrow_arrays import from_numbers, to_lists, to_numbers
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, FormatError
from colsnap.formats.base.foreign import TextOptions
from colsnap.formats.text import blocks
from colsnap.formats.text.blocks import CR, LF, Block
from colsnap.formats.text.csv_cells import strings
from colsnap.formats.text.csv_header import Header, header_of

_QUOTE = ord('"')
_ALL_IS_DATA = (
    "remove it, or give the header's line as header_row= (--header-row) and all below is data"
)
_AS_TEXT = "if quotes are just text in this file, pass quotes=False (--no-quotes)"
_BLANKS = ["\t", *(" " * size for size in range(1, 81))]  # Arrow indexes these for each column
_COLUMN_BYTES = 32 << 10  # less of each column in a block, and Python's work on it shows


class _Grammar(NamedTuple):
    row: re.Pattern[bytes]
    rows: re.Pattern[bytes]
    text_after_quote: re.Pattern[bytes]
    quoted_cell: re.Pattern[bytes]


@cache
def _grammar(delimiter: str, padded: bool, quoting: bool) -> _Grammar:
    mark = re.escape(delimiter) + " ?+" * padded
    other, quoted = rf"[^{re.escape(delimiter)}\r\n]", r'"(?:[^"]++|"")*+"'
    spaces = " *+" * (delimiter != " ")
    cell = rf'(?:{quoted}{spaces}|(?!"){other}*+)' if quoting else f"{other}*+"
    row = rf"{cell}(?:{mark}{cell})*+(?:\r\n|\n|\r)"
    # With the quote first, a search skips ahead to it.
    opens = rf'"(?:(?<!{other}")|(?<={re.escape(delimiter)} "))'
    quoted_cell = f"({opens}{quoted[1:]})"
    patterns = (row, f"(?:{row})*+", f"(?:{cell}{mark})*+{quoted}{spaces}{other}", quoted_cell)
    return _Grammar(*(re.compile(pattern.encode()) for pattern in patterns))


class Rows(NamedTuple):
    """Whole rows of a file.

    Attributes:
        quoting: whether quotes may enclose a cell. Otherwise they are text.
    """

    block: Block
    header: Header
    quoting: bool

    def columns(self) -> tuple[list[pa.Array], Array]:
        """The cells of the rows that are not blank, and the numbers of those rows for `place`."""
        self.block.check()
        data: Any = self.block.data
        if self.header.padded:
            mark = self.header.delimiter.encode()
            parts = (
                self._grammar.quoted_cell.split(data.tobytes()) if self.quoting else [bytes(data)]
            )
            parts[::2] = [part.replace(mark + b" ", mark) for part in parts[::2]]
            data = b"".join(parts)
        names = list(map(str, range(len(self.header.names))))
        skipped, wrong = [], []

        def misfit(row: Any) -> str:
            if row.text.replace(self.header.delimiter, "").strip():
                wrong.append(row)
                return "error"
            skipped.append(row.number - 1)
            return "skip"

        try:
            table = arrow_csv.read_csv(
                # Arrow would drop a byte-order mark that happens to start the block.
                pa.BufferReader(b"\n" + bytes(data) if data[0] == 0xEF else pa.py_buffer(data)),
                # As one block, so that Arrow need not look for the ends of rows a second time.
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 2, column_names=names
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.header.delimiter,
                    quote_char='"' if self.quoting else False,
                    invalid_row_handler=misfit,
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.large_string()),
                    # With one column, only the lack of quotes tells a blank line from a value.
                    null_values=_BLANKS if len(names) == 1 else [],
                    strings_can_be_null=len(names) == 1,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid as error:
            if not wrong:
                raise CorruptError(f"{self.place(0)} or below: {error}") from None
            raise CorruptError(
                f"{self.place(wrong[0].number - 1)}: expected {len(names)} cells as in the header, "
                f"found {wrong[0].actual_columns} in {wrong[0].text!r:.80}; if the table was "
                "misjudged, pass delimiter= (--delimiter) or header_row= (--header-row)"
            ) from None
        columns = list(map(one_array, table.columns))
        numbers = np.delete(np.arange(len(table) + len(skipped)), skipped)
        if len(blank := _blank_rows(columns)):
            kept = np.delete(np.arange(len(table)), blank)
            return [column.take(from_numbers(kept)) for column in columns], numbers[kept]
        return columns, numbers

    def refuse_repeated_header(self, columns: list[pa.Array], numbers: Array) -> None:
        """Raise if a row spells the names again, as in files that were joined end to end."""
        named = [pair for pair in zip(self.header.names, columns, strict=True) if pair[0]]
        if len(named) < 2:
            return
        name, column = named[-1]
        rows = np.flatnonzero(np.diff(to_lists(column)[1]) == len(name.encode()))
        for name, column in named:
            if not len(rows):
                return
            spellings = strings([name, f"\ufeff{name}", f'\ufeff"{name}"'])
            same = compute.is_in(column.take(from_numbers(rows)), spellings)
            rows = rows[to_numbers(same, "bool")]
        if len(rows):
            raise FormatError(
                f"{self.place(int(numbers[rows[0]]))}: this repeats the header; {_ALL_IS_DATA}"
            )

    def place(self, number: int) -> str:
        """Where a row starts, for a message. As in Arrow, empty lines have no number."""
        rows = self._grammar.row.finditer(self.block.data.data)
        starts = (row.start() for row in rows if row[0].strip(b"\r\n"))
        offset = next(islice(starts, number, None), 0)
        return blocks.place(self.block.file, self.block.line_at(offset))

    @property
    def _grammar(self) -> _Grammar:
        return _grammar(self.header.delimiter, self.header.padded, self.quoting)


def _blank_rows(columns: list[pa.Array]) -> Array:
    if len(columns) == 1:
        return np.flatnonzero(to_numbers(columns[0].is_null(), "bool"))
    data, offsets = to_lists(columns[0])
    starts = offsets[:-1]
    firsts = data.take(starts, mode="clip") if len(data) else starts
    blank = np.flatnonzero((offsets[1:] == starts) | (firsts <= ord(" ")))
    for column in columns:
        if len(blank):
            cells = compute.ascii_trim_whitespace(column.take(from_numbers(blank)))
            blank = blank[np.diff(to_lists(cells)[1]) == 0]
    return blank


def rows_of(file: Location, options: TextOptions) -> Iterator[Rows]:
    """A file's rows. One that has a header gives at least one block, if only of a blank line."""
    if (header := header_of(file, options)) is None:
        return
    cutter, block = _Cutter(header, options.quotes), None
    size = min(max(blocks.BLOCK_BYTES, _COLUMN_BYTES * len(header.names)), 4 * blocks.BLOCK_BYTES)
    for block in blocks.blocks(file, options.encoding, cutter.cut, size, header.size):
        yield Rows(block, header, cutter.quoting is not False)
    if block is None:
        yield Rows(Block(file, None, 0, np.array([LF], np.uint8)), header, True)
    elif options.header_row is None:
        _refuse_totals(block, header.delimiter)


def _refuse_totals(last: Block, delimiter: str) -> None:
    """Raise if a file ends as a spreadsheet does, with sums that would pass for one more row."""
    tail = last.data[-4096:].tobytes()
    mark = re.escape(delimiter.encode())
    totals = rb'(?i)(?<![^\r\n])"?(grand )?totals?:?"? *%b[^a-z\r\n]*\s*\Z' % mark
    if (found := re.search(totals, tail)) and re.search(rb"\d", found[0]):
        line = last.line_at(len(last.data) - len(tail) + found.start())
        raise FormatError(
            f"{blocks.place(last.file, line)}: this looks like a row of totals; {_ALL_IS_DATA}"
        )


class _Cutter:
    """Finds the ends of rows.

    Attributes:
        quoting: whether quotes enclose cells. Many programs write tab-separated text with no
            quoting at all, so there it is None until the first quotes have shown which it is.
    """

    def __init__(self, header: Header, quotes: bool | None) -> None:
        self.header = header
        self.quoting = True if quotes is None and header.delimiter != "\t" else quotes
        self._borders = np.zeros(256, bool)
        self._borders[[ord(header.delimiter), _QUOTE, LF, CR]] = True

    def cut(self, block: Block, is_last: bool) -> int:
        """A `Cut`."""
        data = block.data
        end = blocks.last_line_end(data)
        if self.quoting is False or not len(
            quotes := np.flatnonzero(blocks.matches(data[:end], _QUOTE))
        ):
            return end
        opening, closing = quotes[::2], quotes[1::2]
        # Before the first byte comes the last, which ends a line.
        previous = data[:end].take(opening - 1)
        if self.header.padded:
            after_mark = data[:end].take(opening - 2) == ord(self.header.delimiter)
            previous[after_mark & (previous == ord(" "))] = LF
        neighbours = np.concatenate([previous, data.take(closing + 1)])
        if self._borders.take(neighbours).all() and not (is_last and len(quotes) % 2):
            while (before := int(np.searchsorted(quotes, end))) % 2:
                end = blocks.last_line_end(data[: quotes[before - 1]])
            if before and self.quoting is None:
                self._refuse_two_readings(block, quotes[:before])
                self.quoting = True
            return end
        if self.quoting is None:
            self.quoting = False
            return end
        return self._cut_by_grammar(block, is_last)

    def _refuse_two_readings(self, block: Block, quotes: Array) -> None:
        """Raise if quotes would join cells, though each line is a whole row without them."""
        text = block.data.tobytes()
        lines = filter(None, text[: text.find(b"\n", quotes[-1]) + 1 or None].splitlines())
        if {line.count(b"\t") for line in lines} != {len(self.header.names) - 1}:
            return
        for start, stop in quotes.reshape(-1, 2).tolist():
            if b"\t" in text[start:stop]:
                raise FormatError(
                    f"{blocks.place(block.file, block.line_at(start))}: this quote may be text, or "
                    "open a cell of several lines; say whether quotes enclose cells with quotes= "
                    "(--quotes or --no-quotes)"
                )

    def _cut_by_grammar(self, block: Block, is_last: bool) -> int:
        """The slower way, for quotes within a bare cell, as in `5" pipe`, and for faults."""
        grammar = _grammar(self.header.delimiter, self.header.padded, True)
        if (whole := grammar.rows.match(block.data.data)) and whole.end():
            return whole.end()
        if stray := grammar.text_after_quote.match(block.data.data):
            first, line = block.line_at(), block.line_at(stray.end() - 1)
            opened = f", in the row that starts on line {first}" * (line != first)
            raise CorruptError(
                f"{blocks.place(block.file, line)}: text follows a closing quote{opened}; within a "
                f"quoted cell, each quote must be written twice; {_AS_TEXT}"
            )
        if is_last:
            place = blocks.place(block.file, block.line_at())
            raise CorruptError(f"{place}: a quote is never closed; {_AS_TEXT}")
        return 0
