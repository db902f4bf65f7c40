"""How large the values are that a reader gave. Text counts one for each character."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np

from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Variant


def size_of_rows(rows: list[Any], column: Column) -> int:
    """The size of a batch that is a list, without a call for each row wherever that can be."""
    if column.optional:
        rows = [row for row in rows if row is not None]
    if column.form in ("bytes", "str"):
        return sum(map(len, rows))
    if column.form == "numbers" and column.row_items is not None:
        return len(rows) * column.row_items * column.item_dtype.itemsize
    if column.form == "numbers" and len(column.dims) == 1:
        return sum(map(len, rows)) * column.item_dtype.itemsize
    if column.form in ("arrow", "untyped") or column.dtype == "variant":
        return sum(map(_value_bytes, rows))
    size = 0
    if column.kind == "sparse":
        size = sum([row.indices.nbytes + row.dense_shape.nbytes for row in rows])
        rows = [row.values for row in rows]
    for _ in range(column.ragged_rank):
        size += sum([row.row_splits.nbytes for row in rows])
        rows = [row.values for row in rows]
    if column.dtype not in ("bytes", "str"):
        return size + sum([row.nbytes for row in rows])
    lists = (row.ravel().tolist() if type(row) is np.ndarray else [row] for row in rows)
    return size + sum(map(len, chain.from_iterable(lists)))


def _value_bytes(value: Any) -> int:
    if isinstance(value, (bytes, str)):
        return len(value)
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_value_bytes, value.values() if isinstance(value, dict) else value))
    return 0 if value is None else len(value.proto) if type(value) is Variant else 8
