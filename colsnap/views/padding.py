"""Rows of different shapes as one array."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.chunk import end_to_end
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.codecs.tensors import Array
from colsnap.errors import SpecError, UsageError
from colsnap.lazy import is_instance


class Padded(NamedTuple):
    """A batch of a variable-shape column, from `iterate(pad=...)`.

    Attributes:
        values: the rows, stacked, each filled up at the end of every dimension that varies.
        lengths: each row's own size there, as int64: `[rows]` if one dimension varies, and
            otherwise `[rows, dimensions that vary]`. A None row has -1.
    """

    values: Any
    lengths: Any

    @property
    def mask(self) -> Any:
        """True where `values` is no padding: `[rows, *sizes of the dimensions that vary]`.

        It is made on each use, as the same kind of tensor as `lengths` and on its device.
        """
        several = len(self.lengths.shape) > 1
        axes, mask = self._axes(self.lengths.shape[1] if several else 1), None
        for number, axis in enumerate(axes):
            lengths = self.lengths[:, number] if several else self.lengths
            places = _places(self.values, axis + 1, lengths)
            for later in range(len(axes)):
                lengths, places = (
                    lengths[..., None],
                    places[..., None] if later > number else places,
                )
            mask = lengths > places if mask is None else mask & (lengths > places)
        return mask

    def _axes(self, count: int) -> tuple[int, ...]:
        """Which `count` dimensions of a row vary."""
        return tuple(range(count))


def _places(values: Any, axis: int, lengths: Any) -> Any:
    """0, 1, 2 and so on along one dimension of `values`, in the library of `lengths`."""
    if is_instance(lengths, "torch", "Tensor"):
        return sys.modules["torch"].arange(values.shape[axis], device=lengths.device)
    if is_instance(lengths, "tensorflow", "Tensor"):
        tf = sys.modules["tensorflow"]
        return tf.range(tf.shape(values, lengths.dtype)[axis])
    return np.arange(values.shape[axis])


@cache
def padded_along(axes: tuple[int, ...]) -> type[Padded]:
    """The class for rows in which these dimensions vary.

    A `Padded` has to stay a pair, and frameworks rebuild it from its class and the two arrays. So
    where a fixed dimension comes before one that varies, only the class can tell `mask` so.
    """
    if axes == tuple(range(len(axes))):
        return Padded
    members = {
        "__slots__": (),
        "_axes": lambda self, count: axes,
        "__reduce__": lambda self: (_unpickled, (axes, *self)),
    }
    return type("Padded", (Padded,), members)


def _unpickled(axes: tuple[int, ...], values: Any, lengths: Any) -> Padded:
    return padded_along(axes)(values, lengths)


class Joined(NamedTuple):
    """Rows that differ only in length, end to end. A None row has length -1."""

    values: Array
    lengths: Array

    @classmethod
    def of(cls, rows: list[Any], column: Column) -> Joined:
        """A copy of a batch."""
        lengths: Iterable[int] = map(len, rows)
        if column.optional:
            lengths = [-1 if row is None else len(row) for row in rows]
            rows = [b"" if row is None else row for row in rows]
        values, sizes = (
            end_to_end(rows, column.item_dtype),
            np.fromiter(lengths, np.int64, len(rows)),
        )
        if inner := cast(tuple[int, ...], column.dims[1:]):
            values = values.reshape(np.maximum(sizes, 0).sum(), *inner)
        return cls(values, sizes)


def varies_in_length(column: Column) -> bool:
    """Whether a column's rows are numbers whose first dimension, and no other, varies."""
    return (
        column.stored_as == "numbers" and column.dims[:1] == (None,) and None not in column.dims[1:]
    )


class Padder:
    """Pads batches of one column with `fill`, to the longest row rounded up to a `multiple`."""

    def __init__(self, name: str, column: Column, fill: Any, multiple: int) -> None:
        self._column, self._multiple = column, multiple
        self.axes = tuple(axis for axis, size in enumerate(column.dims) if size is None)
        self._fill = np.zeros((), column.item_dtype)
        if fill is not True and not (type(fill) is int and fill == 0):
            number = fill.item() if isinstance(fill, np.number) else fill
            try:
                self._fill = fit.fit(name, [number], Column(column.dtype), 0, True).values[0]
            except SpecError:
                raise UsageError(f"cannot pad column {name!r} of {column} with {fill!r}") from None

    def _size(self, longest: int) -> int:
        return -(-max(0, longest) // self._multiple) * self._multiple

    def __call__(self, rows: list[Any]) -> Padded:
        if varies_in_length(self._column):
            return self._pad_joined(*Joined.of(rows, self._column))
        dims, dtype = list(self._column.dims), self._column.item_dtype
        absent = (-1,) * len(dims)
        shapes = np.array([absent if row is None else row.shape for row in rows], np.int64)
        for axis in self.axes:
            dims[axis] = self._size(int(shapes[:, axis].max()))
        values = np.full((len(rows), *dims), self._fill, dtype)
        for padded, row in zip(values, rows, strict=True):
            if row is not None:
                padded[tuple(map(slice, row.shape))] = row
        lengths = shapes.take(self.axes if len(self.axes) > 1 else self.axes[0], 1)
        return padded_along(self.axes)(values, lengths)

    def _pad_joined(self, items: Array, lengths: Array) -> Padded:
        inner = items.shape[1:]
        size, each = self._size(lengths.item(lengths.argmax())), math.prod(inner)
        shape, width = (len(lengths), size, *inner), size * each
        zero = not any(self._fill.tobytes())  # zeros are quicker to get than any other number
        values = np.zeros(shape, items.dtype) if zero else np.full(shape, self._fill, items.dtype)
        if items.size:
            # Each row's mask is a window on one line of trues and then falses.
            masks = np.ndarray((size + 1, width), bool, b"\1" * width + bytes(width), 0, (each, 1))
            values.reshape(-1, width)[masks[size - np.maximum(lengths, 0)]] = items.ravel()
        return Padded(values, lengths)


def padders(spec: Spec, pad: Any, multiple: int, batched: bool) -> dict[int, Padder]:
    """What `iterate`'s `pad` asks for, by each column's place in a flat batch."""
    if pad is None or pad is False:
        return {}
    columns = nest.flatten(spec)
    variable = [n for n, c in columns.items() if c.stored_as == "numbers" and c.row_items is None]
    fills = dict.fromkeys(variable, pad)
    if isinstance(pad, Mapping):
        fills = {}
        for key, fill in pad.items():
            # A column of numbers may be fixed only because its rows happen to be alike.
            names = [n for n in nest.resolve(spec, key) if columns[n].stored_as == "numbers"]
            if not names:
                raise UsageError(f"only columns of numbers can be padded, and {key!r} is not one")
            if odd := [n for n in names if columns[n].optional and n not in variable]:
                raise UsageError(
                    f"column {odd[0]!r} has a fixed shape, so pad= cannot fill its Nones"
                )
            fills.update({name: fill for name in names if name in variable})
    if fills and not batched:
        raise UsageError("pad= needs a batch_size")
    return {
        place: Padder(name, column, fills[name], multiple)
        for place, (name, column) in enumerate(columns.items())
        if name in fills
    }
