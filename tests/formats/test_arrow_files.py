"""Parquet, Arrow IPC, Hugging Face and .npy files, in the folders that users have."""

import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from converting import converted, parquet, refused
from samples import listed

import colsnap
from colsnap import Column
from colsnap.show import overview

pytestmark = pytest.mark.usefixtures("in_a_folder")


def test_only_a_null_makes_a_parquet_column_optional(unjoined):
    rows = [{"a": i, "b": i, "s": {"x": i}, "t": {"x": i}} for i in range(3000)]
    rows[-1] |= {"b": None, "t": None}
    pq.write_table(pa.Table.from_pylist(rows), "f.parquet", row_group_size=500)
    ds = colsnap.convert("f.parquet", "ds")
    assert listed(ds) == rows
    assert (ds[:]["a"].dtype, ds[:]["s"]["x"].dtype) == ("int64", "int64")
    assert (ds.spec["b"].optional_since, ds.spec["t"].optional) == (2999, True)


def test_a_folder_is_read_in_natural_order_without_its_clutter():
    for i in (10, 9, 100, 0):
        parquet(f"in/part-{i}.parquet", {"n": [i]})
    parquet("in/_temporary/0/part-1.parquet", {"n": [-1]})
    for name in ("_SUCCESS", ".part-0.parquet.crc", ".DS_Store", "_metadata", "x_$folder$"):
        Path("in", name).write_text("x")
    for source in ("in", "in/part-*", "in/**/*.parquet", "in/**"):
        assert [row["n"] for row in converted(source)] == [0, 9, 10, 100]
    assert converted(["in/part-9.parquet", "in/part-0.parquet"]) == [{"n": 9}, {"n": 0}]


def test_hive_partitions_become_columns():
    table = pa.table({"n": [0, 1, 2], "year": [9, 10, None], "zip": ["007", "a/b c", "12"]})
    pq.write_to_dataset(table, "lr=1/in", ["year", "zip"])
    for source in ("lr=1/in", "lr=1/in/*/*/*", sorted(Path().glob("lr=1/in/*"))):
        assert sorted(converted(source), key=str) == table.to_pylist()
    assert converted("lr=1/in", columns="year") == [{"year": 9}, {"year": 10}, {"year": None}]


def test_folders_that_would_give_wrong_rows_are_refused():
    parquet("delta/part-0.parquet", {"n": [1]})
    Path("delta/_delta_log").mkdir()
    refused("delta", colsnap.FormatError, "Delta Lake table")
    parquet("splits/train/0.parquet", {"n": [1]})
    parquet("splits/test/0.parquet", {"n": [2]})
    refused("splits", colsnap.UsageError, r"the splits \['test', 'train'\]")
    np.save("splits/train/1.npy", [1])
    refused("splits/train", colsnap.FormatError, "different formats")


def test_files_whose_schemas_differ():
    first = {"n": pa.array([1], pa.int32()), "s": ["a"], "m": [{"x": 1}], "e": [None], "l": [[]]}
    parquet("in/0.parquet", first)
    words = pa.array(["b"]).dictionary_encode()
    parquet("in/1.parquet", {"s": words, "n": [2**40], "m": [{"y": "z"}], "e": [0.5], "l": [[1]]})
    parquet("in/2.parquet", {"new": [True], "n": [3]})
    blank = dict.fromkeys(["s", "m", "e", "l", "new"])
    assert converted("in") == [
        blank | {"n": 1, "s": "a", "m": {"x": 1, "y": None}, "l": []},
        blank | {"n": 2**40, "s": "b", "m": {"x": None, "y": "z"}, "e": 0.5, "l": [1]},
        blank | {"n": 3, "new": True},
    ]
    parquet("in/3.parquet", {"n": [0.5], "s": ["c"]})
    refused("in", colsnap.SpecError, r"'n' is int64 in .*1\.parquet', but double in .*3\.parquet")
    assert [row["s"] for row in converted("in", columns=["s"])] == ["a", "b", None, "c"]


def test_exports_of_different_datasets_keep_their_meanings_apart():
    day = np.datetime64("2020-01-01")
    for name, unit, times in (("a", "h", [day, day]), ("b", "m", [day, None])):
        rows = ({"s": {"d": np.timedelta64(1, unit), "t": time}} for time in times)
        colsnap.export(colsnap.write(name, rows), f"{name}.parquet")
    refused("*.parquet", colsnap.SpecError, "column 's' is")
    assert [row["s"]["t"] for row in colsnap.convert("*.parquet", "ds", columns="s/t")][2:] == [
        day,
        None,
    ]


def test_duplicate_and_dotted_names():
    pq.write_table(pa.table([[1], [2], [3], [{"b": 4, "c": 5}]], ["x", "x", "a.b", "a"]), "f")
    refused("f", colsnap.SpecError, "2 columns are named 'x'")
    assert converted("f", columns=["a.b"]) == [{"a.b": 3}]
    assert converted("f", columns=["a/c"]) == [{"a": {"c": 5}}]
    refused("f", colsnap.UsageError, "there is no column 'z'", columns=["z"])


@pytest.mark.parametrize("method", ["to_parquet", "to_feather"])
def test_pandas_indexes_are_kept_unless_they_only_count(method):
    pandas = pytest.importorskip("pandas")
    indexes = {
        (): pandas.RangeIndex(2),
        ("id", 5, 7): pandas.RangeIndex(5, 9, 2, name="id"),
        ("__index_level_0__", "b", "a"): pandas.Index(["b", "a"]),
    }
    for expected, index in indexes.items():
        getattr(pandas.DataFrame({"x": [1, 2]}, index), method)("f")
        extras = [{expected[0]: value} for value in expected[1:]] or [{}, {}]
        assert converted("f") == [{"x": 1} | extras[0], {"x": 2} | extras[1]]


def test_sparks_times_keep_distant_years_or_nanoseconds():
    old = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    distant = [datetime.datetime(9999, 12, 31, 1, 2, 3, 4), None, datetime.datetime(1, 1, 1)]
    parquet("distant", {"t": distant}, **old)
    assert [row["t"] for row in converted("distant")] == distant
    parquet("fine", {"t": pa.array([[-1, 1001]], pa.list_(pa.timestamp("ns")))}, **old)
    assert converted("fine") == [{"t": [-1, 1001]}]
    parquet("both", {"a": distant[:1], "b": pa.array([1], pa.timestamp("ns"))}, **old)
    refused("both", colsnap.SpecError, "INT96")
    assert converted("both", columns="a") == [{"a": distant[0]}]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_ipc_files_of_tiny_batches(new):
    table = pa.table({"n": range(500), "w": pa.array(["a", "b"] * 250).dictionary_encode()})
    with new("f", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table, max_chunksize=1)
    assert converted("f") == table.to_pylist()
    assert converted("f", columns="w") == table.select(["w"]).to_pylist()


def test_a_file_without_rows_still_gives_the_spec():
    parquet("f", pa.schema({"n": pa.int8(), "s": pa.struct({"t": pa.string()})}).empty_table())
    assert colsnap.convert("f", "ds").spec == {"n": Column("int8"), "s": {"t": Column(str)}}


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_damaged_file_is_named_or_read_but_never_crashes(format):
    ds = colsnap.write("source", ({"n": i, "s": "é" * i, "v": [i] * i} for i in range(20)))
    colsnap.export(ds, "good", format)
    data = Path("good").read_bytes()
    for size in (9, len(data) // 2, len(data) - 1):
        Path("cut").write_bytes(data[:size])
        refused("cut", colsnap.CorruptError, "cut' is damaged, cut short")
    failures = 0
    for at in np.random.default_rng(0).integers(8, len(data), 60).tolist():
        Path("bad").write_bytes(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        try:
            converted("bad")
        except colsnap.Error:
            failures += 1
    assert failures


@pytest.mark.parametrize(("format", "compression"), [("parquet", "zstd"), ("arrow", "lz4")])
def test_export_in_parts(format, compression):
    ds = colsnap.write("source", ({"n": i} for i in range(10)), shard_size=24)
    for shards in (12, 3):
        colsnap.export(ds, "out", format, compression=compression, shards=shards, overwrite=True)
        assert len(list(Path("out").glob(f"part-*.{format}"))) == shards
        assert converted("out") == listed(ds)


def test_the_suffix_names_the_format_and_others_read_the_file():
    duckdb = pytest.importorskip("duckdb")
    ds = colsnap.write("source", ({"n": i, "t": np.full((1, 2), i)} for i in range(4)))
    colsnap.export(ds, "out.parquet")
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    assert connection.sql("select sum(n), sum(t[1][2]) from 'out.parquet'").fetchall() == [(6, 6)]
    with pytest.raises(colsnap.UsageError, match="implies no format"):
        colsnap.export(ds, "out.csv")


def test_an_export_that_fails_leaves_nothing(tmp_path):
    ds = colsnap.write("source", [{"t": np.datetime64(2**62, "s")}])
    with pytest.raises(colsnap.SpecError, match="cannot export as parquet"):
        colsnap.export(ds, "out.parquet")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


GRID = np.arange(60).reshape(10, 2, 3)


@pytest.mark.parametrize(
    "array",
    [GRID, np.asfortranarray(GRID), GRID.astype(">f4"), GRID[:0], GRID[:, :0], np.array(["é", ""])],
    ids=["plain", "fortran", "big-endian", "no rows", "hollow", "text"],
)
def test_npy(array, monkeypatch):
    monkeypatch.setattr("colsnap.formats.npy._BATCH_BYTES", 100)
    np.save("a.npy", array)
    assert converted(["a.npy", "a.npy"]) == array.tolist() * 2


def test_npy_fields_and_names():
    np.save("a.npy", np.array([(1, [2, 3])], [("é", "i1"), ("xy", "f4", 2)]))
    assert converted("a.npy") == [{"é": 1, "xy": [2, 3]}]
    assert converted("a.npy", columns="xy") == [{"xy": [2, 3]}]
    np.save("b.npy", [4])
    assert converted("b.npy", spec={"label": "int64"}) == [{"label": 4}]
    refused("*.npy", colsnap.SpecError, "do not make one column")


def test_bad_npy_files():
    np.save("objects.npy", np.array([{}]))
    refused("objects.npy", colsnap.FormatError, "pickled")
    np.save("one.npy", 1)
    refused("one.npy", colsnap.FormatError, "no axis")
    np.save("a.npy", GRID)
    data = Path("a.npy").read_bytes()
    cases = {"cut short": data[:-1], "after its array": data * 2, "header": data[:20] + b"(" * 999}
    for message, content in cases.items():
        Path("a.npy").write_bytes(content)
        refused("a.npy", colsnap.Error, message)


def test_a_struct_field_that_some_files_lack_can_be_picked():
    parquet("in/0.parquet", {"s": [{"x": 1}]})
    parquet("in/1.parquet", {"s": [{"y": 2}]})
    assert converted("in", columns=["s/x"]) == [{"s": {"x": 1}}, {"s": {"x": None}}]
    assert converted("in", columns=["s/y"]) == [{"s": {"y": None}}, {"s": {"y": 2}}]


def test_a_nan_in_hugging_faces_note_is_kept_as_text():
    table = pa.table({"a": [1]}, metadata={"huggingface": '{"x": NaN}'})
    assert colsnap.convert(table, "ds").metadata == {"huggingface": {"x": "NaN"}}


def test_a_look_at_a_file_lists_a_struct_with_a_null_once(unjoined):
    for at, row in enumerate([{"x": 1}, None, {"x": 2}]):
        parquet(f"in/{at}.parquet", {"s": pa.array([row], pa.struct({"x": pa.int64()}))})
    found = overview.of_path("in", 3)
    assert found.spec.keys() == colsnap.convert("in", "ds").spec.keys()
    assert [element["s"] for element in found.elements] == [{"x": 1}, None, {"x": 2}]
