"""Sample rows of every leaf kind, and exact comparison of what comes back."""

import datetime
import decimal
from collections import namedtuple

import ml_dtypes
import numpy as np

import colsnap
from colsnap.codecs import nest

Box = namedtuple("Box", ["y", "x"])

DTYPES = [
    *["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"],
    *["float16", "float32", "float64"],
    *["complex64", "complex128", "datetime64[ns]", "timedelta64[s]"],
    *[ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
]


def random_bits(rng, dtype, shape):
    """Any bit pattern, so NaNs with payloads too."""
    dtype = np.dtype(dtype)
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)[()]


def _ragged(rng, i):
    inner = colsnap.Ragged(np.arange(i % 4 * 2, dtype="f4").reshape(-1, 2), [0, 0, i % 4])
    return colsnap.Ragged(inner, [0, 1, 1, 2])


KINDS = {
    "scalar": lambda rng, i: np.int64(i - 3),
    "wide": lambda rng, i: np.int64(i**7),
    "fixed": lambda rng, i: random_bits(rng, "f4", (2, 3)),
    "smooth": lambda rng, i: np.full((20, 30), i % 200, "i4"),
    "large": lambda rng, i: np.full(17_000, i % 251, "u1"),
    "bfloat16": lambda rng, i: random_bits(rng, ml_dtypes.bfloat16, (3,)),
    "time": lambda rng, i: np.datetime64(i * 1000, "ms"),
    "hollow": lambda rng, i: np.zeros((2, 0), "i2"),
    "tokens": lambda rng, i: rng.integers(0, 9, i % 5 * 90, "i4"),
    "boxes": lambda rng, i: np.full((i % 3 * 9, 4), i, "f8"),
    "late_variable": lambda rng, i: np.arange(3 if i < 7 else i % 5, dtype="u2"),
    "bytes": lambda rng, i: b"\0ab\xff" * (i % 7 * 11) + b"\0" * (i % 2),
    "text": lambda rng, i: "é☃ plain " * (i % 4 * 9) if i % 2 else f"row {i}",
    "strings": lambda rng, i: np.array([[b"a\0", b""]] * (i % 3), object).reshape(-1, 2),
    "texts": lambda rng, i: np.array(["ü", "x" * i], object),
    "ragged": _ragged,
    "sparse": lambda rng, i: colsnap.Sparse([[0, i]], np.array([i], "i2"), [2, i + 1]),
    "variant": lambda rng, i: colsnap.Variant(b"\x08\x15" * (i % 3)),
    "records": lambda rng, i: [{"k": "v" * (i % 3), "n": i}] * (1 + i % 2),
    "decimal": lambda rng, i: decimal.Decimal(i) / 4,
    "zoned": lambda rng, i: datetime.datetime(2020, 1, 1, i % 24, tzinfo=datetime.UTC),
    "none": lambda rng, i: None,
}


def rows(kind, count, *, optional=False, seed=0):
    """Rows of one kind. Optional ones begin with Nones, so the type comes late."""
    rng = np.random.default_rng(seed)
    absent = lambda i: optional and (i < 4 or i % 3 == 0)  # noqa: E731
    return [None if absent(i) else KINDS[kind](rng, i) for i in range(count)]


def every_kind(count):
    """Elements with a plain and an optional column of each kind."""
    columns = {
        kind + "?" * optional: rows(kind, count, optional=optional)
        for kind in KINDS
        for optional in (False, True)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def exact(value):
    """A form that is equal only for the same types, dtypes, shapes and bits."""
    if isinstance(value, np.ndarray | np.generic):
        content = value.tolist() if value.dtype == object else value.tobytes()
        return (isinstance(value, np.ndarray), str(value.dtype), value.shape, content)
    if isinstance(value, colsnap.Ragged | colsnap.Sparse):
        return (type(value), [exact(getattr(value, name)) for name in value.__slots__])
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (type(value).__name__, getattr(value, "_fields", None), list(map(exact, value)))
    return (type(value), value)


def unbatch(spec, batch):
    """The elements of a batch, after checking that its types are those that the spec gives."""
    leaves = nest.match(spec, batch)
    for column, leaf in zip(nest.flatten(spec).values(), leaves, strict=True):
        assert type(leaf) is (np.ndarray if column.stacks else list)
    return [nest.unflatten(spec, row) for row in zip(*leaves, strict=True)]


def assert_holds(ds, elements, seed=0):
    """Every way of reading `ds` gives exactly `elements`."""
    expected, count = [exact(element) for element in elements], len(elements)
    assert len(ds) == count
    picks = np.random.default_rng(seed).integers(0, max(count, 1), min(count * 2, 200))
    for _ in range(2):  # while blocks are being checked, and afterwards
        for key in (picks[:3], picks, slice(count // 3, count - 1), slice(None)):
            wanted = [expected[i] for i in np.arange(count)[key]]
            assert [exact(row) for row in unbatch(ds.spec, ds[key])] == wanted
        assert [exact(element) for element in ds] == expected


def listed(ds):
    """The elements as Arrow's `to_pylist` would give them."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return list(map(plain, ds))
