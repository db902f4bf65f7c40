"""What goes in comes back exactly, or is refused by name."""

import collections
import decimal
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DTYPES, KINDS, Box, assert_holds, every_kind, exact, random_bits, rows

import colsnap
from colsnap import Column
from colsnap.codecs.protobuf import blobs
from colsnap.dataset import source_of


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("compression", [None, "zstd", "snappy"])
@pytest.mark.parametrize("shard_size", [1, 200_000, 1 << 27])
def test_every_leaf_kind_comes_back(tmp_path, shard_size, compression, mmap):
    elements = every_kind(40)
    colsnap.write(tmp_path, elements, shard_size=shard_size, compression=compression).verify()
    assert_holds(colsnap.open(tmp_path, mmap=mmap), elements)
    singles = colsnap.open(tmp_path, mmap=mmap)
    assert [exact(singles[i]) for i in range(40)] == [exact(element) for element in elements]


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_was_read_can_be_written(tmp_path, kind, optional):
    elements = rows(kind, 30, optional=optional)
    first = colsnap.write(tmp_path / "a", elements, shard_size=300)
    with colsnap.Writer(tmp_path / "b") as by_batch, colsnap.Writer(tmp_path / "c") as by_chunk:
        for start in range(0, 30, 7):
            by_batch.write_batch(first[start : start + 7])
        for (chunk,) in source_of(first).chunks(0, len(first)):
            by_chunk.write_batch(chunk)
    for name in "abc":
        assert colsnap.open(tmp_path / name).spec == first.spec
        assert_holds(colsnap.open(tmp_path / name), elements)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_bits(tmp_path, dtype, shape):
    rng = np.random.default_rng(1)
    elements = [random_bits(rng, dtype, shape) for _ in range(300)]
    assert_holds(colsnap.write(tmp_path, elements, shard_size=500), elements)


SPECS = st.recursive(
    st.tuples(st.sampled_from(sorted(KINDS)), st.booleans()).map(list),
    lambda inner: (
        st.dictionaries(st.text("a/\\é", max_size=3), inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Box, inner, inner)
    ),
    max_leaves=5,
)


@settings(max_examples=80)
@given(
    SPECS,
    st.lists(
        st.tuples(st.integers(1, 20), st.sampled_from(["one", "batch", "append"])), max_size=4
    ),
    st.sampled_from([1, 100, 5000, 1 << 20]),
    st.sampled_from([None, "zstd", "snappy"]),
    st.booleans(),
)
def test_any_nest_written_any_way_reads_as_a_list(
    tmp_path_factory, shape, steps, shard_size, compression, mmap
):
    path, count = tmp_path_factory.mktemp("any"), sum(size for size, _ in steps)
    columns = colsnap.codecs.nest.map_leaves(lambda k: rows(k[0], count, optional=k[1]), shape)

    def pick(key):
        return colsnap.codecs.nest.map_leaves(lambda column: column[key], columns)

    options = {"shard_size": shard_size, "compression": compression, "mode": "append"}
    writer = colsnap.Writer(path, **options)
    for size, how in steps:
        start = len(writer)
        if how == "append":
            writer.close()
            writer = colsnap.Writer(path, **options)
        if how == "batch":
            writer.write_batch(pick(slice(start, start + size)))
        else:
            writer.write_all(map(pick, range(start, start + size)))
    writer.close()
    assert_holds(colsnap.open(path, mmap=mmap), [pick(i) for i in range(count)])


@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(1, 900),
)
def test_fixed_columns_read_the_same_once_every_block_is_checked(
    tmp_path_factory, kinds, shard_size
):
    rng = np.random.default_rng(0)
    columns = tuple(random_bits(rng, dtype, (12, width)) for dtype, width in kinds)
    elements = list(zip(*columns, strict=True))
    ds = colsnap.write(tmp_path_factory.mktemp("fixed"), elements, shard_size=shard_size)
    for _ in range(12):
        picks = rng.permutation(12)
        assert exact(ds[picks]) == exact(tuple(column[picks] for column in columns))
    assert source_of(ds).tables[0].settled


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_reads_the_same_once_every_block_is_checked(tmp_path, kind, compression):
    plain, optional = rows(kind, 90), rows(kind, 90, optional=True)
    elements = [
        (*pair, np.int64(i), np.int64(-i))
        for i, pair in enumerate(zip(plain, optional, strict=True))
    ]
    spec = colsnap.write(tmp_path / "spec", elements).spec
    ds = colsnap.write(
        tmp_path / "a", elements, spec=spec, shard_size=3000, compression=compression
    )
    for seed in range(4):
        assert_holds(ds, elements, seed)
    assert compression or kind == "records" or source_of(ds).tables[0].settled


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_pages_of_one_row_read_the_same_once_every_block_is_checked(tmp_path, compression):
    elements = [[{"text": str(number) * 9000}] for number in range(9)]
    with colsnap.Writer(tmp_path / "a", compression=compression) as writer:
        writer.write_all(elements[:2])
        writer.commit()
        writer.write_all(elements[2:])
    ds = colsnap.open(tmp_path / "a")
    for _ in range(12):
        assert ds[[8, 3, 2, 0, 1, 4, 5, 6, 7]] == [elements[i] for i in (8, 3, 2, 0, 1, 4, 5, 6, 7)]
    assert source_of(ds).tables[0].settled
    assert [ds[i] for i in range(9)] == elements


@pytest.mark.parametrize("count", [1, 2000])
@pytest.mark.parametrize(
    "make",
    [lambda v: colsnap.Ragged(v, [0, 2]), lambda v: colsnap.Sparse([[0], [1]], v, [2])],
)
def test_masked_values_in_a_complex_tensor_are_refused(tmp_path, make, count):
    with colsnap.Writer(tmp_path / "a") as writer:
        writer.write(make(np.array([1, 2])))
        with pytest.raises(colsnap.SpecError, match="missing values"):
            writer.write_batch([make(np.ma.array([1, 2], mask=[False, True]))] * count)


def test_a_void_array_is_no_tensor_of_bytes(tmp_path):
    with colsnap.Writer(tmp_path / "a") as writer:
        writer.write([b"a", b"b"])
        with pytest.raises(colsnap.SpecError, match="cannot be stored"):
            writer.write(np.zeros(2, "V2"))


@given(
    st.lists(st.text("a\0é☃", max_size=70) | st.text("ab", max_size=5), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_many_short_strings_keep_their_nuls_and_accents(tmp_path_factory, words, text, mmap):
    path, elements = tmp_path_factory.mktemp("short"), [w if text else w.encode() for w in words]
    with colsnap.Writer(path) as writer:
        for _ in range(2):
            writer.write_batch(elements * 60)
    assert_holds(colsnap.open(path, mmap=mmap), elements * 120)


@pytest.mark.parametrize(
    ("value", "field", "changed"),
    [
        (colsnap.Ragged([1, 2], [0, 1, 2]), "row_splits", np.array([0, 3, 2])),
        (colsnap.Sparse([[0]], [1], [4]), "indices", np.zeros((2, 1), "i8")),
    ],
)
def test_a_tensor_that_was_changed_since_it_was_made_is_checked(tmp_path, value, field, changed):
    with colsnap.Writer(tmp_path) as writer:
        writer.write(value)
        setattr(value, field, changed)
        with pytest.raises(colsnap.SpecError, match=field):
            writer.write(value)
    assert len(colsnap.open(tmp_path)) == 1


def test_bfloat16_from_torch_jax_and_numpy_keeps_its_bits(tmp_path):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    numbers = [float("nan"), float("inf"), -0.0, 1.5]
    tensor = torch.tensor(numbers, dtype=torch.bfloat16, requires_grad=True)
    array = np.array(numbers, ml_dtypes.bfloat16)
    ds = colsnap.write(tmp_path, [tensor, array, jnp.asarray(array)])
    assert ds.spec == Column("bfloat16", (4,))
    assert ds[0].tobytes() == tensor.detach().view(torch.int16).numpy().tobytes()
    assert exact(ds[1]) == exact(ds[2]) == exact(array)


def test_tensorflow_tensors_and_dlpack_are_leaves(tmp_path):
    tf = pytest.importorskip("tensorflow")

    class OnlyDLPack:
        def __dlpack__(self, **options):
            return np.arange(2).__dlpack__(**options)

        def __dlpack_device__(self):
            return (1, 0)

    element = (tf.constant([1.5]), tf.constant(b"a\0"), tf.constant([b"b\0"]), OnlyDLPack())
    expected = (np.float32([1.5]), b"a\0", np.array([b"b\0"], object), np.arange(2))
    assert exact(colsnap.write(tmp_path, [element])[0]) == exact(expected)


def test_none_is_kept_beside_exact_integers_and_nan(tmp_path):
    ds = colsnap.write(tmp_path, [(2**53 + 1, float("nan")), (None, None), (5, 0.5)])
    integers, floats = ds[:]
    assert integers == [2**53 + 1, None, 5]
    assert np.isnan(floats[0]) and floats[1:] == [None, 0.5]


@pytest.mark.parametrize(
    ("column", "value", "found"),
    [
        (Column("float32", (2,)), np.zeros(2), r"float64\[2\]"),
        (Column("float32"), np.float64(1), "float64"),
        (Column("float32"), 1e300, "1e\\+300"),
        (Column("float32"), 2**24 + 1, "16777217"),
        (Column("bfloat16"), 257, "257"),
        (Column("float8_e4m3fn"), float("inf"), "inf"),
        (Column("int8"), 300, "300"),
        (Column("uint8", (2,)), [1, -1], "-1"),
        (Column("int4"), 9, "9"),
        (Column("int64"), 2.0, "float64"),
        (Column("int64"), True, "bool"),
        (Column("int64"), np.int32(1), "int32"),
        (Column("int64"), None, "None"),
        (Column("int64"), [], r"\[\]"),
        (Column("int64"), {"a": 1}, "dict"),
        (Column("bool"), 1, "int64"),
        (Column("int64", (2,)), [1, 2, 3], r"int64\[3\]"),
        (Column("int64", (None,)), np.zeros((1, 1), "i8"), r"int64\[1, 1\]"),
        (Column("int64", (None, None)), [[1], [2, 3]], "Ragged"),
        (Column("int64", (1,)), np.ma.array([1], mask=[True]), "missing"),
        (Column(bytes), "text", "str"),
        (Column(str), b"bytes", "bytes"),
        (Column(str), "\ud800", "Unicode"),
        (Column("datetime64[s]"), np.datetime64(1, "ms"), r"datetime64\[ms\]"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(tmp_path, column, value, found):
    with colsnap.Writer(tmp_path, spec={"ok": int, "x": column}) as writer:
        for call, argument in [
            (writer.write, {"ok": 1, "x": value}),
            (writer.write_batch, {"ok": [1], "x": [value]}),
        ]:
            with pytest.raises(
                colsnap.SpecError, match=f"element 0, column 'x'.*found.*{found}"
            ) as e:
                call(argument)
            assert f"expected {column}" in str(e.value)
    assert len(colsnap.open(tmp_path)) == 0


@pytest.mark.parametrize(
    "value",
    [
        ["a", b"b"],
        [np.float32(1), np.float64(1)],
        [{"a": b""}, {"b": 1}],
        object(),
        {1, 2},
        [{"box": np.ones(2)}],
        np.array([object()]),
        np.zeros(1, "i4,i4"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_kept_exactly_is_refused(tmp_path, value):
    with pytest.raises(colsnap.SpecError, match="element 0, column 'x'"):
        colsnap.write(tmp_path / "new", [{"x": value}])
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("shard_size", [1, 1 << 20])
@pytest.mark.parametrize(
    ("later", "empty"),
    [
        ([1, 2], np.zeros(0, "i8")),
        ([[0.5, 1]], np.zeros((0, 2))),
        (["a"], np.zeros(0, object)),
        ([{"a": 1}], []),
    ],
)
def test_an_empty_list_fixes_neither_dtype_nor_rank(tmp_path, later, empty, shard_size):
    ds = colsnap.write(tmp_path, [[], None, later, []], shard_size=shard_size)
    assert_holds(ds, [empty, None, ds[2], empty])
    assert np.asarray(ds[2]).tolist() == later


def test_python_numbers_take_the_columns_dtype(tmp_path):
    spec = {"f": "float32", "i": Column("uint8", (None,)), "q": "qint8", "b": "bfloat16"}
    ds = colsnap.write(tmp_path, [{"f": 0.1, "i": [255], "q": np.int8(-3), "b": 2}], spec=spec)
    expected = {"f": np.float32(0.1), "i": np.uint8([255]), "q": np.int8(-3)}
    assert exact(ds[0]) == exact({**expected, "b": ml_dtypes.bfloat16(2)})
    assert ds.spec["q"].dtype == "qint8"


def test_arrays_in_any_memory_order_keep_their_values(tmp_path):
    grid = np.arange(6, dtype="i4").reshape(2, 3)
    forms = [grid.astype(">i4"), np.asfortranarray(grid), grid.repeat(2, 1)[:, ::2]]
    with colsnap.Writer(tmp_path) as writer:
        writer.write_all(forms)
        writer.write_batch(np.asfortranarray(np.stack([grid, grid])).astype(">i4"))
    assert_holds(colsnap.open(tmp_path), [grid] * 5)


@pytest.mark.parametrize("batched", [False, True])
def test_the_spec_remembers_which_element_widened_it(tmp_path, batched):
    column = [[1, 2], [3, 4], [5], [6], None]
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch(column) if batched else writer.write_all(column)
    spec = colsnap.open(tmp_path).spec
    assert spec == Column("int64", (None,), optional=True)
    assert (spec.variable_since, spec.optional_since) == (2, 4)


def test_a_batch_across_fixed_variable_and_all_none_shards(tmp_path):
    parts = [[np.ones((2, 2), "f4")] * 3, [None] * 3, [np.ones((n, 2), "f4") for n in range(3)]]
    for order in (parts, parts[::-1], [parts[1], parts[0], parts[2]]):
        for part in order:
            ds = colsnap.write(tmp_path, part, mode="overwrite" if part is order[0] else "append")
        assert_holds(ds, [row for part in order for row in part])


def test_unknown_rank_needs_a_spec(tmp_path):
    elements = [np.float32(1), np.ones((2, 1), "f4"), np.ones(3, "f4")]
    assert_holds(colsnap.write(tmp_path / "a", elements, spec=Column("f4", None)), elements)
    with pytest.raises(colsnap.SpecError, match=r"element 1: expected float32, found float32\["):
        colsnap.write(tmp_path / "b", elements)


def test_arrow_leaves_learn_what_none_left_open(tmp_path):
    elements = [
        [{"a": None, "d": decimal.Decimal("1.5")}],
        [{"d": decimal.Decimal("22.25"), "a": 1}],
    ]
    for shard_size in (1, 1000):
        ds = colsnap.write(tmp_path, elements, mode="overwrite", shard_size=shard_size)
        assert ds[:] == ds[[0, 1]] == list(ds) == elements


def test_nesting_is_kept_and_pickles(tmp_path):
    element = {"b": Box(1, (2, ())), "a": collections.OrderedDict({7: "x"}), "none": {}}
    found = pickle.loads(pickle.dumps(colsnap.write(tmp_path, [element] * 2)[1]))
    assert found == element and list(found) == ["b", "a", "none"] and found["b"].y == 1


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": 1}, "no 'b'"),
        ({"a": 1, "b": (1, 2), "c": 3}, "an extra 'c'"),
        ({"a": 1, "b": (1,)}, "at 'b', expected a tuple of 2, found a tuple of 1"),
        ({"a": 1, "b": {0: 1, 1: 2}}, "at 'b', expected a tuple of 2, found a dict"),
        (None, "found None"),
    ],
)
def test_other_nesting_is_refused_and_the_writer_goes_on(tmp_path, second, message):
    good = {"a": 1, "b": (1, 2)}
    with colsnap.Writer(tmp_path) as writer:
        writer.write_all([good, good])
        with pytest.raises(colsnap.SpecError, match=f"element 2: .*{message}"):
            writer.write(second)
        writer.write({"b": (3, 4), "a": 5})
    assert list(colsnap.open(tmp_path)) == [good, good, {"a": 5, "b": (3, 4)}]


def test_nesting_has_a_stated_limit(tmp_path):
    element = 1
    for _ in range(100):
        element = {"k": element}
    ds = colsnap.write(tmp_path / "a", [element] * 2)
    assert colsnap.open(tmp_path / "a")[1] == element and ds[[0]] is not None
    with pytest.raises(colsnap.SpecError, match="at most 100 levels"):
        colsnap.write(tmp_path / "b", [{"k": element}])


@pytest.mark.parametrize(
    "make",
    [
        lambda: colsnap.Ragged([1, 2], [0, 3]),
        lambda: colsnap.Ragged([1, 2], [0, 2, 1, 2]),
        lambda: colsnap.Ragged([1, 2], [0.0, 2.0]),
        lambda: colsnap.Sparse([[0]], [1, 2], [3]),
        lambda: Column("no such dtype"),
        lambda: Column("int8", 3),
    ],
)
def test_impossible_tensors_and_columns_are_refused(make):
    with pytest.raises(colsnap.SpecError):
        make()


LONG_LISTS = {
    "lists": lambda i: ["é" * (i % 150), ""][: i % 3],
    "objects": lambda i: np.array([b"\0" * (i % 150)] * (i % 4), object),
    "unicode": lambda i: np.full((i % 3, 2), "a" * (i % 9)),
    "sparse": lambda i: colsnap.Sparse(
        np.ones((i % 20, 2), int), np.ones(i % 20, "f2"), [2, i + 2]
    ),
    "sparse text": lambda i: colsnap.Sparse([[0]], [str(i)], [1]),
    "ragged": lambda i: colsnap.Ragged(np.ones((i % 4, 3), bool), np.int32([0, 0, i % 4])),
    "optional": lambda i: [str(i)] if i % 5 else None,
}


def write_list(path, rows):
    with colsnap.Writer(path) as writer:
        writer.write_batch(rows)
    return colsnap.open(path)


@pytest.mark.parametrize("make", LONG_LISTS.values(), ids=LONG_LISTS)
def test_a_long_list_of_complex_tensors_is_stored_as_its_rows_are(tmp_path, make):
    elements = [make(i) for i in range(1, 2000)]
    each, whole = colsnap.write(tmp_path / "a", elements), write_list(tmp_path / "b", elements)
    assert whole.spec == each.spec
    assert exact(whole[:]) == exact(each[:])


def changed(value, **parts):
    for name, part in parts.items():
        setattr(value, name, np.array(part))
    return value


@pytest.mark.parametrize(
    ("kind", "odd"),
    [
        *[("lists", odd) for odd in ([b"a"], ["a", b"b"], ["\ud800"], [["a"]], "ab")],
        *[("objects", odd) for odd in (np.empty(0), np.array([None]), np.array([[b"a"]]))],
        ("sparse", colsnap.Sparse([[0, 0]], np.ones(1, "f4"), [2, 2])),
        ("sparse", changed(LONG_LISTS["sparse"](1), dense_shape=[2, -1])),
        ("sparse", changed(LONG_LISTS["sparse"](1), indices=[[0, 0], [1, 1]])),
        ("ragged", changed(LONG_LISTS["ragged"](2), row_splits=np.int32([0, 3, 2]))),
    ],
)
def test_an_odd_row_in_a_long_list_is_refused_by_number(tmp_path, kind, odd):
    with pytest.raises(colsnap.SpecError, match="element 1999"):
        write_list(tmp_path, [*map(LONG_LISTS[kind], range(1, 2000)), odd])


def test_blobs_are_never_merged_past_what_protobuf_parses(tmp_path, monkeypatch):
    elements = [colsnap.Ragged(np.arange(n), [0, n]) for n in [1] * 20 + [500] * 3]
    ds, parse = colsnap.write(tmp_path, elements), blobs._decode_merged

    def limited(some, column):
        assert sum(map(len, some)) <= blobs.MAX_BLOB
        return parse(some, column)

    monkeypatch.setattr(blobs, "MAX_BLOB", 5000)
    monkeypatch.setattr(blobs, "_decode_merged", limited)
    assert ds[:] == elements
    assert ds[:21] == elements[:21]


@pytest.mark.parametrize("place", [0, 3, 7])
@pytest.mark.parametrize("splits", [[], [1, 2], [0, 1], [0, 3], [0, 2, 1, 2], [2]])
def test_stored_splits_that_no_ragged_has_are_refused_among_sound_rows(splits, place):
    from colsnap.codecs.protobuf import blobs

    column = Column("int64", (None, None), kind="ragged", ragged_rank=1)
    rows = [colsnap.Ragged(np.arange(n), [0, 0, n][: 3 if n else 1]) for n in range(8)]
    stored = [blobs.encode(row, column) for row in rows]
    assert blobs.decode_all(stored, column) == rows
    odd = changed(colsnap.Ragged([1, 2], [0, 2]), row_splits=np.int64(splits))
    stored[place] = blobs.encode(odd, column)
    with pytest.raises(ValueError):
        blobs.decode_all(stored, column)


@pytest.mark.parametrize("odd", [[256], [-1], [True], [1.0], ["1"], [None], [[1]]])
def test_lists_of_integers_in_a_batch_are_checked_item_by_item(tmp_path, odd):
    rows = [[1, 255], [], [0]]
    with colsnap.Writer(tmp_path, spec={"x": colsnap.Column("uint8", (None,))}) as writer:
        with pytest.raises(colsnap.SpecError, match="element 3"):
            writer.write_batch({"x": [*rows, odd]})
        writer.write_batch({"x": rows})
    assert [row.tolist() for row in colsnap.open(tmp_path)[:]["x"]] == rows
