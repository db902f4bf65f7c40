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


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("format", ["tf-v2", "tfrecord"])
def test_order_holds_across_runs_and_dataset_shards(format, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("colsnap.formats.base.target.BATCH_BYTES", 1000)
    rows = ({"i": i, "x": np.arange(2 if i < 60 else i * 9 % 400 + 2)} for i in range(200))
    ds = colsnap.write(tmp_path / "ds", rows, shard_size=30_000, compression="zstd")
    colsnap.export(ds, tmp_path / "out", format, shards=shards)
    assert_same(colsnap.convert(tmp_path / "out", tmp_path / "back"), ds)
