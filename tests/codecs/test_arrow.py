"""Datasets as Arrow, and Arrow as datasets."""

import datetime
import decimal
import gc
import json
import subprocess
import sys
import tracemalloc
import uuid
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import samples
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import listed

import colsnap
from colsnap import Column
from colsnap.codecs.protobuf import blobs
from colsnap.dataset import source_of

WAYS = ["table", "stream", "storage", "parquet", "arrow"]
pytestmark = pytest.mark.usefixtures("in_a_folder")


def round_trip(ds, way):
    if way in ("parquet", "arrow"):
        colsnap.export(ds, "file", way)
        return colsnap.convert("file", "back")
    table = ds.to_arrow(extension_types=way != "storage")
    table.validate(full=True)
    return colsnap.convert(ds if way == "stream" else table, "back")


def assert_same(back, ds):
    assert (repr(back.spec), back.metadata) == (repr(ds.spec), ds.metadata)
    assert samples.exact(back[:]) == samples.exact(ds[:])


def store(data, path="ds", **options):
    with colsnap.Writer(path, **options) as writer:
        writer.write_batch(data)
    return colsnap.open(path)


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_survives_the_way_out_and_back(way):
    compression = "zstd" if way == "stream" else None
    elements, options = samples.every_kind(14), {"metadata": {"a": [1, "é"]}, "shard_size": 120_000}
    ds = colsnap.write("ds", elements, compression=compression, **options)
    assert_same(round_trip(ds, way), ds)


@pytest.mark.parametrize("way", ["table", "parquet"])
def test_every_dtype_keeps_its_bits(way):
    rng = np.random.default_rng(0)
    dtypes = [*samples.DTYPES, "datetime64[h]", "timedelta64[D]", "datetime64[us]"]
    shapes = [lambda i: (), lambda i: (2, 2), lambda i: (i % 3,), lambda i: (2, i % 3)]
    elements = [
        {
            f"{np.dtype(dtype)} {n} {gaps}": (
                None if gaps and i % 4 == 1 else samples.random_bits(rng, dtype, shape(i))
            )
            for dtype in dtypes
            for n, shape in enumerate(shapes)
            for gaps in (False, True)
        }
        for i in range(80)
    ]
    ds = colsnap.write("ds", elements)
    assert_same(round_trip(ds, way), ds)


ODD = {
    "leaf": (None, [1, 2]),
    "struct leaf": (Column(pa.struct({"a": pa.int8()})), [{"a": 1}]),
    "nesting": (None, [(samples.Box(1, {7: "a", "b/c.d": ()}), {}, ("x",))]),
    "integer keys": (None, [{1: 1.5, -2: {"2": 2}}]),
    "no rows": ({"x": Column("f4", (2,)), "y": Column(str, (None,), optional=True)}, []),
    "nothing at all": (None, []),
    "optional without None": ({"x": Column("i2", optional=True), "q": "qint8"}, [{"x": 1, "q": 2}]),
    "empty lists": (None, [{"a": [], "b": []}, {"a": [], "b": None}]),
    "any rank": (Column("c8", None), [np.complex64(1), np.ones((2, 0, 1), "c8"), np.ones(2, "c8")]),
    "any rank of text": (Column(str, None), ["a", np.array([["b"]], object)]),
    "ragged lists": (None, [colsnap.Ragged(colsnap.Ragged(["a"], [0, 0, 1]), [0, 2, 2])] * 2),
    "int32 splits": (None, [colsnap.Ragged([True], np.int32([0, 1])), None]),
    **{
        f"NaT in {unit}": (None, [{"t": t, "maybe": m, "pair": np.array([t, t])} for t, m in pairs])
        for unit in ("D", "ns")
        for nat, day in [np.array(["NaT", "2020-01-02"], f"M8[{unit}]")]
        for pairs in [[(nat, nat), (day, None), (day, day)]]
    },
    "seconds": (None, [{"a": np.datetime64(5, "s"), "b": np.array([1, 2], "M8[s]")}]),
    "zoned seconds": (
        Column(pa.timestamp("s", "UTC")),
        [datetime.datetime.fromtimestamp(9, datetime.UTC)],
    ),
}


@pytest.mark.parametrize("way", ["table", "parquet"])
@pytest.mark.parametrize("name", ODD)
def test_odd_specs_survive(name, way):
    ds = colsnap.write("ds", ODD[name][1], spec=ODD[name][0])
    assert_same(round_trip(ds, way), ds)


def test_the_types_are_the_canonical_ones():
    ds = colsnap.write("ds", ({"m": row} for row in samples.every_kind(9)))
    found = {field.name: field for field in ds.to_arrow().schema.field("m").type}
    assert found["fixed"].type == pa.fixed_shape_tensor(pa.float32(), [2, 3])
    assert found["tokens"].type == pa.large_list(pa.int32())
    assert "arrow.variable_shape_tensor" in f"{found['boxes'].type}{found['boxes'].metadata}"
    assert (found["text"].type, found["bytes"].type) == (pa.large_string(), pa.large_binary())
    assert (found["scalar"].nullable, found["scalar?"].nullable) == (False, True)
    assert json.loads(found["bfloat16"].metadata[b"colsnap"])["column"]["dtype"] == "bfloat16"


def test_a_mark_that_no_longer_fits_is_ignored():
    table = colsnap.write("ds", [{"x": 1}]).to_arrow()
    halves = pa.table([[0.5]], schema=pa.schema([table.field(0).with_type(pa.float64())]))
    assert listed(colsnap.convert(halves, "back")) == [{"x": 0.5}]


def test_buffers_are_the_mapped_shards_and_outlive_the_dataset():
    ds = store({"x": np.arange(600).reshape(100, 6), "s": ["abc"] * 100, "n": np.arange(100.0)})
    assert not ds.to_arrow()["x"].chunk(0).buffers()[2].is_mutable
    ds = colsnap.open("ds", copy=False)
    table = ds.to_arrow()
    assert table["x"].chunk(0).buffers()[2].address == ds[:]["x"].ctypes.data
    assert table["n"].chunk(0).buffers()[1].address == ds[:]["n"].ctypes.data
    start = ds[:]["x"].ctypes.data
    assert all(0 < b.address - start < 10_000 for b in table["s"].chunk(0).buffers()[1:])
    ds.close()
    del ds
    gc.collect()
    assert table["x"][99].as_py() == list(range(594, 600))


def test_damage_is_found_in_the_columns_that_are_asked_for(tmp_path):
    store({"x": np.arange(100), "y": np.arange(100)})
    (shard,) = tmp_path.glob("ds/shards/*.shard")
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    ds = colsnap.open("ds")
    assert ds.to_arrow("y").column_names == ["y"]
    for read in (ds.to_arrow, ds.to_arrow_reader().read_all):
        with pytest.raises(colsnap.CorruptError, match="column 'x'"):
            read()


def test_views_and_nested_columns():
    ds = store({"a": np.arange(9), "m": {"b": list("abcdefghi"), "c": np.zeros(9)}})
    view = colsnap.concat([ds.select([7, 1, 2]), ds.select(slice(3, 4))])
    assert view.to_arrow(["m/b"]).to_pylist() == [{"m": {"b": b}} for b in "hbcd"]
    assert [len(batch) for batch in ds.to_arrow_reader(batch_size=4)] == [4, 4, 1]


@pytest.mark.parametrize("stretch", [1 << 25, 100_000], ids=["one stretch", "many"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_views_of_every_kind_in_any_order(stretch, compression, monkeypatch):
    monkeypatch.setattr("colsnap.views.arrow._SCAN_STEP", stretch)
    ds = colsnap.write("ds", samples.every_kind(14), compression=compression, shard_size=120_000)
    shuffled = ds.select(np.random.default_rng(0).integers(0, 14, 30))
    both = colsnap.concat([shuffled, ds.select(slice(None, None, -1))])
    for at, view in enumerate([shuffled, both, both.select([40, 2, 31, 2]), ds.select([13, 0])]):
        (table := view.to_arrow()).validate(full=True)
        assert samples.exact(colsnap.convert(table, str(at))[:]) == samples.exact(view[:])


def test_a_view_may_skip_a_row_that_arrow_cannot_hold():
    ds = store({"day": np.array([1, 2**40, 0], "M8[D]")})
    assert ds.select([2, 0]).to_arrow()["day"].cast("int32").to_pylist() == [0, 1]
    with pytest.raises(colsnap.SpecError, match="column 'day': a date is beyond"):
        ds.select([1, 0]).to_arrow()


@st.composite
def complex_tensors(draw):
    """A column of blobs, and rows for it whose sizes need varints of several lengths."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from(["str", "bytes", "bool", "int16", "datetime64[D]"]))
    kind = draw(st.sampled_from(["dense", "ragged", "sparse"]))
    rank, depth = draw(st.integers(1, 2)), draw(st.integers(1, 3)) * (kind == "ragged")
    known = draw(st.booleans()) and (kind != "dense" or dtype in ("str", "bytes"))

    def tensor(*shape):
        numbers = rng.choice([0, 1, 2, 130, 17_000], shape, p=[0.3, 0.3, 0.3, 0.09, 0.01])
        if dtype not in ("str", "bytes"):
            return np.asarray(numbers).astype(dtype)
        unit = "é" if dtype == "str" else b"\x22"
        return np.array([unit * n for n in numbers.ravel().tolist()], object).reshape(shape)

    def row():
        shape = [rng.choice([0, 1, 3, 130]), *rng.integers(0, 3, rank - 1)]
        if kind == "sparse":
            return colsnap.Sparse(
                rng.integers(0, 9, (shape[0], rank)), tensor(shape[0]), [9] * rank
            )
        value = tensor(*shape)
        for _ in range(depth):
            cuts = np.sort(rng.integers(0, len(value) + 1, rng.integers(0, 3)))
            value = colsnap.Ragged(value, [0, *cuts, len(value)] if len(value) + len(cuts) else [0])
        return value

    shape = (None,) * (rank + depth) if known else None
    rows = [row() if present else None for present in draw(st.lists(st.booleans(), max_size=6))]
    return Column(dtype, shape, optional=True, kind=kind, ragged_rank=depth), rows


@settings(max_examples=120)
@given(complex_tensors())
def test_complex_tensors_survive_in_any_slice(tmp_path_factory, drawn):
    path = tmp_path_factory.mktemp("blobs")
    ds = colsnap.write(path / "ds", drawn[1], spec=drawn[0])
    (table := ds.to_arrow()).validate(full=True)
    back = colsnap.convert(table[1:], path / "back")
    assert samples.exact(back[:]) == samples.exact(ds[1:])
    assert back.to_arrow() == table[1:]
    assert stored(back) == stored(colsnap.write(path / "rows", drawn[1][1:], spec=drawn[0]))


def stored(ds):
    """The bytes of each row of the only column."""
    chunks = (chunk for (chunk,) in source_of(ds).chunks(0, len(ds)))
    return [bytes(c.values[a:b]) for c in chunks for a, b in pairwise(c.offsets)]


@pytest.mark.parametrize("count", [3, 1000])
def test_strings_of_any_size_go_out_from_few_rows_and_from_many(count):
    rows = [
        ["é" * size for size in (i % 200, 0, 64, 9000 * (i == 1))][: i % 5] for i in range(count)
    ]
    ds = colsnap.write("ds", rows, spec=Column(str, (None,)))
    assert ds.to_arrow()["value"].to_pylist() == rows


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize(
    ("old", "new"),
    [(b"ab", b"\xff\xff"), (b"\x02ab", b"\x7fab"), (b"\x22", b"\x1a"), (b"\x01\x01", b"\x01\x02")],
)
def test_an_impossible_blob_does_not_go_out(count, old, new, monkeypatch):
    column = Column(str, (None,))
    monkeypatch.setattr(
        blobs, "encode_strings", lambda *_: b"\n\x07\n\x01\x01\x22\x02ab".replace(old, new)
    )
    with pytest.raises(colsnap.CorruptError, match="is impossible"):
        colsnap.write("ds", [["ab"]] * count, spec=column).to_arrow()


SPARSE = colsnap.Sparse([[0, 1]], [5], [2, 2])
RAGGED = colsnap.Ragged(np.ones((2, 1)), [0, 1, 2])


@pytest.mark.parametrize(
    ("value", "change", "cause"),
    [
        (SPARSE, {"indices": [0]}, "number of its items"),
        (SPARSE, {"dense_shape": [2, 3]}, "another shape"),
        (SPARSE, {"dense_shape": [2, -2]}, "negative"),
        (RAGGED, {"shape": [2]}, "another shape"),
        (RAGGED, {"shape": [2, 2]}, "number of its items"),
        *((RAGGED, {"row_splits_0": s}, "rise") for s in ([], [1, 1, 2], [0, 3, 2], [0, 1, 1])),
    ],
)
def test_a_complex_tensor_that_was_changed_into_nonsense_is_refused(value, change, cause):
    table = colsnap.write("ds", [{"x": value}]).to_arrow()
    row = table.to_pylist()[0]
    bad = pa.Table.from_pylist([row, {"x": row["x"] | change}], table.schema)
    with pytest.raises(colsnap.SpecError, match=f"column 'x': a row is not the .*{cause}"):
        colsnap.convert(bad, "back")


def test_what_lies_under_a_null_is_not_stored(tmp_path):
    bits = pa.py_buffer(bytes([0b101]))
    text = pa.array(["a", "SECRET!!", "b"])
    numbers = pa.array(np.frombuffer(b"12345678SECRET!!12345678", "i8"))
    lists = pa.ListArray.from_arrays([0, 1, 2, 3], numbers)
    columns = {
        str(at): pa.Array.from_buffers(
            array.type, 3, [bits, *array.buffers()[1 : array.type.num_buffers]], children=children
        )
        for at, (array, children) in enumerate([(text, None), (numbers, None), (lists, [numbers])])
    }
    assert listed(store(pa.table(columns))) == pa.table(columns).to_pylist()
    assert b"SECRET" not in next(tmp_path.glob("ds/shards/*.shard")).read_bytes()


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
def test_a_stream_holds_a_small_part_of_the_data(options, monkeypatch):
    monkeypatch.setattr("colsnap.engine.read.source.Source.step.__defaults__", (1 << 18,))
    store({"x": np.arange(2_000_000).reshape(-1, 500)}, **options)
    ds = colsnap.open("ds", mmap=False)
    reader = ds.to_arrow_reader()
    tracemalloc.start()
    count = sum(map(len, reader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < ds.nbytes / 5) == (4000, True)


def _tensors():
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(60).reshape(10, 2, 3))


@pytest.mark.parametrize("cuts", [[3, 8], [3, 4, 4, 6, 8]], ids=["whole", "chunks"])
@pytest.mark.parametrize("wrap", ["table", "dict", "convert"])
def test_rows_3_to_7_of_tensors_and_lists_are_exactly_what_is_stored(cuts, wrap, unjoined):
    arrays = {
        "tensor": _tensors(),
        "list": pa.array([list(range(i)) for i in range(10)]),
        "fixed": pa.array([[i, -i] for i in range(10)], pa.list_(pa.int8(), 2)),
        "flag": pa.array([None if i == 5 else i % 3 == 0 for i in range(10)]),
    }
    cut = {
        name: pa.chunked_array([array[a:b] for a, b in pairwise(cuts)])
        for name, array in arrays.items()
    }
    if wrap == "convert":
        ds = colsnap.convert(pa.table(cut), "ds")
    else:
        ds = store(pa.table(cut) if wrap == "table" else cut)
    assert ds[:]["tensor"].tolist() == np.arange(60).reshape(10, 2, 3)[3:8].tolist()
    for name in ("list", "fixed", "flag"):
        assert [row[name] for row in listed(ds)] == arrays[name][3:8].to_pylist()


WHEN = datetime.datetime(2021, 3, 4, 5, 6, 7)
WORDS = pa.dictionary(pa.int8(), pa.string())
ORDINARY = [
    (pa.int64(), [2**53 + 1, 5], "int64"),
    (pa.uint64(), [2**64 - 1, 0], "uint64"),
    (pa.bool_(), [True, False], "bool"),
    (pa.string(), ["é", ""], "str"),
    (pa.string_view(), ["a long string, out of line", "b"], "str"),
    (pa.binary_view(), [b"\xff" * 20, b""], "bytes"),
    (pa.binary(2), [b"ab", b"\0\0"], "bytes"),
    (WORDS, ["b", "a"], "str"),
    (pa.run_end_encoded(pa.int32(), pa.string()), ["a", "a"], "str"),
    (pa.timestamp("us"), [WHEN, WHEN.replace(year=9999)], "datetime64[us]"),
    (pa.timestamp("ms", "Asia/Tokyo"), [WHEN.replace(tzinfo=datetime.UTC)] * 2, "arrow"),
    (pa.date32(), [WHEN.date(), datetime.date.min], "datetime64[D]"),
    (pa.date64(), [WHEN.date()] * 2, "arrow"),
    (pa.time64("ns"), [WHEN.time()] * 2, "arrow"),
    (pa.duration("s"), [datetime.timedelta(1)] * 2, "timedelta64[s]"),
    (pa.decimal128(30, 2), [decimal.Decimal("1.25"), decimal.Decimal(10**27)], "arrow"),
    (pa.decimal256(50, 0), [decimal.Decimal(10**45)] * 2, "arrow"),
    (pa.uuid(), [uuid.UUID(int=5).bytes] * 2, "arrow"),
    (pa.list_(pa.float32()), [[1.5], []], "float32[?]"),
    (pa.list_(pa.int8()), [[1, None], []], "arrow"),
    (pa.list_view(pa.int8()), [[1, 2], [3]], "int8[?]"),
    (pa.list_(pa.list_(pa.int8(), 2)), [[[1, 2]], []], "int8[?, 2]"),
    (pa.list_(pa.list_(pa.int8(), 1), 2), [[[1], [2]]] * 2, "int8[2, 1]"),
    (pa.list_(pa.string()), [["a", ""], []], "str[?]"),
    (pa.list_(WORDS), [["a", None], ["b"]], "arrow"),
    (pa.list_(pa.list_(pa.int8())), [[[1], []], [None]], "arrow"),
    (
        pa.list_(pa.struct({"a": pa.string_view(), "b": WORDS})),
        [[{"a": "x", "b": "y"}], []],
        "arrow",
    ),
    (pa.map_(pa.string(), pa.int8()), [[("a", 1), ("a", 2)], []], "arrow"),
    (pa.map_(pa.string_view(), WORDS), [[("a", "b")], [("c", None)]], "arrow"),
]


@pytest.mark.parametrize(("type", "rows", "expected"), ORDINARY, ids=lambda v: str(v)[:30])
def test_ordinary_columns(type, rows, expected):
    columns = {"full": rows * 3, "gaps": [*rows, None] * 2}
    table = pa.table({name: pa.array(values, type) for name, values in columns.items()})[1:]
    ds = colsnap.convert(table, "ds")
    assert str(ds.spec["full"]).startswith(expected)
    assert str(ds.spec["gaps"]).startswith(f"optional {expected}")
    assert listed(ds) == table.to_pylist()
    assert_same(round_trip(ds, "table"), ds)
    assert ds.select([4, 1, 0]).to_arrow() == ds.to_arrow().take([4, 1, 0])


def test_a_permuted_tensor_has_its_logical_shape():
    logical = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 3, 1, 2)
    type = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    array = pa.ExtensionArray.from_storage(
        type, pa.array(np.arange(48).reshape(2, 24).tolist(), type.storage_type)
    )
    assert store({"x": array})[:]["x"].tolist() == logical.tolist()


UNKNOWN = pa.field("bad", pa.int64(), metadata={"ARROW:extension:name": "pandas.fortnight"})
REFUSED = {
    "sparse_union": pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
    "time64": pa.array([[1]], pa.list_(pa.time64("ns"))),
    "two fields of one name": pa.ListArray.from_arrays(
        [0, 1], pa.StructArray.from_arrays([[1], [2]], "aa")
    ),
    "UTF8": pa.array([b"\xff"]).view(pa.string()),
    "pandas.fortnight": pa.array([1]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_type_that_cannot_be_kept_is_refused_by_name_and_can_be_left_out(cause, tmp_path):
    field = UNKNOWN if "pandas" in cause else pa.field("bad", REFUSED[cause].type)
    table = pa.table([REFUSED[cause], [7]], schema=pa.schema([field, ("good", pa.int8())]))
    with pytest.raises(colsnap.SpecError, match=f"column 'bad'.*{cause}.*columns="):
        colsnap.convert(table, "ds")
    assert not list(tmp_path.iterdir())
    assert listed(colsnap.convert(table, "ds", columns=["good"])) == [{"good": 7}]


def test_a_spec_picks_columns_and_retypes_them_only_exactly():
    table = pa.table({"n": [1, 300], "v": [[0.5, 1], [2, 3]], "f": [0.1, 0], "s": [{"a": 1}] * 2})
    spec = {"n": "int16", "v": Column("float32", (2,)), "s": pa.struct({"a": pa.int64()})}
    ds = colsnap.convert(table, "ds", spec=spec)
    assert (ds[:]["n"].dtype, ds[:]["v"].tolist()) == ("int16", [[0.5, 1], [2, 3]])
    assert ds[:]["s"] == [{"a": 1}] * 2
    for wrong in ({"n": "uint8"}, {"f": "float32"}, {"v": Column("float64", (3,))}):
        with pytest.raises(colsnap.SpecError, match=f"column '{next(iter(wrong))}'.* expected"):
            colsnap.convert(table, "other", spec=wrong)


LATE = pa.schema(
    {
        "n": pa.int64(),
        "s": pa.struct(
            {"a": pa.string(), "in": pa.struct({"v": pa.list_(pa.list_(pa.int8(), 1))})}
        ),
        "l": pa.list_(pa.int32()),
        "w": pa.list_(pa.string()),
    }
)


def late_batches(*changes):
    row = {"n": 1, "s": {"a": "x", "in": {"v": [[1], [2]]}}, "l": [1, 2], "w": ["a"]}
    rows = [[row | {"n": n}, row | change] for n, change in enumerate([{}, *changes, {}])]
    return [pa.RecordBatch.from_pylist(some, LATE) for some in rows]


@pytest.mark.parametrize("how", ["stream", "calls"])
def test_late_nulls_widen_columns_structs_and_lists(how, unjoined, tmp_path):
    batches = late_batches(
        {"n": None}, {"s": {"a": "y", "in": None}}, {"l": [None]}, {"s": None}, {"w": [None]}
    )
    with colsnap.Writer("ds", shard_size=300) as writer:
        for data in (
            [pa.RecordBatchReader.from_batches(LATE, batches)] if how == "stream" else batches
        ):
            writer.write_batch(data)
    ds = colsnap.open("ds")
    assert listed(ds) == pa.Table.from_batches(batches).to_pylist()
    assert ds.spec["n"].optional_since == 3
    stored = {file.stem for file in tmp_path.glob("ds/shards/*")}
    assert stored == source_of(ds).manifest.shard_names


def test_a_null_struct_after_a_commit_says_what_to_do():
    first, late, _ = late_batches({"s": None})
    store(first)
    with pytest.raises(colsnap.SpecError, match=r"column 's': a null struct.*spec that has"):
        store(late, mode="append")
    assert len(colsnap.open("ds")) == 2


@pytest.mark.parametrize("change", [{}, {"s": None}])
def test_a_stream_that_is_refused_halfway_adds_nothing(change, unjoined):
    first, second, last = late_batches(change)
    bad = last.set_column(3, "w", pa.array([[b"\xff"]] * 2).view(LATE.field("w").type))
    with colsnap.Writer("ds", shard_size=100) as writer:
        writer.write_batch(first)
        with pytest.raises(colsnap.SpecError, match="column 'w'"):
            writer.write_batch(pa.Table.from_batches([last, second, bad]))
        writer.write_batch(last)
    assert listed(colsnap.open("ds")) == first.to_pylist() + last.to_pylist()


def test_arrow_appends_to_what_python_wrote():
    colsnap.write("ds", [{"v": [1.0, 2.0], "t": ["a"], "r": [{"k": "x"}]}])
    records = pa.array([[{"k": "y"}]], pa.large_list(pa.struct({"k": pa.string_view()})))
    ds = store(pa.table({"r": records, "v": [[3.0, 4.0]], "t": [["b"]]}), mode="append")
    assert ds[:]["v"].tolist() == [[1, 2], [3, 4]]
    assert listed(ds)[1] == {"v": [3, 4], "t": ["b"], "r": [{"k": "y"}]}


def typed_values(children):
    def fixed(pair):
        return pa.list_(pair[0], 2), st.lists(pair[1], min_size=2, max_size=2)

    def lists(make):
        return children.map(lambda pair: (make(pair[0]), st.lists(pair[1], max_size=2)))

    def struct(pairs):
        types, values = (dict(zip("ab", side, strict=False)) for side in zip(*pairs, strict=True))
        return pa.struct(types), st.fixed_dictionaries(values)

    structs = st.lists(children, min_size=1, max_size=2).map(struct)
    return sometimes_null(children.map(fixed) | lists(pa.list_) | lists(pa.large_list) | structs)


def sometimes_null(pairs):
    return pairs | pairs.map(lambda pair: (pair[0], pair[1] | st.none()))


LEAVES = [
    (pa.int16(), st.integers(-9, 9)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text("aé", max_size=2)),
    (pa.string_view(), st.text("aé", max_size=20)),
    (pa.binary(1), st.binary(min_size=1, max_size=1)),
    (pa.date32(), st.dates()),
    (pa.decimal128(5), st.integers(0, 99).map(decimal.Decimal)),
    (pa.null(), st.none()),
]


@settings(max_examples=150)
@given(st.recursive(sometimes_null(st.sampled_from(LEAVES)), typed_values, max_leaves=4), st.data())
def test_any_nested_type_in_any_slices(tmp_path_factory, pair, data):
    rows = data.draw(st.lists(pair[1], min_size=2, max_size=7))
    batch, path = pa.record_batch({"x": pa.array(rows, pair[0])}), tmp_path_factory.mktemp("any")
    cut = data.draw(st.integers(1, len(rows)))
    with colsnap.Writer(path / "ds") as writer:
        writer.write_batch(batch[1:cut])
        writer.write_batch(batch[cut:])
    ds = colsnap.open(path / "ds")
    assert listed(ds) == batch[1:].to_pylist()
    assert_same(colsnap.convert(ds, path / "back"), ds)


@pytest.fixture
def ds():
    rows = (
        {
            "n": i,
            "s": None if i == 1 else f"s{i}",
            "v": [i] * i,
            "t": np.full(2, i),
            "m": {"b": i > 0},
        }
        for i in range(40)
    )
    return colsnap.write("ds", rows, shard_size=1000)


def test_duckdb_queries_a_dataset_again_and_again(ds):
    duckdb = pytest.importorskip("duckdb")
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for _ in range(2):
        query = "select sum(n), count(s), sum(len(v)), sum(t[2]), sum(m.b::int) from ds"
        assert connection.sql(query).fetchall() == [(780, 39, 780, 780, 39)]
    assert connection.sql("select count(*) from ds a join ds b using (n)").fetchall() == [(40,)]
    back = colsnap.convert(connection.sql("select * from ds order by n"), "back")
    assert listed(back) == listed(ds)


def test_a_query_that_stops_early_lets_the_program_end(ds):
    pytest.importorskip("duckdb")
    code = """if True:
        import colsnap, duckdb
        ds, db = colsnap.open("ds"), duckdb.connect(config={"autoinstall_known_extensions": False})
        print(db.sql("select n from ds limit 1").fetchall()[0])
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"(0,)\n", b"")


def test_polars(ds):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(ds)
    assert frame.to_dicts() == listed(ds)
    frame = frame.with_columns(polars.col("s").cast(polars.Categorical))
    assert listed(colsnap.convert(frame, "back")) == listed(ds)
    assert listed(store({"s": frame["s"]}, "leaf")) == [{"s": row["s"]} for row in ds]
    assert list(store(frame["n"], "lone")) == list(range(40))


@pytest.mark.parametrize("way", [None, "write_parquet", "write_ipc", "write_ipc_stream"])
def test_tensors_of_variable_shape_come_back_through_polars(way):
    polars = pytest.importorskip("polars")
    rows = [{"^t$": np.ones((i, 2), "f4"), "m": {"n": i, "t": np.eye(i)}} for i in range(3)]
    ds = colsnap.write("ds", [*rows, rows[1] | {"^t$": None}])
    frame = polars.DataFrame(ds)
    if way:
        getattr(frame, way)("file")
    assert_same(colsnap.convert("file" if way else frame, "back"), ds)


def test_pandas(ds):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame.from_arrow(ds)
    assert (frame["n"].sum(), frame["v"][2].tolist(), frame["s"].isna().sum()) == (780, [2, 2], 1)
    frame = pandas.DataFrame({"x": [np.nan, 1], "k": pandas.array([None, 2], "Int64")})
    back = colsnap.convert(frame.rename_axis("id"), "back")
    assert back.spec == {"x": Column("f8"), "k": Column("i8", optional=True), "id": Column("i8")}
    assert (np.isnan(back[0]["x"]), back[:]["id"].tolist()) == (True, [0, 1])
    with pytest.raises(colsnap.SpecError, match=r"pandas\.period"):
        colsnap.convert(pandas.DataFrame({"p": pandas.period_range("2020", periods=2)}), "periods")
    with pytest.raises(colsnap.SpecError, match="column mixed"):
        colsnap.convert(pandas.DataFrame({"mixed": [1, "a"]}), "mixed")


def test_hugging_face(ds, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    theirs = datasets.Dataset(ds.to_arrow(extension_types=False))
    assert list(theirs) == listed(ds)
    assert listed(colsnap.convert(theirs.select([5, 1]), "back")) == [theirs[5], theirs[1]]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([0, None, 2**63 - 1], pa.timestamp("us", "UTC")), "cannot hold"),
        (pa.array([253402300799], pa.timestamp("s", "Asia/Tokyo")), "cannot hold"),
        (pa.array([[None, -(10**6), 0]], pa.list_(pa.date32())), "cannot hold"),
        (pa.array([[[2**62]]], pa.list_(pa.list_(pa.duration("s")))), "cannot hold"),
        (pa.array([0], pa.timestamp("s", "Mars/Olympus")), "does not know the zone"),
    ],
    ids=["infinity", "beyond 9999 in its zone", "date", "duration", "zone"],
)
def test_times_that_could_not_be_read_back_are_refused(column, message):
    with pytest.raises(colsnap.SpecError, match=f"column 'when': Python {message}.*columns="):
        colsnap.convert(pa.table({"when": column}), "ds")


def test_nans_within_the_cells_of_a_pandas_frame_stay_nans():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [np.array([1, np.nan]), np.nan], "y": [["a", np.nan], None]})
    ds = colsnap.convert(frame, "ds")
    np.testing.assert_array_equal(ds[0]["x"], np.array([1, np.nan]), strict=True)
    assert (ds[1]["x"], ds[0]["y"]) == (None, ["a", None])


@pytest.mark.parametrize(
    ("library", "values", "message"),
    [
        ("pandas", [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)], "'c' mixes"),
        ("pandas", ["text", b"bytes"], "'c' mixes"),
        ("pandas", [2**70], "too large"),
        ("polars", [object()], "'c' holds Python objects"),
    ],
)
def test_objects_in_a_frame_are_never_changed(library, values, message):
    with pytest.raises(colsnap.SpecError, match=message):
        colsnap.convert(pytest.importorskip(library).DataFrame({"c": values}), "ds")


def test_a_batch_in_which_every_struct_is_none():
    rows = [{"s": {"x": 1, "y": "a"}}, {"s": None}, {"s": {"x": 2, "y": "b"}}]
    with colsnap.Writer("ds") as writer:
        for row in rows:
            writer.write_batch(pa.Table.from_pylist([row]))
    assert listed(colsnap.open("ds")) == rows


@pytest.mark.parametrize("mark", ['{"metadata": 3}', '{"tuple": 3}', '{"tuple": []}'])
def test_a_damaged_mark_on_the_schema(mark):
    with pytest.raises(colsnap.SpecError, match="damaged"):
        colsnap.convert(pa.table({"a": [1]}, metadata={"colsnap": mark}), "ds")


@pytest.mark.parametrize(
    "item",
    [
        *({"n": n, "x": 0.5, "s": "a"} for n in (128, 1.5, True, "1")),
        *({"n": 1, "x": x, "s": "a"} for x in (1e39, "1")),
        *({"n": 1, "x": 0.5, "s": s} for s in (b"a", "\ud800")),
        {"n": 1, "x": 0.5, "other": "a"},
        {"n": 1, "x": 0.5, "s": "a", "more": 1},
    ],
    ids=ascii,
)
def test_dicts_written_one_at_a_time_are_copied_and_never_changed(item):
    type = pa.list_(pa.struct({"n": pa.int8(), "x": pa.float32(), "s": pa.string()}))
    row = [{"n": -128, "x": 0.5, "s": "é"}, None]
    with colsnap.Writer("ds", spec={"r": Column(type, optional=True)}) as writer:
        writer.write({"r": row})
        row[0]["x"] = np.inf
        with pytest.raises(colsnap.SpecError, match="element 1, column 'r'"):
            writer.write({"r": [item]})
        for value in (row, None, []):
            writer.write({"r": value})
    ds = colsnap.open("ds")
    assert [ds[at]["r"] for at in range(4)] == [[row[0] | {"x": 0.5}, None], row, None, []]


def test_a_pandas_series_is_one_leaf():
    series = pytest.importorskip("pandas").Series([1.5, np.nan], ["a", "b"], name=3)
    ds = colsnap.convert(series, "ds")
    assert ds.spec == Column("float64")
    np.testing.assert_array_equal(ds[:], [1.5, np.nan])


def test_a_lazy_polars_frame(ds):
    polars = pytest.importorskip("polars")
    query = polars.DataFrame(ds).lazy()
    assert listed(colsnap.convert(query.filter(polars.col("n") > 4), "back")) == listed(ds)[5:]
    for failing in (
        polars.col("s").cast(int),
        polars.col("absent"),
    ):  # as it runs; as it is planned
        with pytest.raises(colsnap.SpecError, match=r"Polars query failed.*(`str`|absent)"):
            colsnap.convert(query.select(failing), "failed")


def test_an_index_outside_its_dictionary_is_refused_and_the_writer_goes_on(tmp_path):
    broken = pa.DictionaryArray.from_arrays([1], ["only"], safe=False)
    with colsnap.Writer(tmp_path / "a") as writer:
        with pytest.raises(colsnap.SpecError, match=r"column 'x'.*out of bounds"):
            writer.write_batch({"x": broken})
        writer.write({"x": "fine"})
    assert colsnap.open(tmp_path / "a")[:] == {"x": ["fine"]}
