"""What a column holds: its Nones, its range, its rows' lengths and how often each value comes.

A summary takes in a chunk at a time and keeps only counts, so its memory does not grow with the
data. It stops counting values once there are too many different ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from colsnap.codecs.arrow import outward
from colsnap.codecs.arrow.flat_rows import is_string
from colsnap.codecs.arrow_arrays import NAT, from_numbers, to_numbers
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import NOT_NUMBERS, Column
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.index.picks import as_array
from colsnap.views.select import Select

QUANTILES = {"min": 0, "25%": 25, "50%": 50, "75%": 75, "99%": 99, "max": 100}
MAX_VALUES = 1000
SAMPLE_ROWS = 100_000

_LONGEST_VALUE = 200  # bytes of a string that may still name a class
_PIECE_ROWS = 1 << 20
_FIRST_LOOK = 1 << 12  # values, which mostly show at little cost that there are too many
_SAMPLE_BYTES = 1 << 24  # of all columns together
# A sample is some stretches of rows, each of which may open a shard or cost a request. So there are
# limits for one column and for all together.
_STRETCHES, _REMOTE_STRETCHES = (125, 1000), (16, 80)


class Counts:
    """How often each value comes."""

    def __init__(self) -> None:
        self.values: Any = ()
        self.times: Array = np.zeros(0, np.int64)

    def add(self, values: pa.Array) -> None:
        """Count some more, none of which is null."""
        found, times = compute.value_counts(values).flatten()
        merged = pa.concat_arrays([self.values, found]) if len(self.values) else found
        coded = merged.dictionary_encode()
        totals = np.zeros(len(coded.dictionary), np.int64)
        np.add.at(totals, to_numbers(coded.indices), np.append(self.times, to_numbers(times)))
        self.values, self.times = coded.dictionary, totals


class Summary:
    """One column's figures so far. The items of arrays and lists count as its values.

    Attributes:
        rows: how many have been looked at.
        nulls: rows that are None, or a lone NaT.
        not_finite: values that are NaN or infinite, which the range and the mean leave out.
        lengths: of the rows that are not None, unless the column's type settles them.
        counts: of the values; None if there are over `most_values`, or they are no classes.
    """

    def __init__(self, column: Column, most_values: int = MAX_VALUES) -> None:
        self.column, self.rows, self.nulls = column, 0, 0
        self.not_finite = {"NaN": 0, "infinite": 0}
        self.lengths = Counts()
        single = column.shape == () and not (column.is_json or column.media)
        countable = single or column.classes or column.dtype == "str"  # arrays of text are tags
        self.counts = Counts() if countable else None
        self._most_values = most_values + len(column.classes or ())
        self._ends: list[pa.Scalar] = []  # the least and the greatest
        self._mean, self._averaged = 0.0, 0

    def add(self, chunk: Chunk) -> None:
        """Take in some rows."""
        nulls, lengths, values = _parts(chunk)
        self.rows += chunk.count
        self.nulls += nulls
        if lengths is not None and self.column.dims[:1] in ((), (None,)):
            self.add_lengths(lengths)
        if values is not None and len(values := self._finite(values)):
            self._measure(values)
            self._count(values)

    def add_lengths(self, lengths: Array) -> None:
        """Take in the lengths of some rows."""
        self.lengths.add(from_numbers(np.ascontiguousarray(lengths, np.int64)))

    def _finite(self, values: pa.Array) -> pa.Array:
        values = values.drop_null() if values.null_count else values
        if not types.is_floating(values.type):
            return values
        finite = compute.is_finite(values)
        if not finite.false_count:
            return values
        self.not_finite["NaN"] += (nans := compute.is_nan(values).true_count)
        self.not_finite["infinite"] += finite.false_count - nans
        return values.filter(finite)

    def _measure(self, values: pa.Array) -> None:
        numbers = types.is_integer(values.type) or types.is_floating(values.type)
        if not (numbers or _is_quantity(values.type)):
            return
        earlier = [pa.repeat(end, 1) for end in self._ends]
        self._ends = list(compute.min_max(pa.chunked_array([values, *earlier])).values())
        if numbers and _time_dtype(self.column) is None:
            self._averaged += len(values)
            share = len(values) / self._averaged
            self._mean = self._mean * (1 - share) + compute.mean(values).as_py() * share

    def _count(self, values: pa.Array) -> None:
        if is_string(values.type) and self.counts is not None:
            longest = compute.max(compute.binary_length(values)).as_py()
            self.counts = self.counts if longest <= _LONGEST_VALUE else None
        for some in (values[:_FIRST_LOOK], values[_FIRST_LOOK:]):
            if self.counts is not None:
                self.counts.add(some)
                if len(self.counts.times) > self._most_values:
                    self.counts = None

    @property
    def unit(self) -> str:
        """What the lengths count."""
        strings = self.column.stored_as in ("bytes", "str")
        return "byte" if strings else "item"

    @property
    def range(self) -> tuple[Any, ...]:
        """The least and the greatest value, or nothing."""
        return tuple(map(self.plain, self._ends))

    @property
    def mean(self) -> float | None:
        """Of numbers that are no labels."""
        known = self._averaged and math.isfinite(self._mean) and not self.column.classes
        return self._mean if known else None

    def quantiles(self) -> dict[str, int]:
        """For each of `QUANTILES`, the least length that so many of the rows do not exceed."""
        if not len(self.lengths.times):
            return {}
        lengths = to_numbers(self.lengths.values)
        order = lengths.argsort()
        reached = self.lengths.times[order].cumsum()
        ranks = [-(-int(reached[-1]) * percent // 100) for percent in QUANTILES.values()]
        return dict(
            zip(QUANTILES, lengths[order[reached.searchsorted(ranks)]].tolist(), strict=True)
        )

    def total_length(self) -> int:
        """Of all rows."""
        lengths = to_numbers(self.lengths.values).tolist()
        return sum(map(int.__mul__, lengths, self.lengths.times.tolist()))

    def classes(self, most: int | None = None) -> list[tuple[Any, int]]:
        """The commonest values or class names, with their counts, unless they are quantities."""
        counts, names = self.counts, self.column.classes or ()
        if counts is None or not len(counts.times):
            return []
        if _is_quantity(counts.values.type) or _time_dtype(self.column) is not None:
            return []
        order = compute.sort_indices(counts.values)
        values, times = counts.values.take(order), counts.times[to_numbers(order)]
        ranked = (-times).argsort(kind="stable")[:most].tolist()
        found = {values[at].as_py(): times.item(at) for at in ranked}
        if len(found) == len(times):
            found |= {number: 0 for number in range(len(names)) if number not in found}
        named = [(names[v] if names and 0 <= v < len(names) else v, n) for v, n in found.items()]
        return named[:most]

    def plain(self, value: pa.Scalar) -> Any:
        """One of the values as a Python number, or as text for a time or a decimal."""
        if (dtype := _time_dtype(self.column)) is not None:
            return str(np.array(value.as_py()).view(dtype))
        if types.is_float32(value.type):
            return float(str(np.float32(value.as_py())))  # 0.1, and not 0.10000000149
        exact = types.is_decimal(value.type) or _is_time(value.type)
        return (value.cast(pa.string()) if exact else value).as_py()


def _is_time(kind: pa.DataType) -> bool:
    return bool(types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind))


def _is_quantity(kind: pa.DataType) -> bool:
    return types.is_floating(kind) or types.is_decimal(kind) or _is_time(kind)


def _time_dtype(column: Column) -> np.dtype[Any] | None:
    """NumPy's type for a column of times, which are measured as integers."""
    timed = column.kind != "arrow" and str(column.dtype).startswith(("datetime", "timedelta"))
    return np.dtype(column.dtype) if timed else None


def _parts(chunk: Chunk) -> tuple[int, Array | None, pa.Array | None]:
    """How many rows are None, and the others' lengths and values where they have such."""
    column, valid = chunk.column, chunk.valid
    if column.stored_as != "numbers":
        return _arrow_parts(outward.opened(outward.array_of(chunk), column), column)
    items, lengths = chunk.values, None
    if chunk.offsets is not None:
        lengths = np.diff(chunk.offsets) if chunk.shapes is None else chunk.shapes[:, 0]
    if nulls := 0 if valid is None else chunk.count - np.count_nonzero(valid):
        lengths = None if lengths is None else lengths[valid]
        if chunk.offsets is None:
            items = items.reshape(chunk.count, column.row_items)[valid].ravel()
    values = _comparable(items)
    if values is not None and not column.dims:
        nulls += values.null_count
    return int(nulls), lengths, values


def _comparable(items: Array) -> pa.Array | None:
    """Numbers in a type that pyarrow computes with."""
    if items.dtype.kind == "c":
        return None
    if items.dtype.kind in "mM":
        return from_numbers(ticks := items.view(np.int64), valid=ticks != NAT)
    if items.dtype == np.float16 or items.dtype.type.__module__ != "numpy":
        with np.errstate(invalid="ignore"):  # a signalling NaN
            items = items.astype(np.int8 if "int" in items.dtype.name else np.float32)
    return from_numbers(items, items.dtype.name)


def _unwrapped(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _unwrapped(array.storage)
    return _unwrapped(array.dictionary_decode()) if types.is_dictionary(array.type) else array


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _arrow_parts(rows: pa.Array, column: Column) -> tuple[int, Array | None, pa.Array | None]:
    count, rows = len(rows), _unwrapped(rows)
    rows = rows.drop_null() if rows.null_count else rows
    if column.is_json:
        rows = rows.filter(compute.invert(compute.match_like(rows, "null")))
    nulls, lengths = count - len(rows), None
    if column.stored_as in ("bytes", "str"):
        return nulls, to_numbers(compute.binary_length(rows)), rows
    if column.stored_as == "blob" and types.is_struct(rows.type):
        sparse = column.kind == "sparse"
        if column.kind == "ragged":
            lengths = to_numbers(compute.list_value_length(rows.field("row_splits_0"))) - 1
        else:
            shapes = rows.field("dense_shape" if sparse else "shape")
            lengths = to_numbers(compute.list_slice(shapes, 0, 1).flatten())
        rows = rows.field("values" if sparse else "data")
    elif types.is_map(rows.type):
        return nulls, np.diff(to_numbers(rows.offsets)), None
    elif _is_list(rows.type):
        lengths = to_numbers(compute.list_value_length(rows))
    while _is_list(rows.type):
        rows = _unwrapped(rows.flatten())
    if column.stored_as == "blob":
        if column.dtype in NOT_NUMBERS:
            return nulls, lengths, rows if column.dtype == "str" else None
        return nulls, lengths, _comparable(to_numbers(rows, column.dtype))
    if types.is_float16(rows.type):
        rows = rows.cast(pa.float32())
    elif types.is_decimal(rows.type) and rows.type.bit_width < 128:
        rows = rows.cast(pa.decimal128(rows.type.precision, rows.type.scale))
    kind = rows.type
    plain = types.is_integer(kind) or types.is_boolean(kind) or is_string(kind)
    return nulls, lengths, rows if plain or _is_quantity(kind) else None


def summarise(
    source: Source, names: Collection[str], advance: Callable[[int], object] = int
) -> dict[str, Summary]:
    """Some columns over all elements. `advance` hears of each number of rows that are done."""
    found = {name: Summary(column) for name, column in source.columns.items() if name in names}
    some = source.only(names)
    for start in range(0, source.count, _PIECE_ROWS):
        rows = range(start, min(start + _PIECE_ROWS, source.count))
        _feed(list(found.values()), some, [rows], advance)
    return found


def sampled(source: Source, name: str, among: int) -> Summary:
    """One of `among` columns, over evenly spread elements and with every value counted."""
    alone, summary = source.only([name]), Summary(source.columns[name], SAMPLE_ROWS)
    fitting = alone.step(_SAMPLE_BYTES // among)
    rows = SAMPLE_ROWS if _is_indexed(summary.column) else min(SAMPLE_ROWS, fitting)
    stretches = [range(source.count)]
    if rows < source.count:
        remote = any(origin.root.is_remote for origin in source.origins())
        own, shared = _REMOTE_STRETCHES if remote else _STRETCHES
        count = min(rows, own, max(1, shared // among))
        each = rows // count
        starts = (number * (source.count - each) // max(1, count - 1) for number in range(count))
        stretches = [range(start, start + each) for start in starts]
    _feed([summary], alone, stretches)
    return summary


def _feed(
    summaries: list[Summary],
    source: Source,
    stretches: list[range],
    advance: Callable[[int], object] = int,
) -> None:
    """Add some rows to the summary of each of a source's columns."""
    picks = stretches[0] if len(stretches) == 1 else np.concatenate(list(map(as_array, stretches)))
    piece, to_read = Select(source, picks), {}
    for name, summary in zip(source.columns, summaries, strict=True):
        if _is_indexed(summary.column):
            lengths = np.concatenate([source.lengths(name, stretch) for stretch in stretches])
            if summary.counts is None or lengths.max(initial=0) > _LONGEST_VALUE:
                # The index says all but whether an empty row is None, so no file or text is read.
                summary.add_lengths(filled := lengths[lengths > 0])
                summary.rows, summary.counts = summary.rows + len(filled), None
                if len(empty := np.flatnonzero(lengths == 0)):
                    _add_all([summary], Select(piece.only([name]), empty))
                continue
        to_read[name] = summary
    if to_read:
        _add_all(list(to_read.values()), piece.only(to_read), advance)
    else:
        advance(piece.count)


def _add_all(
    summaries: list[Summary], source: Source, advance: Callable[[int], object] = int
) -> None:
    for chunks in source.chunks(0, source.count):
        for summary, chunk in zip(summaries, chunks, strict=True):
            summary.add(chunk)
        advance(chunks[0].count)


def _is_indexed(column: Column) -> bool:
    return column.stored_as in ("bytes", "str") and not column.is_json
