"""Rows on their way in: each is checked and copied, and then all make a chunk.

There are three ways in, and the first two only save time:

    an exact element      `Form.put_exact`     a value that has just its column's type is copied
    a whole batch         `Form.whole_batch`   so is a list of such values, with no call for each
    convert or explain    `Stage._convert`     any other value is converted, or raises `Misfit`

`fit` answers a `Misfit` by widening the column, or with an error that names the element.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from colsnap import lazy
from colsnap.codecs import labels, nest, values
from colsnap.codecs.aliases import ColumnBatch, Element, Spec
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import EMPTY, JSON, NONE, Column
from colsnap.codecs.forms import form_of
from colsnap.codecs.forms.base import Put, without_nones
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError

if TYPE_CHECKING:
    from colsnap.codecs import pages
else:
    pages = lazy.module("colsnap.codecs.pages")

_SMALL_BYTES = 1 << 16  # a larger leaf of a batch is better off as a chunk of its own


class Misfit(Exception):
    """A value does not fit as things stand.

    Attributes:
        found: the column that it needs, or else what is wrong with it.
        row: its place in a batch.
    """

    def __init__(self, found: Column | str = "", row: int = 0) -> None:
        self.found, self.row = found, row


class Stage:
    """Collects rows of one column. If that `widens`, a value may ask for JSON in its place.

    Attributes:
        put: adds a row and returns its size, or raises `Misfit` or `SpecError` and adds nothing.
        rows: a private copy of each row, or None for a None.
    """

    def __init__(self, column: Column, widens: bool = False) -> None:
        self.column, self.form, self._widens = column, form_of(column), widens
        self.rows: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self._size_of_none = column.slot_bytes
        self.put = self.form.put_exact(self.rows.append, self._shapes.append, self._convert)
        if column.classes:
            self.put = self._put_labels(self.put, column.classes)

    def _put_labels(self, put: Put, classes: labels.Classes) -> Put:
        """`put` for a column with classes, which takes names for their numbers, also in lists."""
        dtype, rank, count = self.column.item_dtype, len(self.column.dims), len(classes)
        numbers: dict[str, int] = {}

        def numbered(value: Any, depth: int) -> Any:
            if isinstance(value, str):
                numbers.update(() if numbers else zip(classes, range(count), strict=True))
                if value not in numbers:
                    raise Misfit(f"{value!r:.60}, which is none of them")
                return numbers[value]
            if type(value) is np.ndarray and value.dtype.kind in "OUT":
                value = value.tolist()
            if depth and type(value) is list and not {int}.issuperset(map(type, value)):
                return [numbered(item, depth - 1) for item in value]
            return value

        def put_labels(value: Any) -> int:
            size = put(value := numbered(value, rank))
            if value is None or (type(value) in (int, dtype.type) and value < count):
                return size
            found = np.frombuffer(self.rows[-1], dtype)
            if (at := labels.first_stray(found, classes)) is not None:
                self.truncate(len(self.rows) - 1)
                raise Misfit(labels.stray(found[at], classes))
            return size

        return put_labels

    def _describe(self, value: object) -> tuple[Column, Any]:
        try:
            found, checked = self.form.describe(value)
        except SpecError as error:
            if not self._widens:
                raise
            raise Misfit(values.irregular(value, self.column, str(error))) from None
        odd = self._widens and found.kind == "arrow" and pages.is_better_as_json(value, checked)
        if odd and (instead := values.irregular(value, self.column, "")) is JSON:
            raise Misfit(instead)
        return found, checked

    def _convert(self, value: object) -> int:
        column = self.column
        if value is None and column.optional and not column.stores_shapes:
            self.rows.append(None)
            return self._size_of_none
        found, value = self._describe(value)
        if found is NONE or found is EMPTY:
            if column.join(found) != column:
                raise Misfit(found)
            value = None if found is NONE else self.form.empty()
        elif found.base != column.base or not column.allows(found.shape):
            raise Misfit(found)
        try:
            row = None if found is NONE else self.form.encode(value)
        except UnicodeError as error:
            raise SpecError(
                f"text that is not valid Unicode ({error}); store it as bytes"
            ) from None
        if column.stores_shapes:
            self._shapes.append((0,) * len(column.dims) if value is None else value.shape)
        self.rows.append(row)
        return self._size_of_none if row is None else int(getattr(row, "nbytes", 0)) or len(row)

    def put_small_batch(self, leaf: ColumnBatch | Chunk) -> int:
        """`put` for each row of a batch's leaf. After an error, some of its rows may be staged."""
        column = self.column
        if type(leaf) is list and column.row_items is None:
            size = 0
            for row in leaf:
                if (size := size + self.put(row)) > _SMALL_BYTES:
                    raise Misfit
            return size
        if not (
            type(leaf) is np.ndarray
            and column.stacks
            and leaf.nbytes <= _SMALL_BYTES
            and column.is_stacked_in(leaf)
            and not _has_strays(leaf, column)
        ):
            raise Misfit
        # Rows of one size are only counted and joined, so the first may hold the bytes of all.
        self.rows += [leaf.tobytes()] + [b""] * (len(leaf) - 1)
        return leaf.nbytes

    def truncate(self, count: int) -> None:
        """Forget every row after the first `count`."""
        del self.rows[count:], self._shapes[count:]

    def drain(self) -> Chunk:
        """The rows so far. The stage is empty afterwards."""
        chunk = self.form.chunk(self.rows)
        if self.column.stores_shapes:
            chunk.shapes = np.array(self._shapes, np.int64).reshape(-1, len(self.column.dims))
        self.truncate(0)
        return chunk


def put_for(spec: Spec, stages: Iterator[Stage], enforced: bool) -> Put:
    """A `Put` for whole elements, which gives each leaf to the next of `stages`.

    Under a spec that is `enforced`, a dict may lack its optional keys. After an error, some of the
    leaves may be staged.
    """
    children = nest.children(spec)
    if children is None:
        return next(stages).put
    parts = [(key, put_for(child, stages, enforced)) for key, child in children.items()]
    is_tuple, width = isinstance(spec, tuple), len(parts)
    optional = nest.optional_keys(spec) if enforced else []
    blanks = {key: nest.map_leaves(lambda _: None, children[key]) for key in optional}
    plain = dict if not is_tuple else None if hasattr(spec, "_fields") else tuple

    def put(node: Element) -> int:
        # A plain node of the right width has the right keys, or else raises KeyError below.
        if type(node) is not plain or len(node) != width:
            found = nest.children(node)
            alike = isinstance(node, tuple) == is_tuple
            if found is None or not alike or (found := blanks | found).keys() != children.keys():
                raise Misfit
            node = found
        size = 0
        for key, put_child in parts:
            size += put_child(node[key])
        return size

    return put


def _has_strays(numbers: Array, column: Column) -> bool:
    return bool(column.classes and labels.first_stray(numbers, column.classes) is not None)


def encode_rows(rows: list[Any], column: Column, widens: bool = False) -> Chunk:
    """A chunk of `column` with a copy of `rows`. Raises `Misfit` for a bad row."""
    valid, present = without_nones(rows) if column.optional else (None, rows)
    with suppress(TypeError, ValueError):
        chunk = form_of(column).whole_batch(present)
        if chunk and not _has_strays(chunk.values, column):
            return chunk.spread(valid)
    stage = Stage(column, widens)
    put = stage.put
    try:
        for row in rows:
            put(row)
    except Misfit as misfit:
        raise Misfit(misfit.found, len(stage.rows)) from None
    except SpecError as error:
        raise Misfit(str(error), len(stage.rows)) from None
    return stage.drain()
