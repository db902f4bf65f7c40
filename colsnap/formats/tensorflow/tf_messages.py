"""The protobuf messages and dtypes that TensorFlow's dataset files are made of."""

from __future__ import annotations

from typing import Any

from colsnap.codecs.protobuf import proto
from colsnap.errors import FormatError

messages = proto.declare(
    Metadata="""1 string graph_hash, 2 string run_id, 3 int64 creation_timestamp, 4 int64 version,
        5 int32[] dtype, 6 int64 num_elements, 1000 bool finalized""",
    DistributedMetadata="1 bytes element_spec, 2 string compression",
    Shape="2 Dim[] dim, 3 bool unknown_rank",
    Dim="1 int64 size",
    Tensor="""1 int32 dtype, 2 Shape shape, 4 bytes content, 5 float[] floats, 6 double[] doubles,
        7 int32[] ints, 8 bytes[] strings, 9 float[] complex64s, 10 int64[] int64s, 11 bool[] bools,
        12 double[] complex128s, 13 int32[] halves, 15 bytes[] variants, 16 uint32[] uint32s,
        17 uint64[] uint64s, 18 bytes float8s""",
    VariantData="1 bytes type_name, 2 bytes metadata, 3 bytes[] tensors",
    Value="""12 sint64? integer, 31 Shape shape, 32 int32? dtype, 33 TensorSpec tensor,
        34 TypeSpec typed, 52 Tuple tuple, 53 Dict dict, 54 NamedTuple named_tuple""",
    Tuple="1 Value[] values",
    Dict="1 Pair[] pairs",
    NamedTuple="1 string name, 2 Pair[] pairs",
    Pair="1 string key, 2 Value value",
    TensorSpec="2 Shape shape, 3 int32 dtype",
    TypeSpec="1 int32 kind, 2 Value state, 3 string name",
)

STRING, VARIANT = 7, 21

# DataType values, with colsnap's name for each and the field that holds it outside `content`.
DTYPES = {
    1: ("float32", "floats"),
    2: ("float64", "doubles"),
    3: ("int32", "ints"),
    4: ("uint8", "ints"),
    5: ("int16", "ints"),
    6: ("int8", "ints"),
    STRING: ("bytes", "strings"),
    8: ("complex64", "complex64s"),
    9: ("int64", "int64s"),
    10: ("bool", "bools"),
    11: ("qint8", "ints"),
    12: ("quint8", "ints"),
    13: ("qint32", "ints"),
    14: ("bfloat16", "halves"),
    15: ("qint16", "ints"),
    16: ("quint16", "ints"),
    17: ("uint16", "ints"),
    18: ("complex128", "complex128s"),
    19: ("float16", "halves"),
    VARIANT: ("variant", "variants"),
    22: ("uint32", "uint32s"),
    23: ("uint64", "uint64s"),
    24: ("float8_e5m2", "float8s"),
    25: ("float8_e4m3fn", "float8s"),
    26: ("float8_e4m3fnuz", "float8s"),
    27: ("float8_e4m3b11fnuz", "float8s"),
    28: ("float8_e5m2fnuz", "float8s"),
    29: ("int4", "ints"),
    30: ("uint4", "ints"),
    31: ("int2", "ints"),
    32: ("uint2", "ints"),
    33: ("float4_e2m1fn", "float8s"),
}
CODES = {name: code for code, (name, _) in DTYPES.items()} | {"str": STRING}


def dtype_of(code: int) -> str:
    """colsnap's name for a DataType."""
    if code not in DTYPES:
        what = "resource handles" if code == 20 else f"TensorFlow's dtype {code}"
        raise FormatError(f"{what} cannot be stored")
    return DTYPES[code][0]


def shape_message(shape: tuple[int | None, ...] | None) -> Any:
    """A TensorShapeProto."""
    if shape is None:
        return messages.Shape(unknown_rank=True)
    return messages.Shape(dim=[{"size": -1 if size is None else size} for size in shape])
