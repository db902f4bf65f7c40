"""Each kind of column goes out as JSON Lines intact, or is refused."""

import datetime
import decimal
import gzip
import json

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from text_files import converted, exactly, json_lines, plain

import colsnap

pytestmark = pytest.mark.usefixtures("in_a_folder")

ROWS = [
    {
        "id": 2**63 + at,
        "score": [0.1, float("nan"), -float("inf")][at],
        "text": ["é\n\0", "", None][at],
        "ids": [1] * at,
        "tags": ["a"] * at,
        "meta": {"ok": True, "grid": [[0.5, 1.5]]},
        "turns": [{"role": "user", "weight": [float("nan"), None, 0.5][at]}],
        "any": [{"a": [1, 1.0, 10**30, float("nan")]}, "\ud83d", None][at],
    }
    for at in range(3)
]


def exported(ds, name="out.jsonl"):
    colsnap.export(ds, name)
    with open(name, "rb") as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize("text", [json_lines(ROWS), json.dumps(ROWS, indent=2)], ids=["a", "b"])
def test_what_came_from_json_goes_back_out_equal(text, tmp_path):
    (tmp_path / "in.json").write_text(text)
    assert exactly(exported(colsnap.convert("in.json", "ds"))) == exactly(ROWS)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_compressed_shards_convert_back(compression, tmp_path):
    ds = colsnap.write("ds", [{"a": at} for at in range(3)])
    colsnap.export(ds, "out", "jsonl", compression=compression, shards=4)
    assert list(map(plain, colsnap.convert("out", "back"))) == [{"a": at} for at in range(3)]
    if compression == "gzip":
        last = (tmp_path / "out/part-00003-of-00004.jsonl.gz").read_bytes()
        assert gzip.decompress(last) == b'{"a":2}\n'


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (np.float32(0.1), float(np.float32(0.1))),
        (np.array([1.5, np.inf], ml_dtypes.bfloat16), [1.5, float("inf")]),
        (np.arange(4, dtype="uint8").reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array([["a"], ["b"]]), [["a"], ["b"]]),
        (colsnap.Ragged(np.array([1.0, 2.0, 3.0]), np.array([0, 1, 3])), [[1.0], [2.0, 3.0]]),
        (np.datetime64("2020-03-14"), "2020-03-14"),
        (np.array(["2020-03-14T01:02:03", "NaT"], "M8[s]"), ["2020-03-14T01:02:03", None]),
        (datetime.datetime(2020, 3, 14, tzinfo=datetime.UTC), "2020-03-14T00:00:00+00:00"),
        ((1, "a"), [1, "a"]),
        (None, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_goes_out_intact(value, written):
    assert exactly(exported(colsnap.write("ds", [{"v": value}]))) == exactly([{"v": written}])


def test_a_spec_brings_back_the_types_that_json_lacks(tmp_path):
    element = {"ids": np.array([1, 2], "uint16"), "pair": (np.float32(0.1), "a")}
    ds = colsnap.write("ds", [element | {"day": np.datetime64("2020-03-14")}])
    colsnap.export(ds, "out.jsonl")
    back = colsnap.convert("out.jsonl", "back", spec=ds.spec)
    assert back.spec == ds.spec
    assert repr(back[0]) == repr(ds[0])


def test_a_single_leaf_is_a_bare_value():
    assert exported(colsnap.write("ds", [[1, 2]])) == [[1, 2]]
    assert converted("a.jsonl", "[1,2]\n")[1] == [[1, 2]]


@pytest.mark.parametrize(
    "column",
    [
        [b"a"],
        np.array([1j]),
        np.array([1], "m8[s]"),
        pa.array([decimal.Decimal("1.5")]),
        pa.array([[{"a": b"a"}]]),
        [colsnap.Sparse(np.array([[0]]), np.array([1]), np.array([2]))],
    ],
    ids=["bytes", "complex", "duration", "decimal", "nested bytes", "sparse"],
)
def test_a_column_that_json_cannot_hold_is_refused(column, tmp_path):
    with colsnap.Writer("ds") as writer:
        writer.write_batch({"v": column})
    with pytest.raises(colsnap.SpecError, match=r"cannot export column 'v'.*Parquet"):
        colsnap.export("ds", "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()
