"""The stable order of elements by some of their columns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from colsnap.codecs.aliases import ColumnNames
from colsnap.codecs.arrow import flat_rows
from colsnap.codecs.arrow_arrays import from_numbers, to_numbers, validity
from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.views import passes
from colsnap.views.by import By, Field


def order(source: Source, names: ColumnNames | None, descending: bool | Sequence[bool]) -> Array:
    """The indices of all elements, sorted as pyarrow does: NaN and then None come last."""
    by = By(source, names)
    downs = list(descending) if isinstance(descending, Sequence | np.ndarray) else None
    downs = [descending] * len(by.groups) if downs is None else downs  # type: ignore[list-item]
    if len(downs) != len(by.groups) or not all(down in (True, False) for down in downs):
        raise UsageError(
            f"descending must be a bool, or one for each of the {len(by.groups)} names in by; "
            f"found {descending!r:.80}"
        )
    for field, blank in zip(by.fields, by.blank(), strict=True):
        column = field.column
        is_list = blank.type.num_fields and not types.is_struct(blank.type)
        if (
            is_list
            or column.is_json
            or column.stored_as == "blob"
            or column.dims
            or column.item_dtype.kind == "c"
        ):
            raise UsageError(f"cannot sort by {field}, since {column} has no order")
    if not source.count:
        return np.empty(0, np.int64)
    pieces = [
        list(map(_ordered, by.fields, by.arrays(b))) for b in passes.batches(by.source, by.schema)
    ]
    columns = {str(at): _column(arrays) for at, arrays in enumerate(zip(*pieces, strict=True))}
    ways = [
        "descending" if down else "ascending"
        for down, group in zip(downs, by.groups, strict=True)
        for _ in group
    ]
    with passes.explained(f"cannot sort by {names!r:.200}"):
        indices = compute.sort_indices(pa.table(columns), list(zip(columns, ways, strict=True)))
    return to_numbers(indices, "uint64").view(np.int64)


def _ordered(field: Field, array: pa.Array) -> pa.Array:
    """pyarrow has no order for float16, and would sort the likes of bfloat16 by their bytes."""
    if field.column.stored_as == "numbers" and types.is_fixed_size_binary(array.type):
        numbers = to_numbers(array, field.column.dtype).astype(np.float32)
        return from_numbers(numbers, "float32", validity(array))
    return array.cast(pa.float32()) if types.is_float16(array.type) else array


def _column(arrays: Sequence[pa.Array]) -> pa.Array | pa.ChunkedArray:
    """One array sorts quicker than several, but text is better left in its files."""
    column = pa.chunked_array(arrays)
    in_place = len(arrays) == 1 or flat_rows.is_string(column.type)
    return column if in_place else column.combine_chunks()
