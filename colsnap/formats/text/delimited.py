"""CSV and TSV. `csv_header` finds the table, `csv_rows` its cells, `csv_cells` their types."""

from __future__ import annotations

import datetime
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from colsnap.codecs import json_text, nest
from colsnap.codecs.aliases import Batch
from colsnap.codecs.arrow_arrays import build, to_lists
from colsnap.codecs.chunk import Chunk, split
from colsnap.codecs.column import NONE, Column, cached_column
from colsnap.codecs.forms.stage import Misfit, encode_rows
from colsnap.codecs.tensors import Array
from colsnap.engine.storage import Location
from colsnap.errors import Error, FormatError, SpecError, UsageError
from colsnap.formats.base.foreign import Foreign, Request, TextOptions
from colsnap.formats.text import blocks, csv_cells
from colsnap.formats.text.csv_cells import RIVALS, Cells, Reader, Readings
from colsnap.formats.text.csv_rows import Rows, rows_of
from colsnap.formats.text.guessing import Parser, open_text
from colsnap.formats.text.seen import Seen
from colsnap.lazy import cached_property

_NUMBERS = ("point", "comma")
_ZONED = pa.timestamp("us", "UTC")


class _Known(NamedTuple):
    """The readings of each column, and whether semicolons hint at a decimal comma."""

    columns: dict[str, Readings]
    semicolons: bool


class _Choice(NamedTuple):
    """The reading that a column takes, and the dtype that this gives."""

    reading: str
    dtype: str
    zoned: bool = False


_TEXT, _IN_DOUBT = _Choice("", "str"), _Choice("in doubt", "")
_Refuse: TypeAlias = Callable[[int], SpecError]


def recognises(file: Location, head: bytes) -> bool:
    """Only by its name, since prose has commas too."""
    return blocks.suffix_of(file) in (".csv", ".tsv")


def read(request: Request) -> Foreign:
    """A dict for each row. Files may differ in their columns, and in how they are written."""
    options = _checked(request.text)
    if request.format == "tsv" and options.delimiter is None:
        options = options._replace(delimiter="\t")
    spec = request.spec
    if spec is not None and not (
        isinstance(spec, dict) and all(isinstance(leaf, Column) for leaf in spec.values())
    ):
        raise SpecError(f"the spec for CSV is a dict of columns by name, found {spec!r:.200}")
    return open_text("CSV", _Csv, replace(request, text=options))


def _checked(options: TextOptions) -> TextOptions:
    if options.delimiter in ("\\t", "tab"):  # a tab is hard to type in a shell
        options = options._replace(delimiter="\t")
    mark, row = options.delimiter, options.header_row
    if mark is not None and not (
        isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'
    ):
        raise UsageError(f"delimiter must be one ASCII character such as ';', found {mark!r}")
    if options.decimal not in (None, ".", ","):
        raise UsageError(f"decimal must be '.' or ',', found {options.decimal!r}")
    if not isinstance(options.quotes, bool | None):
        raise UsageError(f"quotes must be True or False, found {options.quotes!r}")
    if row is not None and (type(row) is not int or row < 0):
        raise UsageError(f"header_row must be a line's number from 1, or 0 for none; found {row!r}")
    if (format := options.date_format) is not None:
        try:
            sample = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC)
            usable = datetime.datetime.strptime(sample.strftime(format), format).year == 2001
        except Exception:  # strptime raises several kinds, and `re.error` too
            usable = False
        if not usable:
            raise UsageError(f"date_format must be such as '%d/%m/%Y', found {format!r}")
    return options


class _Csv(Parser[Rows, _Known]):
    def pieces(self, file: Location) -> Iterator[Rows]:
        return rows_of(file, self.options)

    def parse(self, piece: Rows, known: _Known | None) -> tuple[_Known, Iterator[Batch]]:
        columns, numbers = self._columns(piece)
        readings = {} if known is None else dict(known.columns)
        parsed: dict[str, tuple[Cells, dict[str, Array]]] = {}

        def refusal(name: str, row: int) -> SpecError:
            found = repr(columns[name][row].as_py()) if name in columns else "no such column"
            return SpecError(
                f"{piece.place(int(numbers[row]))}, column {name!r}: expected "
                f"{self._wanted[name]}, found {found:.80}"
            )

        for name, column in columns.items():
            before, readers = readings.get(name), self._readers(name)
            if before == {} or not readers:
                readings[name] = {}
                continue
            cells = csv_cells.cells_of(column)
            readings[name], values = csv_cells.read(cells.filled, before, readers)
            parsed[name] = cells, values
            if readings[name] == {} and self.spec is not None:
                raise refusal(name, _first(column, before, readers, lambda left: left == {}))
        semicolons = piece.header.delimiter == ";" or bool(known and known.semicolons)
        found = _Known(readings, semicolons)

        def batches() -> Iterator[Batch]:
            choices, count = self._choices(found), len(numbers)
            chunks = {
                name: _chunk(columns.get(name), parsed.get(name), choice, count)
                for name, choice in choices.items()
            }
            yield (
                chunks
                if self.spec is None
                else {
                    name: _fitted(chunks.get(name), column, count, partial(refusal, name))
                    for name, column in self._wanted.items()
                }
            )

        return found, batches()

    @cached_property
    def _wanted(self) -> dict[str, Column]:
        return nest.children(self.spec) or {}

    def _columns(self, piece: Rows) -> tuple[dict[str, pa.Array], Array]:
        """The wanted columns by name. One with neither a name nor a value is none."""
        columns, numbers = piece.columns()
        if self.options.header_row is None:
            piece.refuse_repeated_header(columns, numbers)
        names, found = piece.header.names, {}
        taken = set(names)
        for at, (name, column) in enumerate(zip(names, columns, strict=True), 1):
            if not name and to_lists(column)[0].tobytes().strip():
                name = f"column_{at}"
                while name in taken:
                    name += "_"
            if name:
                found[name] = column
        if self.spec is None and self.columns is None:
            return found, numbers
        wanted = self._wanted or self._asked
        return {name: column for name, column in found.items() if name in wanted}, numbers

    @cached_property
    def _asked(self) -> list[str]:
        return [str(name[0] if isinstance(name, tuple) else name) for name in self.columns or ()]

    def _readers(self, name: str) -> dict[str, Reader]:
        """The readings that a column starts with."""
        if (column := self._wanted.get(name)) is None:
            return {} if name in self.stay_text else self._every_reader
        if not _is_scalar(column):
            return {}
        readers = csv_cells.readers(self.options.decimal, self.options.date_format, codes=False)
        if column.kind == "arrow" or column.item_dtype.kind == "M":
            return {k: reader for k, reader in readers.items() if k not in ("bool", *_NUMBERS)}
        allowed = ("bool", *_NUMBERS) if column.dtype == "bool" else _NUMBERS
        return {k: reader for k, reader in readers.items() if k in allowed}

    @cached_property
    def _every_reader(self) -> dict[str, Reader]:
        return csv_cells.readers(self.options.decimal, self.options.date_format)

    def _choices(self, known: _Known) -> dict[str, _Choice]:
        """How each column is read. `1.234` is in doubt only where commas may be decimal marks."""
        proven = {
            next(iter(readings))
            for readings in known.columns.values()
            if readings and len(readings) == 1 and Seen.DIFFERS in next(iter(readings.values()))
        }
        points = "comma" not in proven and ("point" in proven or not known.semicolons)
        return {name: _choice(readings, points) for name, readings in known.columns.items()}

    def join(self, first: _Known, second: _Known) -> _Known:
        columns = {
            name: csv_cells.join(first.columns.get(name), second.columns.get(name))
            for name in first.columns | second.columns
        }
        return _Known(columns, first.semicolons or second.semicolons)

    def suits(self, before: _Known, after: _Known) -> bool:
        return self._choices(before) == self._choices(after)

    def doubt(self, known: _Known) -> Callable[[Sequence[Location]], Error] | None:
        needed = [*self._asked, *(k for k, column in self._wanted.items() if not column.optional)]
        if absent := [name for name in needed if name not in known.columns]:
            return partial(self._no_such_column, absent[0])
        unsure = (name for name, choice in self._choices(known).items() if choice == _IN_DOUBT)
        name = next(unsure, None)
        return None if name is None else partial(self._ambiguity, name, known.columns[name] or {})

    def _no_such_column(self, name: str, files: Sequence[Location]) -> Error:
        first = next(piece for file in files for piece in self.pieces(file))
        names = first.header.names[:50]
        return UsageError(f"there is no column {name!r}; those of {first.block.file} are {names}")

    def _ambiguity(self, name: str, left: dict[str, Seen], files: Sequence[Location]) -> Error:
        """The error for a column in doubt, which shows the first cell that is."""
        reading = next(iter(left))
        readers = {reading: self._readers(name)[reading]}

        def differs(readings: Readings) -> bool:
            return any(Seen.DIFFERS in seen for seen in (readings or {}).values())

        cure = (
            "say which mark is the decimal one with decimal= (--decimal), '.' or ','"
            if reading in _NUMBERS
            else "spell the dates out with date_format= (--date-format), such as '%d/%m/%Y' or "
            "'%m/%d/%y'"
        )
        for piece in (piece for file in files for piece in self.pieces(file)):
            columns, numbers = self._columns(piece)
            if name in columns and (row := _first(columns[name], None, readers, differs)) >= 0:
                return FormatError(
                    f"{piece.place(int(numbers[row]))}, column {name!r}: "
                    f"{columns[name][row].as_py()!r} can be read in more than one way, and no "
                    f"other value settles it; {cure}"
                )
        return FormatError(f"{files[0]} changed while it was read")


def _is_scalar(column: Column) -> bool:
    """Whether a spec's column is one of those that have readings."""
    if column.kind == "arrow":
        return bool(column.dtype == _ZONED)
    return column.stored_as == "numbers" and column.shape == () and not column.classes


def _choice(readings: Readings, points: bool) -> _Choice:
    if not readings:
        return _TEXT
    reading, seen = next(iter(readings.items()))
    contested = RIVALS.get(reading) in readings or reading == "short year"
    presumed = reading == "point" and points and Seen.COMMA not in seen
    if Seen.DIFFERS in seen and contested and not presumed:
        return _IN_DOUBT
    return _Choice(reading, str(csv_cells.dtype_of(seen)), Seen.ZONE in seen)


def _first(
    column: pa.Array, known: Readings, readers: dict[str, Reader], test: Callable[[Readings], bool]
) -> int:
    """The first row after which the readings that are left pass a test, or -1."""

    def passes(row: int) -> bool:
        return test(csv_cells.read(csv_cells.cells_of(column[: row + 1]).filled, known, readers)[0])

    return bisect_left(range(len(column)), True, key=passes) if passes(len(column)) else -1


def _chunk(
    column: pa.Array | None,
    parsed: tuple[Cells, dict[str, Array]] | None,
    choice: _Choice,
    count: int,
) -> Chunk:
    """A column as its choice reads it. One that the file lacks is all None."""
    if column is None:
        return Chunk(NONE, count, np.empty(0, np.uint8), valid=np.zeros(count, bool))
    if choice == _TEXT or parsed is None:
        return Chunk(cached_column("str"), count, *to_lists(column), owned=True)
    cells, values = parsed
    found = values.get(choice.reading, np.empty(0, choice.dtype)).astype(choice.dtype, copy=False)
    chunk = Chunk(cached_column(choice.dtype), len(found), found, owned=True).spread(cells.valid)
    if not choice.zoned:
        return chunk
    times = build(_ZONED, count, chunk.valid, chunk.values)
    return Chunk(
        Column(times.type, optional=chunk.column.optional), count, times, valid=chunk.valid
    )


def _fitted(chunk: Chunk | None, column: Column, count: int, refusal: _Refuse) -> Chunk:
    """A chunk of text, numbers or dates as the column that the user's spec asks for."""
    rows: list[object] = [None] * count
    if chunk is None or chunk.column == NONE:
        pass
    elif chunk.column.dtype == "str" and column.dtype in ("str", "bytes") and column.shape == ():
        return replace(chunk, column=column)
    elif chunk.column.dtype != "str":
        return _cast(chunk, column, refusal)
    elif not _is_scalar(column):  # the names of classes, or else JSON
        assert chunk.offsets is not None
        classes = {name.encode(): at for at, name in enumerate(column.classes or ())}
        for row, text in enumerate(split(chunk.values.tobytes(), chunk.offsets)):
            try:
                rows[row] = classes[text] if text in classes else json_text.decode(text or b"null")
            except ValueError:
                raise refusal(row) from None
    try:
        return encode_rows(rows, column)
    except Misfit as misfit:
        raise refusal(misfit.row) from None


def _cast(chunk: Chunk, column: Column, refusal: _Refuse) -> Chunk:
    """Numbers or dates in another dtype. Only a float may be rounded."""
    own = chunk.values
    if chunk.valid is not None and not column.optional:
        raise refusal(int(chunk.valid.argmin()))
    if "arrow" in (chunk.column.kind, column.kind):
        if chunk.column.kind != column.kind:  # one has a zone, and the other none
            raise refusal(0)
        return chunk
    with np.errstate(all="ignore"):
        values = own.astype(column.item_dtype)
        wrong = values.astype(own.dtype) != own
        if "float" in column.dtype and own.dtype.kind == "f":
            wrong = np.isfinite(values) != np.isfinite(own)
        elif own.dtype.kind in "iuf":
            wrong |= (values < 0) != (own < 0)
    if wrong.any():
        raise refusal(int(wrong.argmax()))
    return replace(chunk, column=column, values=values)
