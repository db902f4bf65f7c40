"""TensorFlow's element specs as colsnap's, and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from colsnap.codecs import nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.column import NONE, Column
from colsnap.codecs.protobuf import proto
from colsnap.errors import FormatError, SpecError
from colsnap.formats.tensorflow.tf_messages import CODES, dtype_of, messages, shape_message

_SPARSE, _RAGGED, _REGISTERED = 1, 3, 12
_OPAQUE = (4, 5, 7)  # tensor arrays, datasets and optionals are stored as one variant
_NONE_NAME = "tf.NoneTensorSpec"
_MAX_DEPTH = 30  # protobuf parses 100 levels, and each level of a dict takes three


def component_order(spec: Spec) -> list[int]:
    """For each tensor that TensorFlow stores, its place among the leaves of `spec`.

    TensorFlow takes a dict's keys in sorted order, and stores nothing for a None.
    """
    columns = list(nest.flatten(spec).values())

    def walk(node: Any) -> Iterator[int]:
        items = nest.children(node)
        if items is None:
            yield node
            return
        keys = list(items)
        if not isinstance(node, tuple):
            keys.sort(key=lambda key: (isinstance(key, str), key))
        for key in keys:
            yield from walk(items[key])

    return [i for i in walk(nest.unflatten(spec, range(len(columns)))) if columns[i] != NONE]


def from_tensorflow(leaf: Any) -> Any:
    """A leaf of a TensorFlow dataset's `element_spec` as a column. Any other leaf as it is."""
    kind = type(leaf).__name__
    if kind == "NoneTensorSpec":
        return NONE
    if kind == "DType" and hasattr(leaf, "as_datatype_enum"):
        return Column(dtype_of(leaf.as_datatype_enum))
    if kind in ("OptionalSpec", "TensorArraySpec", "DatasetSpec"):
        return Column("variant")
    if kind not in ("TensorSpec", "RaggedTensorSpec", "SparseTensorSpec"):
        return leaf
    shape, options = leaf.shape.as_proto(), dict[str, Any]()
    if kind == "SparseTensorSpec":
        options = {"kind": "sparse"}
    elif getattr(leaf, "ragged_rank", 0):
        splits = leaf.row_splits_dtype.name
        options = {"kind": "ragged", "ragged_rank": leaf.ragged_rank, "splits_dtype": splits}
    return _column(leaf.dtype.as_datatype_enum, shape, **options)


def decode(data: bytes) -> Any:
    """The spec in a StructuredValue. Raises ValueError if there is none."""
    return _decode(proto.parse(messages.Value, data))


def _decode(value: Any) -> Any:
    if value.HasField("tensor"):
        return _column(value.tensor.dtype, value.tensor.shape)
    if value.HasField("tuple"):
        return tuple(map(_decode, value.tuple.values))
    if value.HasField("dict"):
        pairs = sorted(value.dict.pairs, key=lambda pair: pair.key)
        return {pair.key: _decode(pair.value) for pair in pairs}
    if value.HasField("named_tuple"):
        pairs = value.named_tuple.pairs
        kind = nest.named_tuple(value.named_tuple.name, tuple(pair.key for pair in pairs))
        return kind._make(_decode(pair.value) for pair in pairs)
    if not value.HasField("typed"):
        raise ValueError("it holds something other than an element spec")
    kind, state = value.typed.kind, value.typed.state.tuple.values
    if kind == _SPARSE:
        shape, dtype = state
        return _column(dtype.dtype, shape.shape, kind="sparse")
    if kind == _RAGGED:
        shape, dtype, rank, splits = state
        if rank.integer <= 0:
            return _column(dtype.dtype, shape.shape)
        options = {"ragged_rank": rank.integer, "splits_dtype": dtype_of(splits.dtype)}
        return _column(dtype.dtype, shape.shape, kind="ragged", **options)
    if value.typed.name == _NONE_NAME:
        return NONE
    if kind in _OPAQUE:
        return Column("variant")
    raise FormatError(
        f"elements hold a {value.typed.name or kind!r}, which has no column type; "
        "give a spec with one leaf for each stored tensor"
    )


def _column(code: int, shape: Any, **options: Any) -> Column:
    if (dtype := dtype_of(code)) == "variant":
        return Column(dtype)
    sizes = tuple(None if dim.size < 0 else dim.size for dim in shape.dim)
    return Column(dtype, None if shape.unknown_rank else sizes, **options)


def encode(spec: Spec) -> bytes:
    """A spec whose columns TensorFlow has types for, as a StructuredValue."""
    return bytes(messages.Value(**_encode(spec, 0)).SerializeToString())


def _encode(node: Any, depth: int) -> dict[str, Any]:
    items = nest.children(node)
    if items is None:
        return _encode_column(node)
    if depth == _MAX_DEPTH:
        raise SpecError(f"TensorFlow cannot load elements nested over {_MAX_DEPTH} levels deep")
    values = [_encode(item, depth + 1) for item in items.values()]
    if isinstance(node, tuple) and not hasattr(node, "_fields"):
        return {"tuple": {"values": values}}
    for key in items:
        if not isinstance(key, str):
            raise SpecError(f"column {key!r}: TensorFlow's specs have only strings for dict keys")
    pairs = [{"key": key, "value": value} for key, value in zip(items, values, strict=True)]
    if isinstance(node, tuple):
        return {"named_tuple": {"name": type(node).__name__, "pairs": pairs}}
    return {"dict": {"pairs": pairs}}


def _encode_column(column: Column) -> dict[str, Any]:
    if column.dtype is None:
        return {"typed": {"kind": _REGISTERED, "state": {"tuple": {}}, "name": _NONE_NAME}}
    code = CODES[column.dtype]
    shape = shape_message(None if column.dtype == "variant" else column.shape)
    if column.kind == "dense":
        return {"tensor": {"shape": shape, "dtype": code}}
    state = [{"shape": shape}, {"dtype": code}]
    if column.kind == "ragged":
        state += [{"integer": column.ragged_rank}, {"dtype": CODES[column.splits_dtype]}]
    kind = _RAGGED if column.kind == "ragged" else _SPARSE
    return {"typed": {"kind": kind, "state": {"tuple": {"values": state}}}}
