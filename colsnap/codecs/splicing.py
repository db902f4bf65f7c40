"""Cuts chunks apart and puts them together, without a Python object for each row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from colsnap import lazy
from colsnap.codecs.chunk import Chunk, copy_ranges, expand, offsets_of
from colsnap.codecs.tensors import Array

if TYPE_CHECKING:
    from colsnap.codecs import pages
else:
    pages = lazy.module("colsnap.codecs.pages")


def picked(chunk: Chunk, starts: Array, sizes: Array) -> Chunk:
    """A copy of some ranges of rows, end to end."""
    column, rows, offsets = chunk.column, expand(starts, sizes), chunk.offsets
    if column.stored_as == "arrow":
        whole = pages.join([chunk.values], column.dtype)
        pieces = list(map(whole.slice, starts.tolist(), sizes.tolist()))
        return Chunk(column, len(rows), pages.join(pieces, column.dtype))
    if offsets is None:
        values = chunk.values.reshape(chunk.count, column.row_items).take(rows, 0).ravel()
    else:
        firsts = offsets[starts]
        values = copy_ranges(chunk.values.ravel(), firsts, offsets[starts + sizes] - firsts)
        offsets = offsets_of(np.diff(offsets)[rows])
    shapes, valid = (part if part is None else part[rows] for part in (chunk.shapes, chunk.valid))
    return Chunk(column, len(rows), values, offsets, shapes, valid)


def joined(chunks: list[Chunk]) -> Chunk:
    """Chunks of one column, end to end."""
    if len(chunks) == 1:
        return chunks[0]
    column, values = chunks[0].column, [chunk.values for chunk in chunks]
    count = sum(map(len, chunks))
    if column.stored_as == "arrow":
        return Chunk(column, count, pages.join(values, column.dtype))
    whole = Chunk(column, count, np.concatenate(values))
    if lengths := [np.diff(chunk.offsets) for chunk in chunks if chunk.offsets is not None]:
        whole.offsets = offsets_of(np.concatenate(lengths))
    if shapes := [chunk.shapes for chunk in chunks if chunk.shapes is not None]:
        whole.shapes = np.concatenate(shapes)
    if column.optional:
        valid = [np.ones(len(one), bool) if one.valid is None else one.valid for one in chunks]
        whole.valid = np.concatenate(valid)
    return whole
