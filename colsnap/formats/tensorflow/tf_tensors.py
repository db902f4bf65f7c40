"""TensorProtos as the rows of a column, and back."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.chunk import Chunk, expand, offsets_of
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.protobuf import arrays, proto, wire
from colsnap.codecs.protobuf.arrays import Arrays
from colsnap.codecs.protobuf.wire import IrregularError, Parts, Spans, Strings, require
from colsnap.codecs.tensors import Array
from colsnap.errors import FormatError
from colsnap.formats.tensorflow.tf_messages import CODES, DTYPES, dtype_of, messages, shape_message

_RAGGED, _SPARSE_PART = b"RaggedTensorVariant", b"tensorflow::Tensor"  # names of variants
_MAX_FILL = 64 << 20  # the bytes that a tensor may imply by repeating its last value
_MAX_ITEMS = 2**40
_MAX_RANK = 63  # NumPy's limit, less one for a batch

# The typed fields that are laid out as `content` is, with the type of their values.
_FLOATS = {"floats": "f4", "doubles": "f8", "complex64s": "f4", "complex128s": "f8"}
_BAD_LENGTHS = "the lengths of a tensor's strings do not add up"


def read(protos: Spans) -> Arrays:
    """The dense tensors in some TensorProtos. Raises ValueError if one is malformed."""
    return protos.read(_read, _rewritten)


def _read(protos: Spans) -> Arrays:
    codes, shapes, content, rest = protos.leading(0x08, 0x12, 0x22)
    code = int(codes[0])
    require(code in DTYPES and (codes == code).all(), "a tensor has another dtype than the others")
    if not rest.sizes.any():
        return from_content(dtype_of(code), shapes, content)
    dtype, field = DTYPES[code]
    tag = messages.Tensor.DESCRIPTOR.fields_by_name[field].number << 3 | 2
    require(tag < 0x80 and not content.sizes.any())
    items: Any
    if dtype in ("bytes", "variant"):
        strings, offsets = rest.repeated(tag)
        items = strings.copy()
    elif field in _FLOATS:
        items, offsets = arrays.numbers(dtype, *rest.fields(tag))
    else:
        integers, offsets = wire.unpack_varints(rest.fields(tag)[0].copy())
        items = _typed(integers, dtype, field)
    return _checked(Arrays(dtype, _shapes(shapes), items, offsets))


def from_content(dtype: str, shapes: Spans, content: Spans) -> Arrays:
    """Tensors from their TensorShapeProtos and their contents."""
    sizes = _shapes(shapes)
    if dtype not in ("bytes", "variant"):
        return _checked(Arrays(dtype, sizes, *arrays.numbers(dtype, content)))
    counts = np.abs(sizes).prod(1)
    return Arrays(dtype, sizes, _strings(content, counts), offsets_of(counts))


def _shapes(protos: Spans) -> Array:
    dimensions, offsets = protos.repeated(0x12)
    shapes = arrays.shapes_of(dimensions.fields(0x08)[0], offsets)
    require(shapes.shape[1] <= _MAX_RANK, "a tensor's shape is impossible")
    _refuse_shapes(shapes, shapes.clip(1).prod(1, float) > _MAX_ITEMS, "which is too large")
    return shapes


def _checked(tensors: Arrays) -> Arrays:
    wrong = arrays.counts_of(tensors.shapes) != tensors.counts
    _refuse_shapes(tensors.shapes, wrong, "and another number of values")
    return tensors


def _refuse_shapes(shapes: Array, wrong: Array, problem: str) -> None:
    if wrong.any():
        shape = [size for size in shapes[wrong][0].tolist() if size >= 0]
        raise IrregularError(f"a tensor has shape {shape}, {problem}")


def _typed(values: Any, dtype: str, field: str) -> Array:
    """The numbers that the values of a typed field stand for."""
    stored = "uint16" if field == "halves" else _FLOATS.get(field, numpy_dtype(dtype))
    found = np.asarray(values, np.uint64 if dtype == "uint64" else None)
    return found.astype(stored, copy=False).view(numpy_dtype(dtype))


def _strings(content: Spans, counts: Array) -> Strings:
    """The items of tensors that each hold `counts` lengths, and then as many strings."""
    data = content.data
    if (counts == 1).all():
        sizes, starts = wire.varints_at(data, content.starts)
        require(((sizes >= 0) & (sizes == content.stops - starts)).all(), _BAD_LENGTHS)
        return Spans(data, starts, content.stops).copy()
    # A length takes at most 5 bytes, so the last one ends within these.
    reach = np.minimum(content.starts + 5 * counts, content.stops)
    heads = Spans(data, content.starts, reach).copy()
    ends = np.append(0, np.flatnonzero(heads.values < 0x80) + 1)
    before = np.searchsorted(ends, heads.offsets, "right") - 1
    require((np.diff(before) >= counts).all(), _BAD_LENGTHS)
    starts = content.starts + (ends[before[:-1] + counts] - heads.offsets[:-1]).clip(0)
    sizes, firsts = wire.unpack_varints(Spans(data, content.starts, starts).copy())
    bodies, offsets = Spans(data, starts, content.stops).copy(), offsets_of(sizes)
    require((sizes.view(np.uint64) <= wire.MAX_MESSAGE).all(), _BAD_LENGTHS)
    require((offsets[firsts] == bodies.offsets).all(), _BAD_LENGTHS)
    return Strings(bodies.values, offsets)


def _rewritten(data: bytes) -> bytes:
    """Any TensorProto with all its values in `content`. A typed field repeats its last value."""
    tensor = proto.parse(messages.Tensor, data)
    if not tensor.dtype:
        raise ValueError("a tensor has no dtype")
    dtype, field = dtype_of(tensor.dtype), DTYPES[tensor.dtype][1]
    shape = tuple(dimension.size for dimension in tensor.shape.dim)
    if tensor.shape.unknown_rank or min(shape, default=0) < 0:
        raise ValueError("a tensor's shape is not fully known")

    def missing(given: int, size: int) -> int:
        if (count := math.prod(shape) - given) * size > _MAX_FILL:
            raise FormatError(f"a tensor inflates to shape {shape}, past the limit of 64 MiB")
        return count

    content, values = tensor.content, getattr(tensor, field)[:]
    if not content and dtype in ("bytes", "variant"):
        last = values[-1] if values else b""
        values += [last] * missing(len(values), len(last) + 8)
        content = b"".join([*map(wire.varint, map(len, values)), *values])
    elif not content:
        size = numpy_dtype(dtype).itemsize
        content = values if field == "float8s" else _typed(values, dtype, field).tobytes()
        content += (content[-size:] or bytes(size)) * missing(len(content) // size, size)
    usual = messages.Tensor(dtype=tensor.dtype, shape=shape_message(shape), content=content)
    return bytes(usual.SerializeToString())


def decode(protos: Spans, wanted: Column) -> Chunk:
    """The rows in some TensorProtos. Raises ValueError if one is malformed.

    `wanted` is the column of the spec, or of the rows so far. If it is of variants, ragged and
    sparse tensors stay unopened, as others do.
    """
    found = read(protos)
    if found.dtype != "variant":
        return as_chunk("dense", [found], wanted)
    if wanted.dtype != "variant" and (opened := _opened(found, wanted)):
        return as_chunk(*opened, wanted)
    return arrays.of_bytes(Column("variant"), protos.copy())


def as_chunk(kind: str, tensors: list[Arrays], wanted: Column) -> Chunk:
    """Rows in their narrowest column. It allows any rank if theirs is not that of `wanted`."""
    column = arrays.column_of(kind, tensors)
    if column.base == wanted.base and (wanted.shape is None or not wanted.join(column)):
        column = replace(column, shape=None)
    return arrays.to_chunk(column, tensors, owned=True)


def _opened(variants: Arrays, wanted: Column) -> tuple[str, list[Arrays]] | None:
    """The kind and tensors of rows whose variants are those of ragged or sparse tensors."""
    if not variants.counts.all() or (variants.shapes < 0).any():
        return None
    names, protos, offsets = variants.items.spans().read(
        _variants, lambda data: proto.parse(messages.VariantData, data).SerializeToString()
    )
    width, batches = int(offsets[1]), variants.shapes
    if not 0 < width <= _MAX_RANK or (np.diff(offsets) != width).any():
        return None
    if names == [_RAGGED]:
        *levels, values = (read(protos[at::width]) for at in range(width))
        found = "ragged", _ragged(levels, values, batches, wanted.splits_dtype)
    elif names == [_SPARSE_PART] and width == 1 and np.unique(batches[:, -1:]).tolist() == [3]:
        indices, values, sizes = (read(protos[at::3]) for at in range(3))
        found = "sparse", _sparse(indices, sizes, values, batches[:, :-1])
    else:
        return None
    return None if values.dtype == "variant" else found


def _variants(variants: Spans) -> tuple[list[bytes], Spans, Array]:
    names, _, rest = variants.leading(0x0A, 0x12)
    return names.copy().distinct()[0], *rest.repeated(0x1A)


def _ragged(levels: list[Arrays], values: Arrays, batches: Array, dtype: str) -> list[Arrays]:
    """Ragged rows. Each is made of the tensors that `Dataset.batch` put side by side."""
    if not levels and not batches.size:
        return [values]
    inner = arrays.row_lengths(levels, values)
    if not batches.size:
        return [*levels, values]
    sizes = levels[0].counts - 1 if levels else values.shapes[:, 0]
    dtype = levels[0].dtype if levels else dtype
    starts, outer = offsets_of(batches.prod(1)), []
    for axis in range(1, batches.shape[1]):
        counts = batches[:, :axis].prod(1)
        outer.append((np.repeat(batches[:, axis], counts), offsets_of(counts)))
    rows = [*outer, (sizes, starts), *((lengths, offsets[starts]) for lengths, offsets in inner)]
    return [*(arrays.splits_of(*level, dtype) for level in rows), _concatenated(values, starts)]


def _concatenated(tensors: Arrays, starts: Array) -> Arrays:
    """Runs of tensors, each joined along the first dimension. An empty one fits any others."""
    owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    filled = np.flatnonzero(tensors.shapes[:, 0])
    shapes = tensors.shapes[starts[:-1]]
    shapes[owners[filled]] = tensors.shapes[filled]
    alike = shapes[owners[filled], 1:] == tensors.shapes[filled, 1:]
    require(alike.all(), "the ragged tensors of a batch differ in shape")
    shapes[:, 0] = np.add.reduceat(tensors.shapes[:, 0], starts[:-1])
    return Arrays(tensors.dtype, shapes, tensors.items, tensors.offsets[starts])


def _sparse(indices: Arrays, sizes: Arrays, values: Arrays, batches: Array) -> list[Arrays]:
    """The same for sparse rows. Each dimension gets the largest size that any in the batch has."""
    arrays.check_sparse(indices, sizes, values)
    if not batches.size:
        return [indices, sizes, values]
    rank, counts = int(sizes.counts[0]), batches.prod(1)
    require((sizes.counts == rank).all(), "the sparse tensors of a batch differ in rank")
    number, starts = expand(np.zeros_like(counts), counts), offsets_of(counts)
    places = np.empty((len(number), batches.shape[1]), np.int64)
    for axis in reversed(range(batches.shape[1])):
        number, places[:, axis] = np.divmod(number, np.repeat(batches[:, axis], counts))
    within = indices.items.reshape(values.offsets[-1], rank)
    whole = np.hstack([np.repeat(places, values.counts, 0), within])
    largest = np.maximum.reduceat(arrays.shapes_of(sizes.items, sizes.offsets), starts[:-1])
    shapes, offsets = np.hstack([batches, largest]), values.offsets[starts]
    rank = shapes.shape[1]
    index_shapes = np.column_stack([np.diff(offsets), np.full(len(shapes), rank)])
    return [
        Arrays("int64", index_shapes, whole.ravel(), offsets * rank),
        arrays.vectors("int64", shapes.ravel(), np.arange(len(shapes) + 1) * rank),
        arrays.vectors(values.dtype, values.items, offsets),
    ]


class Encoded(NamedTuple):
    """A TensorProto for each of some rows, in pieces."""

    code: int
    shapes: Parts
    content: Parts

    def protos(self) -> Parts:
        """The whole messages."""
        head = bytes([0x08, self.code])
        return [head, *wire.field(0x12, self.shapes), *wire.field(0x22, self.content)]


def encode(chunk: Chunk) -> Encoded:
    """Rows of which none is None. Raises ValueError for a `Variant` that holds none."""
    column, tensors = chunk.column, arrays.of_chunk(chunk)
    if column.dtype == "variant":
        tensors = [read(tensors[0].items.spans())]
        require(tensors[0].dtype == "variant", "a Variant holds no variant tensor")
    if column.kind == "dense":
        return _dense(tensors[0])
    fields = [wire.field(0x1A, _dense(tensor).protos()) for tensor in tensors]
    variants = [[*wire.field(0x0A, [_RAGGED]), *(p for f in fields for p in f)]]
    if column.kind == "sparse":
        variants = [[*wire.field(0x0A, [_SPARSE_PART]), *fields[at]] for at in (0, 2, 1)]
    lengths = [wire.number_parts(wire.size_of(variant)) for variant in variants]
    content = [part for parts in (*lengths, *variants) for part in parts]
    shape = shape_message((3,) if column.kind == "sparse" else ()).SerializeToString()
    return Encoded(CODES["variant"], [shape], content)


def _dense(tensors: Arrays) -> Encoded:
    shapes = arrays.shape_parts(tensors.shapes, lambda size: wire.field(0x12, [b"\x08", *size]))
    content: Parts = [tensors.raw()]
    if isinstance(tensors.items, Strings):
        content.insert(0, wire.varints(tensors.items.sizes).grouped(tensors.offsets))
    return Encoded(CODES[tensors.dtype], shapes, content)
