"""Converting many files on workers gives what one process gives, and resumes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import colsnap
from colsnap.cli import main
from colsnap.dataset import source_of


@pytest.fixture(autouse=True)
def sources(in_a_folder, tmp_path):
    (tmp_path / "in").mkdir()


def assert_as_in_one_process(tmp_path, workers, **options):
    ds = colsnap.convert("in", "many", workers=workers, **options)
    expected = colsnap.convert("in", "one", **options)
    assert (ds.spec, ds.metadata) == (expected.spec, expected.metadata) and len(ds)
    np.testing.assert_equal(list(ds), list(expected))
    assert len(list(tmp_path.glob("many/shards/*"))) == len(source_of(ds).manifest.shard_names)
    return len(source_of(ds).manifest.shard_names)


def export(format, *files):
    for number, elements in enumerate(files):
        colsnap.export(colsnap.write(f"ds{number}", elements), f"in/{number}", format=format)


@pytest.mark.parametrize(("format", "workers"), [("parquet", 2), ("arrow", 0), ("tfrecord", 0)])
def test_some_columns_of_several_files(tmp_path, format, workers):
    shape = (-1,) if format == "tfrecord" else (-1, 2)
    rows = [{"a": n, "b": np.arange(2 * n).reshape(shape), "c": b"c"} for n in range(1, 10)]
    export(format, rows[:3], rows[3:5], rows[5:])
    assert assert_as_in_one_process(tmp_path, workers, columns=["a", "b"]) == 3


@pytest.mark.parametrize("format", ["tfrecord", "blockformat", "npy"])
def test_files_of_one_column(tmp_path, format):
    if format == "npy":
        np.save("in/0.npy", np.ones((2, 3))), np.save("in/1.npy", np.ones((1, 4)))
    else:
        export(format, [b"\xff" * 9, b""], [b"\xff"])
    assert assert_as_in_one_process(tmp_path, 1) == 2


def test_partitions_and_schemas_are_settled_over_all_files(tmp_path):
    for year, table in (1, {"a": pa.array([1], "int8")}), (2, {"a": [300], "b": ["x"]}):
        (tmp_path / f"in/year={year}").mkdir()
        pq.write_table(pa.table(table), f"in/year={year}/part.parquet")
    assert assert_as_in_one_process(tmp_path, 0) == 2


def test_features_that_only_a_later_file_shows(tmp_path, monkeypatch):
    from colsnap.formats.tensorflow import tfrecord

    whole = tfrecord._records  # so that the first batch ends with the first file
    monkeypatch.setattr(tfrecord, "_records", lambda files: (r for f in files for r in whole([f])))
    export("tfrecord", [{"a": 1}], [{"a": 2}], [{"a": [3, 4], "b": b"b"}])
    assert assert_as_in_one_process(tmp_path, 2) == 3


def test_a_null_struct_in_one_file_makes_it_start_over(tmp_path, caplog):
    pq.write_table(pa.table({"s": [{"x": 1}]}), "in/0.parquet")
    pq.write_table(pa.table({"s": [{"x": 2}, None]}), "in/1.parquet")
    assert_as_in_one_process(tmp_path, 0)
    assert "starting over" in caplog.text


def test_the_command_goes_on_after_a_damaged_file_is_mended(tmp_path):
    export("tfrecord", *([{"a": n}] * 3 for n in range(4)))
    good = (tmp_path / "in/3").read_bytes()
    (tmp_path / "in/3").write_bytes(good[:-2])
    command = ["convert", "in", "out", "--workers", "1", "--spec", '{"a": "int64"}']
    failed = CliRunner().invoke(main, command)
    assert failed.exit_code == 1 and "split 3" in failed.output and "in/3" in failed.output
    kept = set(tmp_path.glob("out/shards/*"))
    (tmp_path / "in/3").write_bytes(good)
    assert CliRunner().invoke(main, command).output == "out: 12 elements\n"
    assert len(kept) == 3 and len(set(tmp_path.glob("out/shards/*")) - kept) == 1
    assert colsnap.open("out")[:]["a"].tolist() == [n // 3 for n in range(12)]


def test_a_resumed_conversion_reads_an_array_that_has_changed_since():
    np.save("in/0.npy", np.ones((1, 2))), np.save("in/1.npy", np.ones((1, 3)))
    spec = colsnap.Column("float64", (2,))
    with pytest.raises(colsnap.SpecError, match="split 1"):
        colsnap.convert("in", "out", workers=0, spec=spec)
    np.save("in/0.npy", np.zeros((1, 2))), np.save("in/1.npy", np.ones((1, 2)))
    assert colsnap.convert("in", "out", workers=0, spec=spec)[:].tolist() == [[0, 0], [1, 1]]


def test_the_commands_that_list_and_remove_cache_entries():
    def run(*args):
        return CliRunner().invoke(main, ["cache", *args], catch_exceptions=False)

    numbers = colsnap.cache("cache", inputs=[])(lambda count: range(count))
    numbers(1), numbers(2), numbers(3)
    listed = run("list", "cache", "--keys").output
    assert "finished   2 elements" in listed and "  argument count: 2\n" in listed
    first = json.loads(run("list", "cache", "--json").output)["entries"][0]["name"]
    assert run("remove", "cache", first).output.startswith(f"removed {first}, ")
    assert [run("remove", "cache", *args).exit_code for args in ([], [first])] == [2, 1]
    assert len(json.loads(run("remove", "cache", "--all", "--json").output)["entries"]) == 2
    assert run("list", "cache").output == "cache has no cache entries\n"
    assert run("list", "nowhere").exit_code == 1
