"""Chunks that say more or less about their rows than their column does: JSON, media, classes."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from colsnap import lazy
from colsnap.codecs import labels
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms.stage import Misfit
from colsnap.codecs.forms.stored_rows import Contiguous
from colsnap.errors import SpecError

if TYPE_CHECKING:
    from colsnap.codecs import json_text
else:
    json_text = lazy.module("colsnap.codecs.json_text")


def restored(chunk: Chunk, column: Column) -> Chunk:
    """A chunk of `column.bare`, or of a wider one, as what `column` says that it is."""
    if column.bare is column or chunk.column.base != column.bare.base:
        return chunk
    if column.is_json:
        texts = Contiguous(chunk.count, chunk.values, chunk.offsets).strings(text=False)
        for text in texts if chunk.valid is None else compress(texts, chunk.valid.tolist()):
            try:
                json_text.check(text)
            except ValueError as error:
                raise SpecError(f"{text!r:.60} is said to be JSON, and is not: {error}") from None
    return replace(chunk, column=replace(chunk.column, dtype=column.dtype, classes=column.classes))


def reconciled(chunk: Chunk, column: Column, enforced: bool) -> Chunk:
    """The same rows, with the meaning that they have in `column`.

    Raises `Misfit` where they would lose theirs, or lend it to the rows that came before.
    """
    own = chunk.column
    if own.classes or column.classes:
        return _checked(_with_classes(chunk, column, enforced))
    if own.media and column.media and own.media != column.media and not enforced:
        raise Misfit(own)
    if (own.media or column.media) and own.bare.base == column.bare.base:
        return replace(chunk, column=replace(own, dtype=column.dtype))
    return chunk


def _with_classes(chunk: Chunk, column: Column, enforced: bool) -> Chunk:
    own, classes = chunk.column, column.classes
    if column.dtype is None:
        return chunk
    if own.classes and not (classes and labels.agree(own.classes, classes)):
        if not enforced or (classes and not set(own.classes) <= set(classes)):
            raise Misfit(own)
        if classes:
            return _renumbered(_checked(chunk), column)
    if own.base != column.base or (own.classes and not enforced):
        return chunk
    return replace(chunk, column=replace(own, classes=classes))


def _renumbered(chunk: Chunk, column: Column) -> Chunk:
    """The same labels, with the numbers that their names have in `column`."""
    numbers = {name: number for number, name in enumerate(column.classes or ())}
    new, old = np.array([numbers[name] for name in chunk.column.classes or ()]), chunk.values
    if (least := int(old.min(initial=0))) < np.iinfo(column.item_dtype).min:
        raise Misfit(f"the label {least}, which does not fit {column.dtype}")
    values = np.where(old < 0, old, new[old.clip(0)]).astype(column.item_dtype)
    own = replace(chunk.column, dtype=column.dtype, classes=column.classes)
    return replace(chunk, column=own, values=values)


def _checked(chunk: Chunk) -> Chunk:
    classes, offsets = chunk.column.classes, chunk.offsets
    if not classes or (at := labels.first_stray(chunk.values, classes)) is None:
        return chunk
    if offsets is None:
        row = at // (chunk.column.row_items or 1)
    else:
        row = int(offsets.searchsorted(at, "right")) - 1
    raise Misfit(labels.stray(chunk.values[at], classes), row)
