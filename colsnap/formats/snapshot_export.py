"""Writes snapshots that `tf.data.Dataset.load` reads."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import snappy

from colsnap.codecs import nest, rows
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import NONE, Column
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.errors import SpecError
from colsnap.formats import tf_spec, tf_tensors, wire
from colsnap.formats.framing import FRAMES, TFRECORD
from colsnap.formats.snapshot_layout import METADATA, SPEC
from colsnap.formats.target import Target, refusal, refuse_none, refuse_oversize, row_bytes
from colsnap.formats.tf_messages import CODES, STRING, VARIANT, messages, parse, shape_message
from colsnap.formats.wire import Parts, Strings

_RUN = "0"
# TensorFlow has no kernel that unpacks ragged or sparse tensors of these.
_DENSE_ONLY = ("float8", "float4", "int4", "uint4", "int2", "uint2")


class _Tensors(NamedTuple):
    """One component of many elements."""

    code: int
    shapes: Parts
    content: Parts

    def protos(self) -> Parts:
        return tf_tensors.proto_parts(*self)


def target(spec: Any, count: int, version: int, compression: str | None, shards: int) -> Target:
    """The layout of a snapshot of `count` elements."""
    columns = list(nest.flatten(spec).items())
    for name, column in columns:
        _check_column(name, column)
    order = tf_spec.component_order(spec)
    if not order:
        raise SpecError("a snapshot needs at least one column that is not None")
    names = [columns[place][0] for place in order]
    packed = version == 1 and compression == "snappy"

    def encode(chunks: list[Chunk]) -> Array:
        count = chunks[0].count
        tensors = [_tensors(name, chunks[place]) for name, place in zip(names, order, strict=True)]
        protos = [component.protos() for component in tensors]
        total = 0
        for name, parts in zip(names, protos, strict=True):
            total = wire.size_of(parts) + (0 if version == 2 else total + 6)
            refuse_oversize(name, total)
        if packed:
            return FRAMES.build(_packed(names, tensors, count), count)
        if version == 2:
            return TFRECORD.build(protos, count)
        return FRAMES.build([[p for parts in protos for p in wire.field(0x0A, parts)]], count)

    metadata = messages.Metadata(
        run_id=_RUN,
        version=version,
        dtype=[_code(columns[place][1]) for place in order],
        num_elements=count,
        finalized=True,
    )
    return Target(
        encode,
        [f"{_RUN}/{index:08}.shard/00000000.snapshot" for index in range(shards)],
        None if packed else compression,
        in_turns=True,  # as TensorFlow reads them
        extras={METADATA: metadata.SerializeToString(), SPEC: tf_spec.encode(spec)},
    )


def _check_column(name: str, column: Column) -> None:
    if column != NONE and (
        column.kind == "arrow"
        or column.dtype not in CODES
        or (column.kind != "dense" and column.dtype.startswith(_DENSE_ONLY))
    ):
        raise refusal(name, f"TensorFlow's snapshots have no type for {column}")


def _code(column: Column) -> int:
    return CODES[column.dtype] if column.kind == "dense" else VARIANT


def _packed(names: list[str], tensors: list[_Tensors], count: int) -> list[Parts]:
    """Version 1's Snappy form: a frame of shapes and sizes, and a frame of all the bytes."""
    head: Parts = []
    body: Parts = []
    for name, component in zip(names, tensors, strict=True):
        content = component.protos() if component.code in (STRING, VARIANT) else component.content
        sizes = wire.size_of(content)
        if not np.all(sizes):
            raise refusal(
                name,
                "it holds an array with no items, which crashes TensorFlow in version 1 with "
                "snappy; use tf-v2 or another compression",
            )
        entry: Parts = [*wire.field(0x12, component.shapes), b"\x18", *wire.number_parts(sizes)]
        head += wire.field(0x0A, entry)
        body += content
    blocks = map(snappy.compress, wire.join(body, count).spans().tolist())
    return [head, [Strings.of(list(blocks))]]


def _tensors(name: str, chunk: Chunk) -> _Tensors:
    refuse_none(name, chunk)
    column, code = chunk.column, _code(chunk.column)
    if column.form == "blob":
        try:
            pairs = [_shape_and_content(row, CODES[column.dtype]) for row in rows.decode(chunk)]
        except ValueError as error:
            raise refusal(name, str(error)) from None
        shapes, contents = zip(*pairs, strict=True)
        return _Tensors(code, [Strings.of(shapes)], [Strings.of(contents)])
    content = row_bytes(chunk)
    if column.form != "numbers":
        return _Tensors(code, [], [*wire.number_parts(content.sizes), content])
    if chunk.offsets is None:
        return _Tensors(code, [_shape(column.dims)], [content])
    sizes = [np.diff(chunk.offsets)] if chunk.shapes is None else chunk.shapes.T
    dims = (wire.field(0x12, [b"\x08", *wire.number_parts(size)]) for size in sizes)
    return _Tensors(code, [part for dim in dims for part in dim], [content])


def _shape_and_content(row: Any, code: int) -> tuple[bytes, bytes]:
    if isinstance(row, Variant):
        tensor = parse(messages.Tensor, row.proto)
        if tensor.dtype != VARIANT:
            raise ValueError("a Variant holds no variant tensor")
        row = tf_tensors.to_array(tensor)
    elif isinstance(row, Sparse):
        parts = (_proto(row.indices), _proto(row.values, code), _proto(row.dense_shape))
        row = [_variant(tf_tensors.TENSOR_NAME, [part]) for part in parts]
    elif isinstance(row, Ragged):
        splits = []
        while isinstance(row, Ragged):
            splits.append(_proto(row.row_splits))
            row = row.values
        row = _variant(tf_tensors.RAGGED_NAME, [*splits, _proto(row, code)])
    array = np.asarray(row, object if isinstance(row, list | bytes | str) else None)
    if array.dtype.kind != "O":
        return _shape(array.shape), array.tobytes()
    strings = [s.encode() if isinstance(s, str) else s for s in array.ravel().tolist()]
    return _shape(array.shape), b"".join([*map(wire.varint, map(len, strings)), *strings])


def _field(tag: bytes, data: bytes) -> bytes:
    return tag + wire.varint(len(data)) + data


@lru_cache(maxsize=4096)
def _shape(sizes: tuple[int, ...]) -> bytes:
    return bytes(shape_message(sizes).SerializeToString())


def _proto(array: Array, code: int = 0) -> bytes:
    code = code or CODES["int32" if array.itemsize == 4 else "int64"]
    shape, content = _shape_and_content(array, code)
    return bytes([0x08, code]) + _field(b"\x12", shape) + _field(b"\x22", content)


def _variant(name: str, tensors: list[bytes]) -> bytes:
    return _field(b"\x0a", name.encode()) + b"".join(_field(b"\x1a", t) for t in tensors)
