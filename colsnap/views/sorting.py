"""The stable order of elements by some of their columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from colsnap.codecs import json_text
from colsnap.codecs.aliases import ColumnNames
from colsnap.codecs.arrow import flat_rows
from colsnap.codecs.arrow_arrays import from_numbers, to_numbers, validity
from colsnap.codecs.arrow_types import dtype_of
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.index.ranking import stable_order
from colsnap.views import passes
from colsnap.views.by import By, Field

_COUNTED = 4096  # pyarrow sorts integers in so small a range by counting them


def order(source: Source, names: ColumnNames | None, descending: bool | Sequence[bool]) -> Array:
    """The indices of all elements, sorted as pyarrow does: NaN and then None come last."""
    by = By(source, names)
    downs = _directions(by, descending)
    for field, blank in zip(by.fields, by.blank(), strict=True):
        if not (_is_in_json(field) or _has_order(field.column, blank.type)):
            raise UsageError(f"cannot sort by {field}, since {field.column} has no order")
    if not source.count:
        return np.empty(0, np.int64)
    batches = passes.batches(by.source, by.schema)
    pieces = zip(*map(by.arrays, batches), strict=True)
    columns = {str(at): _column(by.fields[at], arrays) for at, arrays in enumerate(pieces)}
    if len(columns) == 1 and (found := _of_numbers(columns["0"], downs[0])) is not None:
        return found
    ways = [(str(at), "descending" if down else "ascending") for at, down in enumerate(downs)]
    with passes.explained(f"cannot sort by {names!r:.200}"):
        return to_numbers(compute.sort_indices(pa.table(columns), ways), "uint64").view(np.int64)


def _directions(by: By, descending: Any) -> list[bool]:
    """Whether each field descends."""
    is_many = isinstance(descending, list | tuple | np.ndarray)
    downs = list(descending) if is_many else [descending] * len(by.groups)
    if len(downs) != len(by.groups) or not all(down in (True, False) for down in downs):
        raise UsageError(
            f"descending must be a bool, or one for each of the {len(by.groups)} names in by; "
            f"found {descending!r:.80}"
        )
    return [bool(down) for down, group in zip(downs, by.groups, strict=True) for _ in group]


def _has_order(column: Column, type: pa.DataType) -> bool:
    if type.num_fields:
        return column.stored_as == "arrow" and types.is_struct(type)
    return not (column.is_json or column.stored_as == "blob" or column.item_dtype.kind == "c")


def _of_numbers(array: pa.Array, descending: bool) -> Array | None:
    """The same order, ten or more times quicker than pyarrow gives it. None for other columns."""
    if not (types.is_floating(array.type) or types.is_integer(array.type)):
        return None
    valid, numbers = validity(array), to_numbers(array.drop_null(), dtype_of(array.type) or "")
    if not len(numbers) or (
        types.is_integer(array.type) and int(numbers.max()) - int(numbers.min()) <= _COUNTED
    ):
        return None
    found = stable_order(numbers, descending)
    return found if valid is None else np.append(valid.nonzero()[0][found], (~valid).nonzero()[0])


def _ordered(field: Field, array: pa.Array) -> pa.Array:
    """pyarrow has no order for float16, and would sort the likes of bfloat16 by their bytes."""
    if field.column.stored_as == "numbers" and types.is_fixed_size_binary(array.type):
        numbers = to_numbers(array, field.column.dtype).astype(np.float32)
        return from_numbers(numbers, "float32", validity(array))
    return array.cast(pa.float32()) if types.is_float16(array.type) else array


def _is_in_json(field: Field) -> bool:
    return field.column.is_json and bool(field.path)


def _typed(field: Field, texts: Sequence[pa.Array]) -> pa.Array:
    """The values under a key of JSON, which have an order if they are of one simple kind."""
    values = json_text.decode_all([text for array in texts for text in array.to_pylist()])
    kinds = {float if type(value) is int else type(value) for value in values} - {type(None)}
    if len(kinds) <= 1 and kinds <= {float, str, bool}:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):  # no Arrow type holds them
            return pa.array(values)
    raise UsageError(f"cannot sort by {field}: its values must be all numbers, text or bools")


def _column(field: Field, arrays: Sequence[pa.Array]) -> pa.Array | pa.ChunkedArray:
    """One array sorts quicker than several, but text is better left in its files."""
    arrays = [_typed(field, arrays)] if _is_in_json(field) else [_ordered(field, a) for a in arrays]
    if len(arrays) == 1:
        return arrays[0]
    column = pa.chunked_array(arrays)
    return column if flat_rows.is_string(column.type) else column.combine_chunks()
