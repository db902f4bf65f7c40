"""A stream as a `tf.data.Dataset`.

A call from TensorFlow into Python costs far more than a small batch. So Python hands over many
steps at once, as plain arrays, and the graph cuts them apart and builds each step's tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from colsnap.codecs import nest
from colsnap.codecs.chunk import offsets_of
from colsnap.codecs.column import JSON, NONE, QUANTIZED, Column, numpy_dtype
from colsnap.codecs.forms import form_of
from colsnap.codecs.tensors import Array, Ragged
from colsnap.errors import SpecError
from colsnap.formats.tensorflow.tf_messages import CODES
from colsnap.index.budget_schedule import BudgetSchedule
from colsnap.views import iterator as iterators
from colsnap.views.padding import Joined, Padder, padded_along, varies_in_length

_READ_BYTES = 1 << 24
# TensorFlow has these dtypes, but tf.data cannot build or optimise a graph that holds them.
_UNFIT = ("variant", "float8_", "float4_", "int4", "uint4", "int2", "uint2")


class _Leaf:
    """One column's way into TensorFlow: a step's value as arrays, and those as a tensor.

    This class serves values that are one array. `batch` holds the batch's size, if there is one.
    """

    def __init__(self, column: Column, batch: tuple[int | None, ...]) -> None:
        self.column, self.batch = column, batch
        strings = column.dtype in ("bytes", "str")
        self.dtype = np.dtype(object) if strings else numpy_dtype(column.dtype)
        self.shape = None if column.shape is None else (*batch, *column.shape)

    def layout(self) -> list[tuple[Any, Any]]:
        """The dtype and shape of each array."""
        return [(self.dtype, self.shape)]

    def arrays(self, value: Any) -> list[Array]:
        return [np.asarray(value, self.dtype)]

    def build(self, *parts: Any) -> Any:
        return self.typed(parts[0])

    def typed(self, values: Any) -> Any:
        quantized = self.column.dtype in QUANTIZED
        return tf.bitcast(values, tf.as_dtype(self.column.dtype)) if quantized else values


class _JsonLeaf(_Leaf):
    """JSON as its text, in which a None is `null`."""

    def arrays(self, value: Any) -> list[Array]:
        encode = form_of(JSON).encode
        return super().arrays(list(map(encode, value)) if self.batch else encode(value))


class _PaddedLeaf(_Leaf):
    def __init__(self, column: Column, batch: tuple[int | None, ...], padder: Padder) -> None:
        super().__init__(column, batch)
        self._kind = padded_along(padder.axes)
        self._lengths = (*batch, len(padder.axes)) if len(padder.axes) > 1 else batch

    def layout(self) -> list[tuple[Any, Any]]:
        return [*super().layout(), (np.int64, self._lengths)]

    def arrays(self, value: Any) -> list[Array]:
        return list(value)

    def build(self, *parts: Any) -> Any:
        return self._kind(self.typed(parts[0]), parts[1])


class _RaggedLeaf(_Leaf):
    """A ragged value, or a batch of ragged or variable-shape ones: values, then row lengths."""

    def __init__(self, column: Column, batch: tuple[int | None, ...]) -> None:
        super().__init__(column, batch)
        varying = [axis for axis, size in enumerate(column.dims) if size is None]
        self._depth = column.ragged_rank + 1 if column.kind == "ragged" else varying[-1] + 1

    def layout(self) -> list[tuple[Any, Any]]:
        sizes = [(*self.batch, *self.column.dims)[0], *[None] * (self._depth + len(self.batch) - 2)]
        values = (self.dtype, (None, *self.column.dims[self._depth :]))
        return [values, *((self.column.splits_dtype, (size,)) for size in sizes)]

    def _levels(self, row: Any) -> list[Any]:
        lengths: list[Any] = [[len(row)]]
        if not isinstance(row, Ragged):
            shape, depth = row.shape, self._depth
            lengths += [np.full(math.prod(shape[:axis]), shape[axis]) for axis in range(1, depth)]
            row = row.reshape(math.prod(shape[:depth]), *shape[depth:])
        while isinstance(row, Ragged):
            lengths.append(np.diff(row.row_splits))
            row = row.values
        return [row, *lengths]

    def arrays(self, value: Any) -> list[Array]:
        if not self.batch:
            values, _, *lengths = self._levels(value)
        elif varies_in_length(self.column):
            values, *lengths = Joined.of(value, self.column)
        else:
            values, *lengths = map(np.concatenate, zip(*map(self._levels, value), strict=True))
        return [values, *(np.asarray(level, self.column.splits_dtype) for level in lengths)]

    def build(self, *parts: Any) -> Any:
        values = self.typed(parts[0])
        return tf.RaggedTensor.from_nested_row_lengths(values, parts[1:], validate=False)


class _SparseLeaf(_Leaf):
    def layout(self) -> list[tuple[Any, Any]]:
        rank = None if self.shape is None else len(self.shape)
        return [(np.int64, (None, rank)), (self.dtype, (None,)), (np.int64, (rank,))]

    def arrays(self, value: Any) -> list[Array]:
        if not self.batch:
            return [value.indices, value.values, value.dense_shape]
        rows = np.arange(len(value)).repeat([len(row.values) for row in value])
        return [
            np.column_stack([rows, np.concatenate([row.indices for row in value])]),
            np.concatenate([row.values for row in value]),
            np.append(len(value), np.max([row.dense_shape for row in value], 0)),
        ]

    def build(self, *parts: Any) -> Any:
        indices, values, shape = parts
        if self.shape:  # constants, from which TensorFlow reads the sizes that never vary
            shape = tf.stack(
                [
                    shape[axis] if size is None else tf.constant(size, tf.int64)
                    for axis, size in enumerate(self.shape)
                ]
            )
        return tf.SparseTensor(indices, self.typed(values), shape)


def _leaf(name: str, column: Column, batch: tuple[int | None, ...], padder: Padder | None) -> _Leaf:
    if column.is_json:
        return _JsonLeaf(column.bare, batch)
    column = column.bare
    unfit = column.kind == "arrow" or column.dtype not in CODES or column.dtype.startswith(_UNFIT)
    if unfit or (column.optional and not padder) or (batch and column.shape is None):
        raise SpecError(
            f"column {name!r}: tf.data has no type for {'a batch of ' * len(batch)}{column}; "
            "leave it out with open(path, columns=...)"
        )
    if padder:
        return _PaddedLeaf(column, batch, padder)
    if column.kind == "sparse":
        return _SparseLeaf(column, batch)
    if column.kind == "ragged" or (batch and None in column.dims):
        if column.shape is None:
            raise SpecError(f"column {name!r}: a ragged tensor needs a known rank, found {column}")
        return _RaggedLeaf(column, batch)
    return _Leaf(column, batch)


def _joined(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """An array for each step as their items, their shapes, and where each step has those."""
    shapes = np.array([size for array in arrays for size in array.shape], np.int64)
    bounds = offsets_of([a.size for a in arrays]), offsets_of([a.ndim for a in arrays])
    spans = np.stack([ends[start:][: len(arrays)] for ends in bounds for start in (0, 1)], 1)
    return np.concatenate(arrays, axis=None), shapes, spans


def from_iterator(iterator: iterators.Iterator) -> Any:
    """What an iterator has still to yield, as a `tf.data.Dataset`. The iterator does not move."""
    stream = iterators.rest_of(iterator)
    source, schedule = stream.source, stream.schedule
    steps = schedule.steps_from(stream.first)
    alike = not isinstance(schedule, BudgetSchedule)  # whether the steps of a read have one size
    size = schedule.batch_size if alike and schedule.drop_last else None
    batch = (size,) if stream.batched else ()
    leaves = {
        place: _leaf(name, column, batch, stream.padders.get(place))
        for place, (name, column) in enumerate(source.columns.items())
        if column != NONE
    }
    if not leaves:
        raise SpecError("TensorFlow needs a column that holds more than None")
    # Where all steps of a read have one shape, they go over stacked, and need no cutting.
    stacked = {
        place: leaf
        for place, leaf in leaves.items()
        if alike and type(leaf) is _Leaf
        if leaf.column.shape is not None and None not in leaf.column.shape
    }
    varying = {place: leaf for place, leaf in leaves.items() if place not in stacked}
    layouts = [part for leaf in varying.values() for part in leaf.layout()]

    def reads() -> Iterator[Any]:
        # Padding may multiply a read's size many times over, so such reads stay small.
        for read in stream.reads(stream.first, None if stream.padders else _READ_BYTES):
            columns = stream.columns(read)
            parts = [zip(*map(v.arrays, columns[p]), strict=True) for p, v in varying.items()]
            yield (
                tuple(leaf.arrays(columns[place])[0] for place, leaf in stacked.items()),
                tuple(_joined(arrays) for part in parts for arrays in part),
            )

    def cut(whole: Any, joined: Any) -> Any:
        def build(rows: Any, spans: Any) -> Any:
            found = {
                p: leaf.build(row) for (p, leaf), row in zip(stacked.items(), rows, strict=True)
            }
            parts = (
                tf.ensure_shape(tf.reshape(items[at[0] : at[1]], shapes[at[2] : at[3]]), shape)
                for (items, shapes, _), at, (_, shape) in zip(joined, spans, layouts, strict=True)
            )
            for place, leaf in varying.items():
                found[place] = leaf.build(*[next(parts) for _ in leaf.layout()])
            return nest.unflatten(source.spec, map(found.get, range(len(source.columns))))

        slices = tf.data.Dataset.from_tensor_slices((whole, tuple(part[2] for part in joined)))
        return slices.map(tf.autograph.experimental.do_not_convert(build))

    index = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 4], tf.int64)
    signature = (
        tuple(tf.TensorSpec([None, *v.layout()[0][1]], v.dtype) for v in stacked.values()),
        tuple((tf.TensorSpec([None], tf.as_dtype(dtype)), *index) for dtype, _ in layouts),
    )
    dataset = tf.data.Dataset.from_generator(reads, output_signature=signature)
    dataset = dataset.flat_map(tf.autograph.experimental.do_not_convert(cut))
    cardinality = tf.data.INFINITE_CARDINALITY if steps is None else steps
    return dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
