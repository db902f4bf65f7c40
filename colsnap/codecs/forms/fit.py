"""Fits a leaf of a batch, in any form that `write_batch` takes, to a column."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from colsnap.codecs import values
from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column, cached_column
from colsnap.codecs.forms import meaning, rows
from colsnap.codecs.forms.stage import Misfit, encode_rows
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError


def widened(name: str, column: Column, found: Column | str, element: int, enforced: bool) -> Column:
    """`column`, made wide enough for what `element` holds. Raises where that is not allowed."""
    wider = None if isinstance(found, str) else column.join(found, element)
    if wider is None or wider == column or enforced:
        raise _refusal(name, column, found, element, enforced)
    return wider


def _refusal(
    name: str, column: Column, found: Column | str, element: int, enforced: bool
) -> SpecError:
    where = f"element {element}, column {name!r}" if name else f"element {element}"
    expected = "" if column.dtype is None and not enforced else f"expected {column}, "
    way_out = "" if enforced or isinstance(found, str) else column.way_out(found)
    return SpecError(f"{where}: {expected}found {found}{way_out}")


def fit(name: str, leaf: ColumnBatch | Chunk, column: Column, first: int, enforced: bool) -> Chunk:
    """The rows in `leaf`, numbered from `first`, as a chunk of `column` or of a wider one.

    The chunk may share memory with an array or a chunk that it was given.
    """
    if isinstance(leaf, np.ndarray):
        try:
            leaf = _from_array(leaf, column)
        except SpecError as error:
            raise _refusal(name, column, str(error), first, enforced) from None
    if isinstance(leaf, Chunk):
        try:
            leaf = meaning.reconciled(leaf, column, enforced)
        except Misfit as misfit:
            raise _refusal(name, column, misfit.found, first + misfit.row, enforced) from None
        wider = column.join(leaf.column)
        if wider == column:
            return conform(leaf, column)
        if wider is not None and not enforced:
            return conform(leaf, _with_causes(column, wider, leaf, first))
        leaf = _rows_for(leaf, column)  # its rows may fit, though its type does not
    while True:
        try:
            return encode_rows(leaf, column, not enforced)
        except Misfit as misfit:
            column = widened(name, column, misfit.found, first + misfit.row, enforced)


def _rows_for(chunk: Chunk, column: Column) -> list[Any]:
    own, batch = chunk.column, rows.decode(chunk)
    as_lists = column.is_json and (
        own.fits_json or (own.item_dtype.kind in "iuf" and own.stored_as == "numbers")
    )
    return list(rows.widen(batch, own, column) if as_lists else batch)


def _from_array(array: Array, column: Column) -> Chunk | list[Any]:
    if array.dtype.kind in "OSUT" or column.kind == "arrow":
        return list(array.tolist() if array.ndim == 1 else array)
    found, array = values.describe_array(array, column)
    return Chunk(cached_column(found.dtype, array.shape[1:]), len(array), array.ravel())


def _with_causes(column: Column, wider: Column, chunk: Chunk, first: int) -> Column:
    """`wider`, with the numbers of the elements in `chunk` that made it variable or optional."""
    if wider.optional > column.optional:
        valid = (
            chunk.values.is_valid()
            if wider.stored_as == chunk.column.stored_as == "arrow"
            else chunk.valid
        )
        if valid is not None and not np.all(valid):
            wider = replace(wider, optional_since=first + int(np.argmin(valid)))
    varies = column.dtype is not None and wider.shape != column.shape and not wider.is_json
    if varies and wider.variable_since is None:
        try:
            encode_rows(list(rows.decode(chunk)), replace(column, optional=True))
        except Misfit as misfit:
            wider = replace(wider, variable_since=first + misfit.row)
    return wider


def conform(chunk: Chunk, column: Column) -> Chunk:
    """The same rows in the layout of `column`, which is at least as wide as their own."""
    own, count = chunk.column, chunk.count
    if own.stored_as != column.stored_as or own.base != column.base:
        return encode_rows(_rows_for(chunk, column), column)
    if own.row_items is None or column.row_items is not None:
        return chunk if own is column else replace(chunk, column=column)
    items, lengths = chunk.values, np.full(count + 1, own.row_items, np.int64)
    shapes = np.tile(np.array(own.dims, np.int64), (count, 1)) if column.stores_shapes else None
    lengths[0] = 0
    if chunk.valid is not None:  # a None of variable shape has no items
        items = items.reshape(count, own.row_items)[chunk.valid].ravel()
        lengths[1:] *= chunk.valid
        shapes = None if shapes is None else shapes * chunk.valid[:, None]
    return Chunk(column, count, items, lengths.cumsum(), shapes, chunk.valid)
