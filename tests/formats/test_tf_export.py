"""An export is exact or refused, appears whole or not at all, and deletes nothing unasked."""

import numpy as np
import pytest
from tf_support import assert_same

import colsnap
from colsnap import Ragged, Sparse
from colsnap.codecs.protobuf import wire


@pytest.fixture
def ds(tmp_path):
    return colsnap.write(tmp_path / "ds", [{"x": i} for i in range(5)])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("format", "values", "message"),
    [
        ("tf-v2", [1, None], "holds None"),
        ("tf-v1", [np.datetime64("2020-01-01")], "no type for datetime64"),
        ("tf-v2", [[{"a": 1}]], "no type for"),
        ("tf-v2", [colsnap.Variant(b"not a tensor")], "not a valid Tensor"),
        ("tfrecord", [np.uint64(2**63)], "integers are int64"),
        ("tfrecord", [1e300], "floats are float32"),
        ("tfrecord", [1j], "no type for complex128"),
        ("tfrecord", [np.ones((1, 2)), np.ones((2, 1))], "would lose the shape"),
        ("tfrecord", [Ragged([1], [0, 1])], "would lose the shape"),
        ("tfrecord", [Sparse([[0]], [1], [2])], "would lose the shape"),
        ("blockformat", [b"", None], "holds None"),
        ("blockformat", [1], "int64"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(format, values, message, tmp_path):
    ds = colsnap.write(tmp_path / "ds", ({"odd": value} for value in values))
    before = contents(tmp_path)
    with pytest.raises(colsnap.SpecError, match=f"'odd'.*{message}"):
        colsnap.export(ds, tmp_path / "out", format)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["tf-v2", "tf-v1", "tfrecord", "blockformat"])
def test_a_record_past_the_limit_is_refused_by_name(format, tmp_path, monkeypatch):
    ds = colsnap.write(tmp_path / "ds", [{"big": bytes(1001)}])
    monkeypatch.setattr(wire, "MAX_MESSAGE", 1000)
    with pytest.raises(colsnap.SpecError, match=r"'big'.*limit of 2 GiB"):
        colsnap.export(ds, tmp_path / "out", format)


def test_names_that_the_format_would_confuse(tmp_path):
    ds = colsnap.write(tmp_path / "ds", [{"a/b": 1, "a": {"b": 2}, 7: 3}])
    with pytest.raises(colsnap.SpecError, match="the one feature 'a/b'"):
        colsnap.export(ds, tmp_path / "out", "tfrecord")
    with pytest.raises(colsnap.SpecError, match=r"column 7.*only strings"):
        colsnap.export(ds, tmp_path / "out", "tf-v2")


def test_float32_rounds_but_does_not_overflow(tmp_path):
    ds = colsnap.write(tmp_path / "ds", [{"x": 1e300}])
    with pytest.raises(colsnap.SpecError, match="beyond the range"):
        colsnap.export(ds, tmp_path / "out", "tfrecord", float32=True)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "csv"},
        {"format": "tf-v2", "compression": "zstd"},
        {"format": "tfrecord", "compression": "snappy"},
        {"format": "tf-v2", "shards": 0},
        {"format": "tf-v2", "shards": 1.5},
        {"format": "tf-v2", "float32": True},
    ],
)
def test_bad_options(options, ds, tmp_path):
    with pytest.raises(colsnap.UsageError, match=list(options)[-1][:8]):
        colsnap.export(ds, tmp_path / "out", **options)


def test_a_path_that_tensorflow_takes_as_a_pattern_is_refused(ds, tmp_path):
    with pytest.raises(colsnap.UsageError, match="as a pattern"):
        colsnap.export(ds, tmp_path / "run [1]", "tf-v2")


@pytest.mark.parametrize(("format", "shards"), [("tf-v2", 2), ("tfrecord", 1), ("tfrecord", 2)])
def test_an_export_is_replaced_only_when_asked_and_only_by_a_whole_one(
    format, shards, ds, tmp_path
):
    out = tmp_path / "out"
    colsnap.export(ds, out, format, shards=shards)
    good = colsnap.write(tmp_path / "good", [{"y": 1}])
    bad = colsnap.write(tmp_path / "bad", [{"y": None}, {"y": 0.1}])
    before = contents(tmp_path)
    with pytest.raises(colsnap.ExistsError, match="overwrite"):
        colsnap.export(good, out, format)
    with pytest.raises(colsnap.SpecError):
        colsnap.export(bad, out, format, overwrite=True)
    assert contents(tmp_path) == before
    colsnap.export(tmp_path / "good", out, format, overwrite=True)
    assert_same(colsnap.convert(out, tmp_path / "back"), good)


@pytest.mark.parametrize(
    "target", ["ds", ".", "ds/shards", "ds/new", "link", "other", "other/versions/00000001.json"]
)
def test_overwrite_never_touches_a_dataset(target, ds, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "ds")
    colsnap.write(tmp_path / "other", [1])
    before = contents(tmp_path)
    with pytest.raises((colsnap.UsageError, colsnap.ExistsError)):
        colsnap.export(ds, tmp_path / target, "tfrecord", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["notes.txt", "2024", "0/photo.jpg", ".git/HEAD", "part-0-of-2.csv"]
)
def test_overwrite_never_deletes_other_files(name, ds, tmp_path):
    colsnap.export(ds, tmp_path / "out", "tf-v2")
    (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(colsnap.ExistsError, match="which no export wrote"):
        colsnap.export(ds, tmp_path / "out", "tf-v2", overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("format", ["tf-v2", "tfrecord"])
def test_order_holds_across_runs_and_dataset_shards(format, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("colsnap.formats.base.target.BATCH_BYTES", 1000)
    rows = ({"i": i, "x": np.arange(2 if i < 60 else i * 9 % 400 + 2)} for i in range(200))
    ds = colsnap.write(tmp_path / "ds", rows, shard_size=30_000, compression="zstd")
    colsnap.export(ds, tmp_path / "out", format, shards=shards)
    assert_same(colsnap.convert(tmp_path / "out", tmp_path / "back"), ds)
