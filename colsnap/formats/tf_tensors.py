"""TensorProtos as rows of a column.

Numbers and single strings, as TensorFlow lays them out, become a chunk in a few array operations.
Everything else goes through the protobuf library, one tensor at a time.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk, offsets_of, split
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.errors import FormatError
from colsnap.formats import wire
from colsnap.formats.tf_messages import DTYPES, STRING, VARIANT, dtype_of, messages, parse
from colsnap.formats.wire import IrregularError, Parts, Spans

RAGGED_NAME, TENSOR_NAME = "RaggedTensorVariant", "tensorflow::Tensor"
MAX_FILL = 64 << 20  # the bytes that a tensor may imply by repeating its last value

_RAW_TAGS = {"floats": 0x2A, "doubles": 0x32}  # typed fields that are laid out as `content` is
_VARINT_TAGS = {"ints": 0x3A, "int64s": 0x52}
_STORED_AS = {"halves": "uint16", "complex64s": "float32", "complex128s": "float64"}


def decode(protos: Spans, *, opaque: bool = False) -> tuple[str, Chunk | list[Any]]:
    """The dtype and rows of some TensorProtos. Raises ValueError if one is malformed.

    With `opaque`, ragged and sparse tensors stay unopened, as other variants do.
    """
    try:
        chunk = _decode_together(protos, opaque)
        return chunk.column.dtype, chunk
    except IrregularError:
        pass
    dtypes, rows = zip(*(_decode_one(proto, opaque) for proto in protos.tolist()), strict=True)
    if len(set(dtypes)) > 1:
        raise ValueError(f"a tensor holds {dtypes[-1]}, and those before it {dtypes[0]}")
    return dtypes[0], list(rows)


def proto_parts(code: int, shapes: Parts, content: Parts) -> Parts:
    """TensorProtos from their TensorShapeProtos and their contents."""
    return [bytes([0x08, code]), *wire.field(0x12, shapes), *wire.field(0x22, content)]


def _decode_together(protos: Spans, opaque: bool) -> Chunk:
    code = int(wire.varints_at(protos.data, protos.starts[:1] + 1)[0][0])
    if code not in DTYPES or (opaque and code == VARIANT):
        raise IrregularError
    dtype, typed = DTYPES[code]
    tag = _RAW_TAGS.get(typed) or _VARINT_TAGS.get(typed)
    codes, shapes, content, *listed = protos.fields(0x08, 0x12, 0x22, *([tag] if tag else []))
    if (codes != code).any():
        raise IrregularError
    if code in (STRING, VARIANT):
        sizes, starts = wire.varints_at(content.data, content.starts)
        items = Spans(content.data, starts, content.stops)
        if shapes.sizes.any() or (sizes < 0).any() or (sizes != items.sizes).any():
            raise IrregularError
        if code == VARIANT:
            return _decode_together(_only_values(items), opaque=True)
        strings = items.copy()
        return Chunk(Column(dtype), len(items), strings.values, strings.offsets)
    if not listed or not listed[0].found.any():
        return _raw(dtype, shapes, content)
    if content.found.any():
        raise IrregularError
    if typed in _RAW_TAGS:
        return _raw(dtype, shapes, listed[0])
    numbers, offsets = wire.unpack_varints(listed[0].copy())
    return _shaped(dtype, shapes, numbers.astype(numpy_dtype(dtype)), np.diff(offsets))


def _only_values(variants: Spans) -> Spans:
    """The values of ragged tensors with no ragged dimension, such as rows of tokens."""
    names, _, tensors = variants.fields(0x0A, 0x12, 0x1A)
    if names.copy().distinct()[0] != [RAGGED_NAME.encode()]:
        raise IrregularError
    values: Spans = tensors
    return values


def _raw(dtype: str, shapes: Spans, content: Spans) -> Chunk:
    item = numpy_dtype(dtype)
    counts, spare = np.divmod(content.sizes, item.itemsize)
    if spare.any():
        raise IrregularError
    return _shaped(dtype, shapes, content.copy().values.view(item), counts)


def _shaped(dtype: str, protos: Spans, values: Array, counts: Array) -> Chunk:
    rank = len(protos[:1].repeated(0x12)[0])
    if rank > 32:
        raise IrregularError
    shapes = np.empty((len(protos), rank), np.int64)
    for axis, dims in enumerate(protos.fields(*[0x12] * rank)):
        if not dims.found.all():
            raise IrregularError
        shapes[:, axis] = dims.fields(0x08)[0]
    if (shapes < 0).any() or (shapes.clip(1).prod(1, float) > 2**40).any():
        raise IrregularError
    if (shapes.prod(1) != counts).any():
        raise IrregularError
    same = (shapes == shapes[0]).all(0)
    column = Column(dtype, tuple(n if s else None for n, s in zip(shapes[0], same, strict=True)))
    offsets = None if same.all() else offsets_of(counts)
    return Chunk(column, len(counts), values, offsets, shapes if column.stores_shapes else None)


def _decode_one(proto: bytes, opaque: bool) -> tuple[str, Any]:
    tensor = parse(messages.Tensor, proto)
    if tensor.dtype != VARIANT:
        array = to_array(tensor)
        return dtype_of(tensor.dtype), array if array.ndim or array.dtype != object else array[()]
    shape = _shape(tensor)
    if not opaque and shape in ((), (3,)):
        items = [parse(messages.VariantData, item) for item in to_array(tensor).ravel()]
        found = [(item.type_name, len(item.tensors)) for item in items]
        if not shape and items[0].type_name == RAGGED_NAME:
            *splits, flat = items[0].tensors
            ragged: Any = to_array(flat)
            for row_splits in reversed(splits):
                ragged = Ragged(ragged, to_array(row_splits))
            if flat.dtype != VARIANT:
                return dtype_of(flat.dtype), ragged
        elif found == [(TENSOR_NAME, 1)] * 3:
            indices, values, dense_shape = (item.tensors[0] for item in items)
            if values.dtype != VARIANT:
                return dtype_of(values.dtype), Sparse(
                    *map(to_array, (indices, values, dense_shape))
                )
    return "variant", Variant(proto)


def _shape(tensor: Any) -> tuple[int, ...]:
    shape = tuple([dim.size for dim in tensor.shape.dim])
    if tensor.shape.unknown_rank or min(shape, default=0) < 0:
        raise ValueError("a tensor's shape is not fully known")
    return shape


def to_array(tensor: Any) -> Array:
    """A parsed TensorProto's numbers, or its strings or variants as an array of bytes."""
    if not tensor.dtype:
        raise ValueError("a tensor has no dtype")
    name, shape, content = dtype_of(tensor.dtype), _shape(tensor), tensor.content
    count, typed = math.prod(shape), DTYPES[tensor.dtype][1]
    if tensor.dtype in (STRING, VARIANT):
        flat = np.array(_split(content, count) if content else getattr(tensor, typed)[:], object)
    elif content or typed == "float8s":
        flat = np.frombuffer(content or tensor.float8s, numpy_dtype(name))
    elif typed in _STORED_AS:
        flat = np.array(getattr(tensor, typed)).astype(_STORED_AS[typed]).view(numpy_dtype(name))
    else:
        flat = np.array(getattr(tensor, typed), np.uint64 if name == "uint64" else None)
        flat = flat.astype(numpy_dtype(name), copy=False)
    if len(flat) < count and not content:
        if count * flat.itemsize > MAX_FILL:
            raise FormatError(f"a tensor inflates to shape {shape}, past the limit of 64 MiB")
        last = flat[-1] if len(flat) else b"" if flat.dtype == object else 0
        given, flat = flat, np.empty(count, flat.dtype)
        flat[: len(given)], flat[len(given) :] = given, last
    if len(flat) != count:
        raise ValueError(f"a tensor has shape {shape} and {len(flat)} values")
    return flat.reshape(shape)


def _split(content: bytes, count: int) -> list[bytes]:
    """Strings stored as every length, and then every string."""
    at, sizes = 0, []
    for _ in range(min(count, len(content))):
        size, at = wire.read_varint(content, at)
        sizes.append(size)
    if at + sum(sizes) != len(content):
        raise ValueError("the lengths of a tensor's strings do not add up")
    return split(content, offsets_of(sizes) + at)
