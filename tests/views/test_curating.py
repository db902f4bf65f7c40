"""`filter`, `sort`, `unique` and `find` give what pyarrow does, and read little."""

import datetime as dt
import pickle
import tracemalloc
import uuid
from collections import namedtuple
from decimal import Decimal
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import colsnap
from colsnap import Column, Ragged, Sparse
from colsnap.codecs.arrow import flat_rows
from colsnap.engine.read.source import Source
from colsnap.views import matching

F = pc.field
NAN = float("nan")
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
pytestmark = pytest.mark.usefixtures("in_a_folder")

# Each column's type, and a few values that all differ.
SCALARS = {
    "int": (Column("int16"), [-3, 0, 7]),
    "huge": (Column("uint64"), [0, 2**63, 2**64 - 1]),
    "float": (Column("float64", optional=True), [None, NAN, -1.5, 0.0, float("inf")]),
    "flag": (Column("bool", optional=True), [None, True, False]),
    "text": (Column(str, optional=True), [None, "", "a", "ab", "é" * 60]),
    "raw": (Column(bytes), [b"", b"\0", b"\xff" * 70]),
    "label": (Column("int64", classes=["dog", "cat"]), [-1, 0, 1]),
    "day": (Column("datetime64[D]"), np.array(["NaT", "1960", "2020"], "datetime64[D]")),
    "price": (Column(pa.decimal128(6, 2), optional=True), [None, Decimal("-1.5"), Decimal(9)]),
    "at": (
        Column(pa.timestamp("us", "UTC")),
        [dt.datetime(year, 1, 1, tzinfo=dt.UTC) for year in (2001, 1999)],
    ),
    "void": (Column(None, None, optional=True), [None]),
}
POINT = pa.struct({"x": pa.int64(), "tags": pa.list_(pa.string())})
OTHERS = {
    "half": (Column("float16"), np.float16([-2, 0.1, 3])),
    "brain": (Column("bfloat16", optional=True), [None, *np.array([-2, 0.1, 3], "bfloat16")]),
    "hour": (Column("datetime64[h]"), np.array(["1960", "2020"], "datetime64[h]")),
    "wave": (Column("complex64"), np.complex64([1, 1j])),
    "uuid": (Column(pa.uuid()), [uuid.UUID(int=1), uuid.UUID(int=2)]),
    "json": (Column("json"), [None, 1, "1", [1], {"a": 1, "b": [None]}, {}, True, NAN]),
    "vector": (Column("float32", (2,), optional=True), [None, *np.float32([[0, 0], [0, NAN]])]),
    "tokens": (Column("int32", (None,)), [np.int32(row) for row in ([], [0], [0, 0], [1])]),
    "grid": (Column("bool", (None, None)), [np.ones(s, bool) for s in ((2, 3), (3, 2), (0, 1))]),
    "words": (Column(str, (None,)), [np.array(row, object) for row in (["a", "b"], ["ab", ""])]),
    "ragged": (
        Column("int64", (None, None), kind="ragged"),
        [Ragged([1, 2], [0, 1, 2]), Ragged([1, 2], [0, 2, 2])],
    ),
    "sparse": (Column("int64", (None,), kind="sparse"), [Sparse([[n]], [5], [3]) for n in (0, 1)]),
    "point": (
        Column(POINT, optional=True),
        [None, {"x": None, "tags": None}, {"x": 1, "tags": []}, {"x": 1, "tags": [None]}],
    ),
    "pairs": (Column(pa.map_(pa.string(), pa.int8())), [[], [("a", 1)], [("a", None)]]),
}
KINDS = SCALARS | OTHERS
assert ml_dtypes.bfloat16  # the import gives NumPy its name


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A dataset in several shards, and which of its values each column has in each element."""
    random, count = np.random.default_rng(0), 90
    chosen = {name: random.integers(0, len(KINDS[name][1]), count) for name in KINDS}
    flat = [{name: KINDS[name][1][chosen[name][n]] for name in KINDS} for n in range(count)]
    spec = {name: column for name, (column, _) in KINDS.items()}

    def nested(row, n):
        return {"n": n, **row, "meta": {"a": row["int"], "in": (row["float"], row["text"])}}

    path, spec = tmp_path_factory.mktemp("curating"), nested(spec, Column("int64"))
    with colsnap.Writer(path, spec=spec) as writer:
        for n, row in enumerate(flat):
            writer.write(nested(row, n))
            if n % 40 == 39:
                writer.commit()
    return colsnap.open(path), chosen


def views(ds):
    picks = st.lists(st.integers(0, len(ds) - 1), max_size=40).map(ds.select)
    slices = st.slices(len(ds)).map(ds.select)
    return st.just(ds) | picks | slices | st.lists(picks | slices, min_size=1).map(colsnap.concat)


def numbers(view):
    return view.to_arrow("n")["n"].to_pylist()


@pytest.fixture(params=["one piece", "many pieces"])
def pieces(request, monkeypatch):
    if request.param == "many pieces":
        monkeypatch.setattr(Source, "step", lambda *_: 17)
        monkeypatch.setattr(matching, "STEP_BYTES", 500)


TESTS = st.recursive(
    st.sampled_from(
        [
            *(F("int") > 0, F("float") < 1, F("float") != F("float"), F("float").is_nan()),
            *(F("flag"), F("text").is_null(), F("text").isin(["a", None]), F("label") == 1),
            *(F("meta", "a") == 7, F("meta", "in", "1") == "a", F("meta", "in", "0") >= F("int")),
            *(F("point", "x") == 1, F("point").is_valid(), F("meta").is_valid(), F(1) == 0),
            *(F("price") > Decimal(0), F("day").is_null(), pc.year(F("at")) == 2001),
            *(pc.list_value_length(F("tokens")) > 1, F("vector").is_null(), F("json").is_valid()),
            *(pc.struct_field(F("meta"), [1, 1]) == "ab", F("meta", 1, 0) > 0, pc.scalar(True)),
        ]
    ),
    lambda inner: st.builds(
        lambda a, b, both: a & b if both else a | ~b, inner, inner, st.booleans()
    ),
    max_leaves=3,
)


def each_example(stored, check):
    seeded(given(views(stored[0]), st.data())(check))()


def test_filter_agrees_with_pyarrow(stored, pieces):
    def check(view, data):
        test = data.draw(TESTS)
        assert numbers(view.filter(test)) == view.to_arrow().filter(test)["n"].to_pylist()

    each_example(stored, check)


@pytest.mark.parametrize("form", [np.asarray, list, pa.array, lambda m: pa.chunked_array([m])])
def test_a_function_gives_a_mask_in_any_form(stored, pieces, form):
    def thirds(batch):
        assert list(batch) == ["n"]
        return form(batch["n"] % 3 == 0)

    view = stored[0].select(slice(None, None, -1)).filter(thirds, "n")
    assert numbers(view) == list(range(87, -1, -3))
    assert view.spec == stored[0].spec


def test_a_null_in_a_mask_does_not_pass(stored):
    ds = stored[0]
    assert numbers(ds.filter(lambda b: pa.array(b["flag"]))) == numbers(ds.filter(F("flag")))


def test_sort_agrees_with_pyarrow(stored, pieces):
    def check(view, data):
        names = st.sampled_from([*SCALARS, "meta/a", "meta/in/0", "point/x"])
        keys = data.draw(st.dictionaries(names, st.booleans(), min_size=1, max_size=3))
        ways = [(F(*n.split("/")), "descending" if d else "ascending") for n, d in keys.items()]
        expected = view.to_arrow()["n"].take(pc.sort_indices(view.to_arrow(), ways))
        assert numbers(view.sort(list(keys), list(keys.values()))) == expected.to_pylist()

    each_example(stored, check)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int64", "uint32", "uint64"])
@pytest.mark.parametrize("descending", [False, True])
def test_numbers_of_any_bits_sort_and_are_found_as_in_pyarrow(dtype, descending):
    random = np.random.default_rng(0)
    pool = np.frombuffer(random.bytes(800 * np.dtype(dtype).itemsize), dtype)
    if dtype.startswith("float"):
        pool = np.append(pool, np.array([0.0, -0.0, NAN, -NAN, np.inf, -np.inf], dtype))
    else:  # some differ only in their low bits
        pool = np.append(pool, pool ^ 1)
    values = random.choice(pool, 5000)
    for name, nulls in ("all", None), ("some", random.random(5000) < 0.1):
        column = pa.array(values, mask=nulls)
        ds = colsnap.convert(pa.table({"n": range(5000), "x": column}), name)
        expected = pc.array_sort_indices(column, "descending" if descending else "ascending")
        assert numbers(ds.sort("x", descending)) == expected.to_pylist()
        expected = pc.indices_nonzero(pc.is_in(column, pa.array(pool[:20])))
        assert ds.find("x", pool[:20]).tolist() == expected.to_pylist()


@pytest.mark.parametrize("name", ["half", "brain", "hour", "uuid"])
def test_types_that_pyarrow_cannot_order_sort_by_value(stored, name):
    ds, chosen = stored
    ranks = np.where((chosen[name] == 0) & KINDS[name][0].optional, 9, chosen[name])
    assert numbers(ds.sort(name)) == ranks.argsort(kind="stable").tolist()


def test_a_key_inside_json_sorts_by_its_values():
    rows = [{"n": n, "s": s, "m": m} for n, s, m in [(10, "é", 1), (2.5, "b", "1"), (9, None, 1)]]
    ds = colsnap.write("a", [{"j": row} for row in [None, *rows]], spec={"j": Column("json")})
    assert list(ds.sort("j/n")) == list(ds.select([2, 3, 1, 0]))
    assert list(ds.sort("j/s", descending=True)) == list(ds.select([1, 2, 0, 3]))
    assert list(ds.select([0, 0]).sort("j/n")) == [{"j": None}] * 2
    with pytest.raises(colsnap.UsageError, match="all numbers, text or bools"):
        ds.sort("j/m")


def test_a_branch_stands_for_its_columns(stored):
    ds, leaves = stored[0], ["meta/a", "meta/in/0", "meta/in/1"]
    assert numbers(ds.sort(["meta", "n"], [True, False])) == numbers(ds.sort(leaves, True))
    assert numbers(ds.unique("meta")) == numbers(ds.unique(leaves))


@pytest.fixture(params=["values", "hashes", "colliding hashes"])
def method(request, monkeypatch):
    monkeypatch.setattr(matching, "_SHORT_ROW", 1 << 20 if request.param == "values" else -1)
    if request.param == "colliding hashes":
        monkeypatch.setattr(matching, "xxh3_64_intdigest", lambda row, seed: 7)


def test_unique_agrees_with_pyarrow(stored, pieces, method):
    def check(view, data):
        by = data.draw(
            st.lists(st.sampled_from(list(SCALARS)), min_size=1, max_size=2, unique=True)
        )
        table = view.to_arrow(by).append_column("at_", pa.array(range(len(view)), pa.int64()))
        firsts = table.group_by(by, use_threads=False).aggregate([("at_", "min")])["at__min"]
        assert numbers(view.unique(by)) == numbers(view.select(sorted(firsts.to_pylist())))

    each_example(stored, check)


@pytest.mark.parametrize("name", KINDS)
def test_unique_tells_the_values_of_each_kind_apart(stored, method, name):
    ds, chosen = stored
    for by in [name], [name, "flag"]:
        _, firsts = np.unique([chosen[one] for one in by], axis=1, return_index=True)
        assert numbers(ds.unique(by)) == sorted(firsts)
    assert len(ds.select([]).unique(name)) == 0


ITEMS = st.none() | st.lists(st.none() | st.sampled_from(["", "a", "aa"]), max_size=2)


@seeded
@given(st.lists(st.none() | st.lists(st.none() | st.fixed_dictionaries({"s": ITEMS}), max_size=2)))
def test_nested_rows_have_equal_bytes_just_where_they_are_equal(rows):
    type = pa.list_(pa.struct({"s": pa.list_(pa.string())}))
    found = flat_rows.as_bytes([pa.array([None, *rows], type)[1:]]).to_pylist()
    assert found == [flat_rows.as_bytes([pa.array([row], type)])[0].as_py() for row in rows]
    assert list(map(found.index, found)) == list(map(rows.index, rows))


def test_zeros_and_nans_are_equal_where_pyarrow_says_so(method):
    values = np.array([0.0, -0.0, NAN, -NAN, NAN, 0.0])
    found = colsnap.write("a", values).unique(None)[:]
    assert found.tobytes() == pc.unique(pa.array(values)).to_numpy().tobytes()


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_unique_keeps_the_first_of_integers_that_lie_far_apart(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    ids = rng.choice(rng.integers(limits.min, limits.max, 50, dtype), 200)
    ds = colsnap.convert(pa.table({"n": range(200), "id": ids}), "a", shard_size=1000)
    assert numbers(ds.unique("id")) == sorted(np.unique(ids, return_index=True)[1])


def test_json_is_compared_by_value(method):
    texts = ['{"a":1,"b":2}', '{ "b": 2, "a": 1 }', '{"a":2,"b":2}', "null", None]
    ds = colsnap.convert(pa.table({"n": range(5), "j": pa.array(texts, pa.json_())}), "a")
    assert numbers(ds.unique("j")) == [0, 2, 3]
    assert numbers(ds.unique("j/b")) == [0, 3]
    assert ds.find("j", {"b": 2, "a": 1}).tolist() == ds.find("j/a", 1).tolist() == [0, 1]
    with pytest.raises(colsnap.UsageError, match="has no 'j/c'"):
        ds.unique("j/c")


def test_find_agrees_with_pyarrow(stored, pieces):
    def check(view, data):
        name = data.draw(st.sampled_from(list(SCALARS)))
        values = data.draw(st.lists(st.sampled_from(list(SCALARS[name][1]))))
        column = view.to_arrow(name)[name]
        given = np.array(values, "datetime64[D]") if name == "day" else values
        found = view.find(name, values)
        assert found.dtype == np.int64
        expected = pc.is_in(column, pa.array(given, column.type)).to_pylist()
        assert found.tolist() == np.flatnonzero(expected).tolist()

    each_example(stored, check)


@pytest.mark.parametrize("name", KINDS)
def test_find_takes_the_values_of_each_kind(stored, name):
    ds, chosen = stored
    for at, value in enumerate(KINDS[name][1]):
        assert ds.find(name, [value]).tolist() == np.flatnonzero(chosen[name] == at).tolist()
    assert len(ds.find(name, [])) == len(ds.select([]).find(name, [value])) == 0


@pytest.mark.parametrize(
    "values",
    [7, np.int8(7), 7.0, [7, 7, 10**6], {7}, range(7, 9), np.array([7]), pa.array([7]), [7, 0.5]],
)
def test_find_takes_values_in_any_form(stored, values):
    ds, chosen = stored
    expected = np.flatnonzero(chosen["int"] == 2).tolist()
    assert ds.find("int", values).tolist() == ds.find("meta/a", values).tolist() == expected


def test_find_takes_the_names_of_classes(stored):
    ds = stored[0]
    assert ds.find("label", ["cat", -1]).tolist() == ds.find("label", [1, -1]).tolist()
    assert ds.find("label", "dog").tolist() == numbers(ds.filter(F("label") == 0))


def test_find_takes_times_in_any_unit(stored):
    ds, chosen = stored
    for name, at in ("day", 2), ("hour", 1):
        for time in "2020-01-01", dt.date(2020, 1, 1), np.datetime64("2020", "ns"):
            assert ds.find(name, time).tolist() == np.flatnonzero(chosen[name] == at).tolist()
        assert not len(ds.find(name, "2020-01-01T00:30"))


def test_elements_need_not_be_dicts():
    lone = colsnap.write("a", [3, 1, 3])
    assert lone.filter(F("value") > 1)[:].tolist() == [3, 3]
    assert (lone.sort(None)[:].tolist(), lone.unique(None)[:].tolist()) == ([1, 3, 3], [3, 1])
    assert lone.find(None, 3).tolist() == [0, 2]
    for name, make in ("b", tuple), ("c", namedtuple("Row", "a b c")._make):
        ds = colsnap.write(name, [make((0, 5, 2)), make((1, 4, 2))])
        last, middle = ("2", 1) if make is tuple else ("c", "b")
        assert len(ds.filter(F(last) == 2)) == 2
        assert (ds.sort(middle)[0][0], len(ds.unique(last)), *ds.find(middle, 4)) == (1, 1, 1)


def test_deleted_and_corrected_elements_count_as_they_now_are(method):
    ds = colsnap.write("a", ({"n": n, "k": str(n % 3)} for n in range(9)))
    ds = colsnap.update(colsnap.delete(ds, [0, 4]), [0], {"k": ["9"]})
    assert numbers(ds.filter(F("k") < "2")) == [3, 6, 7]
    assert numbers(ds.sort("k")) == [3, 6, 7, 2, 5, 8, 1]
    assert numbers(ds.unique("k")) == [1, 2, 3, 7]
    assert ds.find("k", ["9", "1"]).tolist() == [0, 5]


def test_a_result_is_a_selection(stored):
    ds = stored[0]
    view = ds.filter(F("int") >= 0).sort("float").unique(["text", "flag"])
    assert repr(view) == repr(ds.select(numbers(view))) == repr(pickle.loads(pickle.dumps(view)))


@pytest.mark.parametrize(
    "work",
    [
        lambda ds: ds.filter((F("meta", "a") > 4) | (F("pair", "1") == 0)),
        lambda ds: ds.filter(F("meta", "a") > 4, columns="meta"),
        lambda ds: ds.filter(pc.struct_field(F("safe"), [0]) > 4),
        lambda ds: ds.filter(lambda batch: batch["meta"]["a"] > 4, columns="meta/a"),
        lambda ds: ds.select([5, 1, 3]).sort(["meta/a", "pair/1"]),
        lambda ds: colsnap.concat([ds, ds]).unique("meta/a"),
        lambda ds: ds.find("meta/a", [3]),
        lambda ds: ds.train_test_split(0.5, by="meta/a"),
    ],
)
def test_no_other_column_is_read(work):
    """Every other column is damaged, so a read of one would raise."""
    mark = "to be damaged"
    rows = (
        {"a": mark, "meta": {"b": mark, "a": n}, "pair": (mark, n), "safe": {"n": n}, "z": mark}
        for n in range(9)
    )
    colsnap.write("a", rows).close()
    (shard,) = Path("a/shards").iterdir()
    data = shard.read_bytes()
    shard.unlink()
    shard.write_bytes(data.replace(mark.encode(), mark.upper().encode()))
    assert len(work(colsnap.open("a")))
    for name in "a", "meta/b", "pair/0", "z":
        with pytest.raises(colsnap.CorruptError):
            colsnap.open("a").filter(F(*name.split("/")) == mark)


def test_long_text_is_not_held_in_memory(monkeypatch):
    """Compressed text must be copied to be read, so all of it would show."""
    monkeypatch.setattr(pa, "cpu_count", lambda: 2)
    rows = ({"text": f"{n % 400}" + "a" * 1_000_000} for n in range(500))
    ds, pool = colsnap.write("a", rows, compression="zstd"), pa.default_memory_pool()
    arrow_before = pool.max_memory()
    tracemalloc.start()
    try:
        assert len(ds.unique("text")) == 400
        assert len(ds.filter(pc.starts_with(F("text"), "7a"))) == 2
        assert len(ds.filter(lambda batch: [text.startswith("7a") for text in batch["text"]])) == 2
        assert ds.find("text", "7" + "a" * 1_000_000).tolist() == [7, 407]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + pool.max_memory() - arrow_before < ds.nbytes / 3


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda ds: ds.filter(F("nope") > 1), "does not fit the columns.*nope"),
        (lambda ds: ds.filter(F("label") == "cat"), r"pc.field\('a', 'b'\).*label is its number"),
        (lambda ds: ds.select([]).filter(F("nope") > 1), "nope"),
        (lambda ds: ds.filter(F("int") > 1, columns="text"), r"columns \['text'\]"),
        (lambda ds: ds.filter(F("text") > 1), "no kernel"),
        (lambda ds: ds.filter(F("int") + 1), "must give bools"),
        (lambda ds: ds.filter(F("int") / 0 > 1), "divide by zero"),
        (lambda ds: ds.filter("int > 1"), "pyarrow expression"),
        (lambda ds: ds.filter(np.ones(90, bool)), "use select"),
        (lambda ds: ds.filter(lambda batch: True), "a bool for each"),
        (lambda ds: ds.filter(lambda batch: batch["n"]), "found int64"),
        (lambda ds: ds.filter(lambda batch: [[True], []]), "a bool for each"),
        (lambda ds: ds.sort("nope"), "no column 'nope'"),
        (lambda ds: ds.sort("point/y"), "no column 'point/y'"),
        (lambda ds: ds.sort([]), "at least one"),
        (lambda ds: ds.sort("int", "descending"), "must be a bool"),
        (lambda ds: ds.sort("int", [True, False]), "one for each"),
        *((lambda ds, n=n: ds.sort(n), n) for n in ("json", "vector", "wave", "words", "point")),
        (lambda ds: ds.unique("nope"), "no column"),
        (lambda ds: ds.find("meta", 1), "one column"),
        (lambda ds: ds.find("text", 1), "cannot look for 1 in 'text'"),
        (lambda ds: ds.find("int", [1, "a"]), "cannot look for"),
        (lambda ds: ds.find("int", np.ones((2, 2), int)), "cannot look for"),
        (lambda ds: ds.find("label", "fox"), "no class 'fox'"),
        (lambda ds: ds.find("vector", [np.float32([1])]), "cannot look for"),
    ],
)
def test_a_mistake_is_named(stored, work, message):
    with pytest.raises(colsnap.UsageError, match=message):
        work(stored[0])
