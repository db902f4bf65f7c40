"""TensorProtos as rows of a column.

Dense, ragged and sparse tensors, as TensorFlow usually lays them out, become a chunk in a few array
operations. Everything else goes through the protobuf library, one tensor at a time.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from colsnap.codecs.chunk import Chunk, offsets_of, split
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array, Ragged, Sparse, Variant
from colsnap.errors import FormatError
from colsnap.formats import wire
from colsnap.formats.tf_messages import DTYPES, STRING, VARIANT, dtype_of, messages, parse
from colsnap.formats.wire import IrregularError, Parts, Spans, Strings

RAGGED_NAME, TENSOR_NAME = "RaggedTensorVariant", "tensorflow::Tensor"
MAX_FILL = 64 << 20  # the bytes that a tensor may imply by repeating its last value

_RAW_TAGS = {"floats": 0x2A, "doubles": 0x32}  # typed fields that are laid out as `content` is
_VARINT_TAGS = {"ints": 0x3A, "int64s": 0x52}
_STORED_AS = {"halves": "uint16", "complex64s": "float32", "complex128s": "float64"}


def decode(protos: Spans, wanted: Column | None = None) -> tuple[str, Chunk | list[Any]]:
    """The dtype and rows of some TensorProtos. Raises ValueError if one is malformed.

    If the `wanted` column is of variants, ragged and sparse tensors stay unopened, as others do.
    """
    try:
        chunk = _decode_together(protos, wanted is not None and wanted.dtype == "variant")
        return chunk.column.dtype, chunk
    except IrregularError:
        pass
    dtypes, rows = zip(*(_decode_one(proto, wanted) for proto in protos.tolist()), strict=True)
    if len(set(dtypes)) > 1:
        raise ValueError(f"a tensor holds {dtypes[-1]}, and those before it {dtypes[0]}")
    return dtypes[0], list(rows)


def proto_parts(code: int, shapes: Parts, content: Parts) -> Parts:
    """TensorProtos from their TensorShapeProtos and their contents."""
    return [bytes([0x08, code]), *wire.field(0x12, shapes), *wire.field(0x22, content)]


class _Arrays(NamedTuple):
    """Dense tensors of one dtype and rank."""

    dtype: str
    shapes: Array
    counts: Array  # of each tensor's items
    items: Any  # end to end: an array of numbers, or `Strings`

    def blob_parts(self) -> Parts:
        """Each tensor as a field of a blob; see `codecs.blobs`."""
        dims = [part for sizes in self.shapes.T for part in wire.number_parts(sizes)]
        offsets = offsets_of(self.counts)
        if isinstance(self.items, Strings):
            fields = wire.join(wire.field(0x1A, [self.items]), int(offsets[-1]))
            content: Parts = [fields.grouped(offsets)]
        else:
            raw = Strings(self.items.view(np.uint8), offsets * self.items.itemsize)
            content = wire.field(0x12, [raw])
        return wire.field(0x0A, [*wire.field(0x0A, dims), *content])


def _decode_together(protos: Spans, opaque: bool) -> Chunk:
    arrays = _arrays(protos)
    dtype, shapes, counts, items = arrays
    if dtype != "variant":
        return _dense(arrays)
    if not opaque and not shapes.shape[1]:
        return _ragged(*_opened(items.spans(), RAGGED_NAME))
    if not opaque and shapes.shape[1] == 1 and (counts == 3).all():
        parts = [_opened(items.spans()[i::3], TENSOR_NAME) for i in range(3)]
        if all(len(part) == 1 for part in parts):
            return _sparse(*(part[0] for part in parts))
    raise IrregularError


def _arrays(protos: Spans) -> _Arrays:
    data = protos.data
    code = int(wire.varints_at(data, protos.starts[:1] + 1)[0][0])
    if code not in DTYPES:
        raise IrregularError
    dtype, typed = DTYPES[code]
    tag = _RAW_TAGS.get(typed) or _VARINT_TAGS.get(typed)
    try:
        codes, heads, content, *listed = protos.fields(0x08, 0x12, 0x22, *([tag] if tag else []))
    except IrregularError:
        if code != STRING:
            raise
        sizes, starts = wire.varints_at(data, protos.starts + 3)  # of the shape
        ends = np.minimum(starts + sizes.clip(0, wire.MAX_MESSAGE), protos.stops)
        codes, heads = Spans(data, protos.starts, ends).fields(0x08, 0x12)
        content, listed = None, [*Spans(data, ends, protos.stops).repeated(0x42)]
    if (codes != code).any():
        raise IrregularError
    shapes = _shapes(heads)
    counts = shapes.prod(1)
    items: Any
    if content is None:
        items, found = listed[0].copy(), np.diff(listed[1])
    elif code in (STRING, VARIANT):
        items, found = _strings(content, counts), counts
    elif not listed or not listed[0].found.any():
        items, found = _raw(dtype, content)
    elif content.found.any():
        raise IrregularError
    elif typed in _RAW_TAGS:
        items, found = _raw(dtype, listed[0])
    else:
        numbers, offsets = wire.unpack_varints(listed[0].copy())
        items, found = numbers.astype(numpy_dtype(dtype)), np.diff(offsets)
    if (found != counts).any():
        raise IrregularError
    return _Arrays(dtype, shapes, counts, items)


def _shapes(protos: Spans) -> Array:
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
    return shapes


def _raw(dtype: str, content: Spans) -> tuple[Array, Array]:
    item = numpy_dtype(dtype)
    counts, spare = np.divmod(content.sizes, item.itemsize)
    if spare.any():
        raise IrregularError
    return content.copy().values.view(item), counts


def _strings(content: Spans, counts: Array) -> Strings:
    """The items of tensors that each hold `counts` lengths, and then as many strings."""
    data = content.data
    if (counts == 1).all():
        sizes, starts = wire.varints_at(data, content.starts)
        if (sizes < 0).any() or (sizes != content.stops - starts).any():
            raise IrregularError
        return Spans(data, starts, content.stops).copy()
    # A length takes at most 5 bytes, so the last one ends within these.
    reach = np.minimum(content.starts + 5 * counts, content.stops)
    heads = Spans(data, content.starts, reach).copy()
    ends = np.append(0, np.flatnonzero(heads.values < 0x80) + 1)
    before = np.searchsorted(ends, heads.offsets, "right") - 1
    if (np.diff(before) < counts).any():
        raise IrregularError
    starts = content.starts + (ends[before[:-1] + counts] - heads.offsets[:-1]).clip(0)
    sizes, firsts = wire.unpack_varints(Spans(data, content.starts, starts).copy())
    bodies, offsets = Spans(data, starts, content.stops).copy(), offsets_of(sizes)
    if (sizes.view(np.uint64) > wire.MAX_MESSAGE).any() or (
        offsets[firsts] != bodies.offsets
    ).any():
        raise IrregularError
    return Strings(bodies.values, offsets)


def _opened(variants: Spans, name: str) -> list[_Arrays]:
    """The tensors in variants of this name, which each hold as many."""
    count = len(parse(messages.VariantData, variants[:1].tolist()[0]).tensors)
    if not 0 < count <= 32:
        raise IrregularError
    names, _, *tensors = variants.fields(0x0A, 0x12, *[0x1A] * count)
    if names.copy().distinct()[0] != [name.encode()] or not tensors[-1].found.all():
        raise IrregularError
    arrays = list(map(_arrays, tensors))
    if arrays[-1].dtype == "variant":
        raise IrregularError
    return arrays


def _common(shapes: Array) -> tuple[int | None, ...]:
    same = (shapes == shapes[0]).all(0)
    return tuple(n if s else None for n, s in zip(shapes[0].tolist(), same, strict=True))


def _blobs(column: Column, tensors: list[_Arrays]) -> Chunk:
    count = len(tensors[0].counts)
    blobs = wire.join([part for tensor in tensors for part in tensor.blob_parts()], count)
    return Chunk(column, count, blobs.values, blobs.offsets)


def _dense(arrays: _Arrays) -> Chunk:
    dtype, shapes, counts, items = arrays
    column = Column(dtype, _common(shapes))
    if column.form == "blob":
        return _blobs(column, [arrays])
    if column.form == "bytes":
        return Chunk(column, len(counts), items.values, items.offsets)
    offsets = offsets_of(counts) if None in column.dims else None
    return Chunk(column, len(counts), items, offsets, shapes if column.stores_shapes else None)


def _ragged(*tensors: _Arrays) -> Chunk:
    *levels, flat = tensors
    if not levels:  # no ragged dimension, as in rows of tokens
        return _dense(flat)
    splits_dtype = levels[0].dtype
    if splits_dtype not in ("int32", "int64") or not flat.shapes.shape[1]:
        raise IrregularError
    sizes = flat.shapes[:, 0]
    for dtype, shapes, counts, splits in reversed(levels):
        if dtype != splits_dtype or shapes.shape[1] != 1 or not counts.all():
            raise IrregularError
        ends = counts.cumsum()
        falls = splits[1:] < splits[:-1]
        falls[ends[:-1] - 1] = False  # from one tensor to the next
        if falls.any() or splits[ends - counts].any() or (splits[ends - 1] != sizes).any():
            raise IrregularError
        sizes = counts - 1
    shape = (*_common(sizes[:, None]), *[None] * len(levels), *_common(flat.shapes[:, 1:]))
    column = Column(
        flat.dtype, shape, kind="ragged", ragged_rank=len(levels), splits_dtype=splits_dtype
    )
    return _blobs(column, list(tensors))


def _sparse(indices: _Arrays, values: _Arrays, sizes: _Arrays) -> Chunk:
    rank = int(sizes.counts[0])
    if (
        (indices.dtype, sizes.dtype) != ("int64", "int64")
        or [part.shapes.shape[1] for part in (indices, values, sizes)] != [2, 1, 1]
        or not 0 < rank <= 32
        or (sizes.counts != rank).any()
        or (indices.shapes != np.stack([values.counts, sizes.counts], 1)).any()
        or (sizes.items < 0).any()
    ):
        raise IrregularError
    column = Column(values.dtype, _common(sizes.items.reshape(-1, rank)), kind="sparse")
    return _blobs(column, [indices, sizes, values])


def _decode_one(proto: bytes, wanted: Column | None) -> tuple[str, Any]:
    tensor = parse(messages.Tensor, proto)
    if tensor.dtype != VARIANT:
        array = to_array(tensor)
        return dtype_of(tensor.dtype), array if array.ndim or array.dtype != object else array[()]
    shape = _shape(tensor)
    if wanted is None or wanted.dtype != "variant":
        items = [parse(messages.VariantData, item) for item in to_array(tensor).ravel()]
        found = {(item.type_name, len(item.tensors)) for item in items}
        is_ragged = {name for name, _ in found} == {RAGGED_NAME} and min(found)[1] > 0
        if is_ragged or (found == {(TENSOR_NAME, 1)} and shape[-1:] == (3,)):
            codes = {item.tensors[-1].dtype for item in (items if is_ragged else items[1::3])}
            if len(codes) == 1 and (code := codes.pop()) != VARIANT:
                parts = [list(map(to_array, item.tensors)) for item in items]
                if is_ragged:
                    return dtype_of(code), _stack_ragged(parts, shape, wanted)
                return dtype_of(code), _stack_sparse([part for (part,) in parts], shape[:-1])
    return "variant", Variant(proto)


def _nest(arrays: list[Array]) -> Any:
    """A ragged tensor from its row splits, outermost first, and its values."""
    ragged: Any = arrays[-1]
    for splits in reversed(arrays[:-1]):
        ragged = Ragged(ragged, splits)
    return ragged


def _stack_ragged(parts: list[list[Array]], batch: tuple[int, ...], wanted: Column | None) -> Any:
    """One ragged tensor from those that `Dataset.batch` put side by side in this shape."""
    rows = list(map(_nest, parts))
    if not batch:
        return rows[0]
    if len({(len(part), part[-1].ndim) for part in parts}) > 1 or not parts[0][-1].ndim:
        raise ValueError("the ragged tensors of a batch differ in rank, or have none")
    *levels, flats = zip(*parts, strict=True)
    lengths = [np.full(math.prod(batch[:axis]), batch[axis]) for axis in range(1, len(batch))]
    lengths.append(np.array(list(map(len, rows))))
    lengths += [np.concatenate(list(map(np.diff, level))) for level in levels]
    # Rows with no ragged dimension do not say what dtype the splits have.
    dtype = levels[0][0].dtype if levels else wanted.splits_dtype if wanted else "int64"
    flat = np.concatenate([flat for flat in flats if len(flat)] or flats[:1])
    return _nest([*(offsets_of(sizes).astype(dtype) for sizes in lengths), flat])


def _stack_sparse(parts: list[Array], batch: tuple[int, ...]) -> Sparse:
    """The same for sparse tensors. Each dimension gets the largest size that any of them has."""
    rows = list(map(Sparse, parts[::3], parts[1::3], parts[2::3]))
    if not batch:
        return rows[0]
    if len({len(row.dense_shape) for row in rows}) > 1:
        raise ValueError("the sparse tensors of a batch differ in rank")
    owners = np.repeat(np.arange(len(rows)), [len(row.values) for row in rows])
    within = np.concatenate([row.indices for row in rows])
    return Sparse(
        np.column_stack([*np.unravel_index(owners, batch), within]),
        np.concatenate([row.values for row in rows]),
        [*batch, *np.max([row.dense_shape for row in rows], 0)],
    )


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
