"""Writes JSON Lines. A column goes out with every value intact, or is refused."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import types

from colsnap.codecs import arrow_arrays, nest
from colsnap.codecs.chunk import Chunk, split
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows
from colsnap.codecs.tensors import Ragged
from colsnap.engine.read.source import Source
from colsnap.formats.base.target import Settings, Target, encoded, part_names, refusal

_SUFFIXES = {None: ".jsonl", "gzip": ".jsonl.gz", "zstd": ".jsonl.zst"}
_PLAIN_TYPES = (
    *(types.is_null, types.is_boolean, types.is_integer, types.is_floating),
    *(types.is_string, types.is_large_string, types.is_date, types.is_time, types.is_timestamp),
    *(types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_struct),
)


def target(source: Source, settings: Settings) -> Target:
    """A line for each element: an object, unless the element is a tuple or a single leaf."""
    columns = nest.flatten(source.spec)
    for name, column in columns.items():
        if not _has_json(column):
            raise refusal(
                name,
                f"JSON has no form for {column}; export as Parquet, or leave the column out "
                "with open(columns=)",
            )
    build, write = nest.builder(_with_objects(source.spec)), msgspec.json.Encoder().encode_lines

    def encode(chunks: list[Chunk]) -> bytes:
        return write(list(map(build, zip(*map(_values, chunks), strict=True))))

    names = part_names(settings.shards, _SUFFIXES[settings.compression])
    return Target(encoded(source, encode, settings.compression), names)


def _has_json(column: Column) -> bool:
    if column.kind == "arrow":
        return all(any(is_a(type) for is_a in _PLAIN_TYPES) for type in _within(column.dtype))
    if column.dtype in (None, "str", "json"):
        return column.kind != "sparse"
    words = ("bool", "int", "float", "datetime")
    return column.kind != "sparse" and any(word in column.dtype for word in words)


def _within(type: pa.DataType) -> Iterator[pa.DataType]:
    yield type
    for at in range(type.num_fields):
        yield from _within(type.field(at).type)


def _with_objects(spec: Any) -> Any:
    """The spec with a dict for each namedtuple, so that its names go out."""
    if (children := nest.children(spec)) is None:
        return spec
    found = {key: _with_objects(child) for key, child in children.items()}
    return tuple(found.values()) if type(spec) is tuple else found


def _values(chunk: Chunk) -> list[Any]:
    """The rows as values that msgspec writes exactly."""
    column = chunk.column
    if column.is_json:
        assert chunk.offsets is not None
        # A line end can only be space between the parts of a value.
        text = chunk.values.tobytes().replace(b"\n", b" ").replace(b"\r", b" ")
        return [msgspec.Raw(row) if row else None for row in split(text, chunk.offsets)]
    values = _listed(rows.decode(chunk))
    if column.kind == "arrow":
        arrays = getattr(chunk.values, "chunks", [chunk.values])
        usual = all(_is_usual(part) for array in arrays for part in arrow_arrays.parts(array))
    elif "float" in str(column.dtype):
        usual = column.stored_as == "numbers" and bool(np.isfinite(chunk.values).all())
    else:
        usual = True
    if usual:
        return list(values)
    # msgspec would write NaN and the infinities as null.
    return [msgspec.Raw(_dumps(value).encode()) for value in values]


def _is_usual(array: pa.Array) -> bool:
    if types.is_floating(array.type):
        numbers = arrow_arrays.to_numbers(array.drop_null(), f"float{array.type.bit_width}")
        return bool(np.isfinite(numbers).all())
    return not types.is_temporal(array.type)


def _isoformat(value: datetime.date | datetime.time) -> str:
    return value.isoformat()


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_isoformat).encode


def _listed(value: Any) -> Any:
    """Arrays as lists of Python's own values, and NumPy's times as ISO 8601."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "M":
            texts = np.asarray(value).astype(str).astype(object)
            texts[np.isnat(value)] = None
            return texts.tolist()
        return value.tolist()
    if isinstance(value, Ragged):
        return split(_listed(value.values), value.row_splits)
    if isinstance(value, list) and not set(map(type, value)) <= {str, dict, list, type(None)}:
        return list(map(_listed, value))
    return value
