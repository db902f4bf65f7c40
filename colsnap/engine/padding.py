"""Rows of different shapes as one array."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs import fit, nest
from colsnap.codecs.column import Column
from colsnap.errors import SpecError, UsageError
from colsnap.index.cursor import whole


class Padded(NamedTuple):
    """A batch of a variable-shape column, from `iterate(pad=...)`.

    Attributes:
        values: the rows, stacked, each filled up at the end of every dimension that varies.
        lengths: each row's own size there, as int64: `[rows]` if one dimension varies, and
            otherwise `[rows, dimensions that vary]`. A None row has -1.
    """

    values: Any
    lengths: Any


class Padder:
    """Pads batches of one column with `fill`, to the longest row rounded up to a `multiple`."""

    def __init__(self, name: str, column: Column, fill: Any, multiple: int) -> None:
        self._column, self._multiple = column, multiple
        self.axes = [axis for axis, size in enumerate(column.dims) if size is None]
        self._fill = np.zeros((), column.item_dtype)
        if fill is not True and not (type(fill) is int and fill == 0):
            number = fill.item() if isinstance(fill, np.number) else fill
            try:
                self._fill = fit.fit(name, [number], Column(column.dtype), 0, True).values[0]
            except SpecError:
                raise UsageError(f"cannot pad column {name!r} of {column} with {fill!r}") from None

    def __call__(self, rows: list[Any]) -> Padded:
        dims = list(self._column.dims)
        simple = len(dims) == 1 and not self._column.optional
        if simple:
            shapes = np.fromiter(map(len, rows), np.int64, len(rows))[:, None]
        else:
            absent = (-1,) * len(dims)
            shapes = np.array([absent if row is None else row.shape for row in rows], np.int64)
        for axis in self.axes:
            dims[axis] = -(-max(0, int(shapes[:, axis].max())) // self._multiple) * self._multiple
        values = np.full((len(rows), *dims), self._fill, self._column.item_dtype)
        for place, row in enumerate(rows):
            if simple:
                values[place, : len(row)] = row
            elif row is not None:
                values[place][tuple(map(slice, row.shape))] = row
        return Padded(values, shapes.take(self.axes if len(self.axes) > 1 else self.axes[0], 1))


def padders(spec: Any, columns: dict[str, Column], pad: Any, multiple: int) -> dict[int, Padder]:
    """What `iterate`'s `pad` asks for, by each column's place in a flat batch."""
    multiple = whole("pad_multiple", multiple, 1)
    if pad is None or pad is False:
        if multiple > 1:
            raise UsageError("pad_multiple needs pad=")
        return {}
    variable = [n for n, c in columns.items() if c.form == "numbers" and c.row_items is None]
    fills = dict.fromkeys(variable, pad)
    if isinstance(pad, Mapping):
        fills = {}
        for key, fill in pad.items():
            # A column of numbers may be fixed only because its rows happen to be alike.
            names = [n for n in nest.resolve(spec, key) if columns[n].form == "numbers"]
            if not names:
                raise UsageError(f"only columns of numbers can be padded, and {key!r} is not one")
            fills.update({name: fill for name in names if name in variable})
    return {
        place: Padder(name, column, fills[name], multiple)
        for place, (name, column) in enumerate(columns.items())
        if name in fills
    }
