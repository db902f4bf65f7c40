"""Each column's figures, against NumPy and plain Python, and their histograms."""

import datetime
import re
import tracemalloc
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import samples
from hypothesis import given, settings
from hypothesis import strategies as st

import colsnap
from colsnap import Column
from colsnap.codecs.arrow_arrays import from_numbers
from colsnap.dataset import source_of
from colsnap.show import histograms, stats


def summary_of(ds, name=""):
    return stats.summarise(source_of(ds), [name])[name]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return colsnap.write(
        tmp_path_factory.mktemp("kinds"), samples.every_kind(30), shard_size=1 << 16
    )


def items_of(row):
    while isinstance(row, colsnap.Ragged | colsnap.Sparse):
        row = row.values
    return np.ravel(row)


def length_of(row):
    return len(row.encode()) if isinstance(row, str) else getattr(row, "shape", [len(row)])[0]


@pytest.mark.parametrize("picks", [slice(None), [29, 3, 3, 8, 17], []], ids=str)
def test_every_kind_of_column_has_the_figures_of_its_rows(kinds, picks):
    ds = kinds.select(picks)
    for name, column in ds.spec.items():
        summary, rows = summary_of(ds, name), [e[name] for e in ds if e[name] is not None]
        assert (summary.rows, summary.nulls) == (len(ds), len(ds) - len(rows)), name
        kind = name.removesuffix("?")
        varies = column.dims[:1] == (None,) or kind in ("bytes", "text", "records")
        if rows and varies:
            lengths = list(map(length_of, rows))
            wanted = np.percentile(lengths, list(stats.QUANTILES.values()), method="inverted_cdf")
            assert list(summary.quantiles().values()) == wanted.tolist(), name
            assert summary.total_length() == sum(lengths)
        else:
            assert not summary.quantiles(), name
        if rows and kind in ("wide", "fixed", "bfloat16", "tokens", "boxes", "ragged", "sparse"):
            with np.errstate(invalid="ignore"):
                items = np.concatenate(list(map(items_of, rows))).astype("f8")
            assert summary.not_finite["NaN"] == np.isnan(items).sum()
            items = items[np.isfinite(items)]
            assert summary.range == pytest.approx((items.min(), items.max())), name
            assert summary.mean == pytest.approx(items.mean())


@pytest.mark.parametrize("dtype", [*samples.DTYPES, "datetime64[D]", "datetime64[h]"], ids=str)
def test_any_bits_of_any_dtype_are_summed_up_and_drawn(tmp_path, dtype):
    values = samples.random_bits(np.random.default_rng(0), dtype, (300,))
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch(values)
    ds = colsnap.open(tmp_path)
    summary, kind = summary_of(ds), values.dtype.kind
    if kind in "iu":
        assert summary.range == (values.min(), values.max())
    if kind in "mM":
        assert summary.range == (str(values.min()), str(values.max()))
    assert ('class="chart"' in ds._repr_html_()) == (kind != "c")


DAY = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
ARROW = [
    (pa.array(["b", None, "a", "b"]).dictionary_encode(), (), [("b", 2), ("a", 1)], 1),
    (pa.array([Decimal("2.5"), None], pa.decimal32(3, 1)), ("2.5", "2.5"), [], None),
    (pa.array([Decimal("2.5"), None], pa.decimal256(50, 1)), ("2.5", "2.5"), [], None),
    (pa.array([datetime.time(3), None], pa.time32("s")), ("03:00:00",) * 2, [], None),
    (
        pa.array([DAY, None], pa.timestamp("s", "+01:00")),
        ("2020-01-02 01:00:00+0100",) * 2,
        [],
        None,
    ),
    (pa.array([DAY.date(), None], pa.date64()), ("2020-01-02",) * 2, [], None),
    (pa.array([[("k", 1), ("l", 2)], None, []], pa.map_(pa.string(), pa.int8())), (), [], 2),
    (pa.array([[1.5, None, np.nan], None, [-1]]), (-1, 1.5), [], 3),
    (pa.array([[1, None], None], pa.list_view(pa.int8())), (1, 1), None, 2),
    (pa.array([[1, None], None], pa.list_(pa.duration("s"))), None, None, 2),
    (pa.array([["a", None], None], pa.list_(pa.string_view())), (), None, 2),
    (pa.array([{"a": 1}, None]), (), [], None),
    (pa.array([(1, 2, 3), None], pa.month_day_nano_interval()), (), [], None),
    (pa.array([bytes(16), None], pa.uuid()), (), None, None),
    (pa.RunEndEncodedArray.from_arrays([2, 3], [7, None]), None, None, None),
]


@pytest.mark.parametrize(
    ("array", "ends", "classes", "longest"), ARROW, ids=[str(c[0].type) for c in ARROW]
)
def test_columns_of_arrow_types(tmp_path, array, ends, classes, longest):
    ds = colsnap.convert(pa.table({"x": array}), tmp_path)
    summary = summary_of(ds, "x")
    assert (summary.rows, summary.nulls) == (len(array), 1)
    assert ends is None or summary.range == ends
    assert classes is None or summary.classes() == classes
    assert summary.quantiles().get("max") == longest
    assert "None</div>" in ds._repr_html_()


def test_labels_are_counted_by_name_with_those_that_never_come(tmp_path):
    names = ["cat", "dog", "fox"]
    spec = {"one": Column("int8", classes=names), "many": Column("int8", (None,), classes=names)}
    rows = [
        {"one": one, "many": np.int8([0, 2][: 1 + i % 2])} for i, one in enumerate([1, 1, -1, 0])
    ]
    ds = colsnap.write(tmp_path, rows, spec=spec)
    assert summary_of(ds, "one").classes() == [("dog", 2), (-1, 1), ("cat", 1), ("fox", 0)]
    assert summary_of(ds, "many").classes() == [("cat", 4), ("fox", 2), ("dog", 0)]
    assert summary_of(ds, "one").mean is None


def test_nat_and_json_null_are_nulls_and_infinities_are_counted_apart(tmp_path):
    columns = {
        "time": np.array(["NaT", "2020-01-02", "NaT"], "M8[D]"),
        "json": [{"a": 1}, None, "null"],
        "float": np.float32([np.inf, 0.1, np.nan]),
        "file": [b"", None, bytes(500)],
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    spec = {"time": Column("M8[D]"), "json": Column("json"), "float": Column("f4")}
    ds = colsnap.write(tmp_path, rows, spec={**spec, "file": Column("image", optional=True)})
    found = {name: summary_of(ds, name) for name in columns}
    assert [summary.nulls for summary in found.values()] == [2, 1, 0, 1]
    assert found["time"].range == ("2020-01-02", "2020-01-02")
    assert (found["float"].range, found["float"].not_finite) == (
        (0.1, 0.1),
        {"NaN": 1, "infinite": 1},
    )
    assert (found["file"].quantiles()["min"], found["file"].total_length()) == (0, 500)


@settings(max_examples=25, deadline=None)
@given(st.lists(st.none() | st.sampled_from(["", "a", "é", "b" * 200, "c" * 201]), min_size=1))
def test_text_is_counted_across_pieces_unless_some_is_long(tmp_path_factory, rows):
    ds = colsnap.write(tmp_path_factory.mktemp("text"), rows, spec=Column(str, optional=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats, "_PIECE_ROWS", 3)
        summary, texts = summary_of(ds), [row for row in rows if row is not None]
    assert (summary.rows, summary.nulls) == (len(rows), rows.count(None))
    assert summary.total_length() == len("".join(texts).encode())
    assert dict(summary.classes()) == ({} if "c" * 201 in rows else Counter(texts))


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch({"id": np.arange(2_000_000), "rare": np.arange(2_000_000) // 1999})
    monkeypatch.setattr(stats, "_PIECE_ROWS", 1 << 15)
    ds, held = colsnap.open(tmp_path), pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        found = [summary_of(ds, name) for name in ds.spec]
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert pa.total_allocated_bytes() - held < 100_000
    assert [(s.range, s.classes()) for s in found] == [((0, 1_999_999), []), ((0, 1000), [])]


@pytest.mark.parametrize(
    ("values", "heights"),
    [
        (np.arange(-3, 4), [1] * 7),
        (np.arange(21), [2] * 10 + [1]),
        (np.int8([-128, 127]), [1] + [0] * 18 + [1]),
        (np.array([0, 2**64 - 1], "u8"), [1] + [0] * 18 + [1]),
        (np.array([-1.7e308, 1.7e308, 1.7e308]), [1] + [0] * 18 + [2]),
        (np.float32([0.5, 0.5]), [2]),
    ],
)
def test_bins_have_one_width(values, heights):
    counts = stats.Counts()
    counts.add(from_numbers(values, values.dtype.name))
    assert histograms.binned(counts).tolist() == heights


def test_the_preview_draws_each_column_and_says_if_it_sampled(tmp_path, monkeypatch):
    rows = (
        {"n": i // 100, "lang": "en" if i < 1500 else "<de>", "t": "x" * i} for i in range(2000)
    )
    ds = colsnap.write(tmp_path, rows)
    n, lang, text = re.findall(r'<td><div class="chart">(.*?)</td>', ds._repr_html_())
    assert re.findall(r'class="bar l(\d+)"', n) == ["40"] * 20
    assert re.findall("<span>(.*?)</span>", lang) == ["en", "75%", "&lt;de&gt;", "25%"]
    assert re.findall("<span>(.*?)</span>", text) == ["0 B", "2.0 kB"]
    assert "sample" not in ds._repr_html_()
    monkeypatch.setattr(stats, "SAMPLE_ROWS", 500)
    html = ds._repr_html_()
    assert html.count("in a sample of 500") == 3
    assert "<span>0</span><span>19</span>" in html


def test_damage_beyond_the_first_elements_does_not_hide_them(tmp_path):
    colsnap.write(tmp_path, range(100))
    first = set(tmp_path.glob("shards/*"))
    colsnap.write(tmp_path, range(100), mode="append")
    (set(tmp_path.glob("shards/*")) - first).pop().write_bytes(b"short")
    html = colsnap.open(tmp_path)._repr_html_()
    assert ".shard" in html and '<div class="text">7</div>' in html


def test_a_sample_fetches_little_of_a_bucket(bucket, monkeypatch):
    monkeypatch.setattr(stats, "SAMPLE_ROWS", 1600)
    rng, options = np.random.default_rng(0), {"storage_options": bucket.options}
    with colsnap.Writer(bucket.url, **options) as writer:
        writer.write_batch({"n": np.arange(10_000), "file": [rng.bytes(400)] * 10_000})
    source = source_of(colsnap.open(bucket.url, **options))
    bucket.requests.clear()
    n, file = (stats.sampled(source, name, 2) for name in source.columns)
    assert (n.rows, n.range, file.total_length()) == (1600, (0, 9999), 1600 * 400)
    spans = re.findall(r"bytes=(\d+)-(\d+)", " ".join(bucket.requests))
    assert 0 < sum(int(last) - int(first) for first, last in spans) < source.nbytes / 4


def test_a_preview_fetches_its_first_elements_and_not_those_that_follow(mock, tmp_path):
    file = np.random.default_rng(0).bytes(10_000)
    colsnap.write(tmp_path / "set", [{"n": n, "file": file} for n in range(400)])
    mock.take(tmp_path / "set", "data/set")
    assert (
        "400 elements" in colsnap.open("s3://data/set", storage_options=mock.options)._repr_html_()
    )
    spans = [re.findall("[0-9]+", one["Range"]) for one in mock.headers if one["Range"]]
    assert 0 < sum(int(last) - int(first) for first, last in spans) < 40 * len(file)
