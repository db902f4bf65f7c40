"""Tells from a CSV file's first lines what separates its cells, and where its table starts."""

from __future__ import annotations

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from colsnap.engine.storage import Location
from colsnap.errors import FormatError
from colsnap.formats.base.foreign import TextOptions
from colsnap.formats.text import blocks
from colsnap.formats.text.csv_cells import MISSING

_DELIMITERS = "\t,;|"
_SAMPLE_ROWS = 50
_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?\d[\d.,/:-]*([eE][-+]?\d+)?")  # or a date
_YEAR = re.compile(r"(1[89]|20)\d\d")
_HEADER_ROW = "header_row= (--header-row)"


class Header(NamedTuple):
    """How a file lays out its table.

    Attributes:
        names: one for each cell of a row, which is empty if the header gives none.
        size: how many bytes come before the first row of data.
        padded: whether a space follows each delimiter.
    """

    delimiter: str
    names: list[str]
    size: int
    padded: bool


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    filled: int


class _Table(NamedTuple):
    """The first rows, as one delimiter splits them, and which of them would be the header."""

    delimiter: str
    rows: list[_Row]
    start: int

    @property
    def body(self) -> list[list[str]]:
        return [row.cells for row in self.rows[self.start + 1 :] if row.filled]

    @property
    def fit(self) -> float:
        """The share of the rows that have a cell for each name. Below 0 for a single column."""
        if (width := len(self.rows[self.start].cells)) < 2:
            return -1
        fitting = [len(row) == width or row[width:] == [""] for row in self.body]
        return sum(fitting) / len(fitting) if fitting else self.start == 0


def header_of(file: Location, options: TextOptions) -> Header | None:
    """None for a file of blank lines at most."""
    block = blocks.first_block(file, options.encoding)
    block.check()
    lines = block.data.tobytes().splitlines(keepends=True)
    if not any(map(bytes.strip, lines)):
        return None
    said = re.fullmatch(rb'"?sep=([^\r\n"])"?\s*', lines[0])  # which is how Excel is told
    delimiters = options.delimiter or (said and said[1].decode()) or _DELIMITERS
    if options.decimal == "," and len(delimiters) > 1 and b"," not in lines[0]:
        delimiters = delimiters.replace(",", "")
    first = options.header_row or 1 + bool(said)
    if not any(map(bytes.strip, lines[first - 1 : first if options.header_row else None])):
        raise FormatError(f"{blocks.place(file, first)}: there is no header on this line")
    tables = [_table(lines, first, mark, options) for mark in delimiters]
    table = _best(file, [table for table in tables if table.rows])
    head = table.rows[table.start]
    names, size = head.cells, sum(map(len, lines[: head.last_line]))
    if options.header_row == 0:
        names, size = [f"column_{at + 1}" for at in range(len(names))], len(lines[0]) * bool(said)
    elif options.header_row is None:
        _check_start(file, table)
    if table.body and all(row[len(names) :] == [""] for row in table.body):
        names = [*names, ""]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise FormatError(
            f"{blocks.place(file, head.line)}: several columns are named {twice[0]!r}; rename "
            f"them, or if this is not the header, give its line as {_HEADER_ROW}"
        )
    text, mark = lines[head.line - 1], table.delimiter.encode()
    padded = len(head.cells) > 1 and mark != b" " and text.count(mark) == text.count(mark + b" ")
    return Header(table.delimiter, names, size, padded)


def _table(lines: list[bytes], first: int, delimiter: str, options: TextOptions) -> _Table:
    text = map(bytes.decode, lines[first - 1 :])
    spaced = delimiter not in " \t"
    quote = None if options.quotes is False else '"'
    reader = csv.reader(
        text, delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True
    )
    rows: list[_Row] = []
    with suppress(csv.Error):  # the sample ends at a cell that is cut off, malformed or very long
        for cells in islice(reader, _SAMPLE_ROWS):
            line, cells = rows[-1].last_line + 1 if rows else first, list(map(str.strip, cells))
            rows.append(_Row(line, first - 1 + reader.line_num, cells, sum(map(bool, cells))))
    rows = rows[len(list(takewhile(lambda row: not row.filled, rows))) :]
    table, start = _Table(delimiter, rows, 0), 0
    if not rows or options.header_row is not None:
        return table
    # A title has one cell, unless an empty row sets it off from a fuller one.
    for at, row in enumerate(rows[:_TITLE_ROWS]):
        above = rows[start]
        is_title = above.filled == 1 and above.cells[0] and row.filled > 1
        set_off = at and not rows[at - 1].filled and row.filled > max(r.filled for r in rows[:at])
        if is_title or (set_off and not _could_be_data(row, rows[:at])):
            start = at
    below = table._replace(start=start)
    return below if below.fit > 0.5 else table


def _could_be_data(row: _Row, above: list[_Row]) -> bool:
    """Whether this goes on with a table above it, whose header leaves a column unnamed."""
    header, *others = (line for line in above if line.filled)
    return not others and len(row.cells) == len(header.cells) and 2 * header.filled >= row.filled


def _best(file: Location, tables: list[_Table]) -> _Table:
    if not tables:
        raise FormatError(f"{blocks.place(file, 1)}: there is no header of names")
    tables.sort(key=lambda table: (-table.fit, table.rows[table.start].line))
    tabs = [table for table in tables if table.delimiter == "\t"]
    if tabs and blocks.suffix_of(file) == ".tsv" and (tabs[0].fit >= 0 or tables[0].fit < 1):
        return tabs[0]
    best = tables[0]
    if best.fit < 0:  # one column, in which a comma still calls for quotes
        wanted = "\t" if blocks.suffix_of(file) == ".tsv" else ","
        return next((table for table in tables if table.delimiter == wanted), best)
    line = best.rows[best.start].line
    ties = {t.delimiter for t in tables if (t.fit, t.rows[t.start].line) == (best.fit, line)}
    if ties >= {",", ";"} and "\t" not in ties:
        raise FormatError(
            f"{blocks.place(file, line)}: both ',' and ';' split the rows evenly; choose one with "
            "delimiter= (--delimiter)"
        )
    return best


def _check_start(file: Location, table: _Table) -> None:
    """Raise if the row that would be the header may be data, or data may be more of the header."""
    head, body = table.rows[table.start], table.body
    place, first = blocks.place(file, head.line), table.rows[0].line
    whole = [row for row in body if len(row) >= len(head.cells)]
    numeric = [
        at
        for at in range(len(head.cells))
        if (cells := [row[at] for row in whole[1:] or whole if row[at]])
        and all(map(_NUMBER.fullmatch, cells))
    ]
    numbered = [head.cells[at] for at in numeric if _NUMBER.fullmatch(head.cells[at])]
    labels = len(numbered) > 1 and (
        all(map(_YEAR.fullmatch, numbered)) or numbered == list(map(str, range(len(numbered))))
    )
    unnamed = sum(not head.cells[at] for at in numeric)
    if numbered and len(numbered) + unnamed == len(numeric) and not labels and numbered != ["0"]:
        raise FormatError(
            f"{place}: {numbered[0]!r} looks like data, not like a column's name; give the "
            f"header's line as {_HEADER_ROW}, which is 0 if there is no header"
        )
    set_off = table.start and not table.rows[table.start - 1].filled
    table_above = sum(row.filled > 1 for row in table.rows[: table.start]) > 1
    title = table.rows[0].cells
    one_word = len(title) == 1 and " " not in title[0]  # like the name of a single column
    only_header = numeric or (head.filled > 2 and not one_word)
    if table_above or (table.start and not (set_off or only_header)):
        raise FormatError(
            f"{place}: this may be the header, or line {first} may be; give the header's line as "
            f"{_HEADER_ROW}"
        )
    below = {whole[0][at] for at in numeric}.difference(MISSING)
    words_below = len(whole) > 2 and below and not re.search(r"\d", "".join(below))
    # A comment or a title splits as a header does, if it happens to have as many commas.
    comment = head.cells[0].startswith("# ") and len(whole) > 1 and (words_below or not numeric)
    if comment or (words_below and (len(numeric) > 1 or len(head.cells) == 2)):
        line = next(row.line for row in table.rows if row.cells is whole[0])
        raise FormatError(
            f"{blocks.place(file, line)}: this may be the header, or more of it, such as its "
            f"units; give the line of the names as {_HEADER_ROW}, and all below it is data"
        )
