"""Columns of JSON, of media files and of classes."""

import collections
import datetime
import io
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from crowding import read_directly
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import listed

import colsnap
from colsnap import Column

pytestmark = pytest.mark.usefixtures("in_a_folder")

JSON = Column("json")
PETS = Column("int64", classes=["cat", "dog"])
PLAIN = [{"role": "user", "content": "a"}]
TOOLS = [*PLAIN, {"role": "assistant", "content": "", "tool_calls": [{"id": 1, "args": {}}]}]

TEXTS = st.text(st.characters(), max_size=3) | st.just("\ud800")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(-(10**30)) | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def spelled(value):
    """Equal only for equal values of equal types, with NaN as itself."""
    return json.dumps(value, sort_keys=True)


def assert_holds(ds, rows):
    """By every way of reading, `ds` has these values under "x"."""
    count = len(rows)
    streamed = [row for batch in ds.iterate(2) for row in batch["x"]]
    backwards = ds[list(range(count))[::-1]]["x"][::-1]
    alone = [ds.read(at, "x") for at in range(count)]
    for found in ([e["x"] for e in ds], ds[:]["x"], backwards, streamed, alone):
        assert spelled(found) == spelled(rows)
    if ds.spec["x"].is_json:
        texts = ds.select(range(count)[::-1]).to_arrow()["x"].to_pylist()[::-1]
        assert spelled([text and json.loads(text) for text in texts]) == spelled(rows)


def write(path, rows, **options):
    return colsnap.write(path, ({"x": row} for row in rows), **options)


@settings(max_examples=60)
@given(st.lists(VALUES, min_size=1, max_size=5), st.sampled_from([None, "zstd"]))
def test_any_json_value_reads_back_as_it_was(rows, compression):
    with tempfile.TemporaryDirectory() as folder:
        ds = write(f"{folder}/a", rows, spec={"x": "json"}, compression=compression)
        assert_holds(ds, rows)
        colsnap.export(ds, f"{folder}/a.parquet")
        back = colsnap.convert(f"{folder}/a.parquet", f"{folder}/b")
        assert (back.spec, spelled(back[:]["x"])) == (ds.spec, spelled(rows))


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.fixed_dictionaries({"k": VALUES}), max_size=2), min_size=1, max_size=4),
    st.sampled_from([1, 1 << 20]),
)
def test_lists_of_dicts_need_no_spec_and_keep_every_key_and_type(rows, shard_size):
    with tempfile.TemporaryDirectory() as folder:
        assert_holds(write(folder, rows, shard_size=shard_size), rows)


LATE = {
    "a key more": (PLAIN, TOOLS),
    "an integer among floats": ([{"n": 0.5}], [{"n": 1}]),
    "a float among integers": ([{"n": 1}], [{"n": 1.0}]),
    "parts after text": ("hi", [{"type": "text"}]),
    "text after parts": ([{"type": "text"}], "hi"),
    "a mixed list": ([1, 2], [1, "a"]),
    "a None in a list": (["a"], ["a", None]),
    "uneven lists": ([[0.5], [1.5]], [[0.5], []]),
    "a dict after numbers": (True, {"a": 1}),
    "a dict after None": (None, {"a": {}}),
    "a mixed list after empty ones": ([], [2**53 + 1, 0.5]),
}


@pytest.mark.parametrize("how", ["elements", "batch", "shards", "append", "concat", "build"])
@pytest.mark.parametrize("case", LATE)
def test_a_late_irregular_value_makes_its_column_json(case, how):
    usual, odd = LATE[case]
    first, second = [usual, usual, None, usual], [usual, odd, usual, None]
    if how == "batch":
        with colsnap.Writer("ds") as writer:
            writer.write_batch({"x": first + second})
        ds = colsnap.open("ds")
    elif how == "concat":
        ds = colsnap.concat([write("a", first), write("b", second)])
    elif how == "append":
        write("ds", first, compression="zstd")
        ds = write("ds", second, mode="append")
    elif how == "build":
        ds = colsnap.build("ds", lambda rows: [{"x": r} for r in rows], [first, second], workers=0)
    else:
        ds = write("ds", first + second, shard_size=1 if how == "shards" else 1 << 20)
    assert ds.spec["x"] == replace(JSON, optional=True)
    assert_holds(ds, first + second)
    assert_holds(colsnap.write("copy", ds), first + second)
    if how == "append":
        ds.verify()
        assert_holds(colsnap.compact("ds") and colsnap.open("ds"), first + second)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("usual", [[1, 2], [[0.5], [1.5]], ["a", "b"], "héllo", PLAIN * 2])
def test_parts_and_direct_reads_of_a_column_that_became_json(usual, compression, monkeypatch):
    rows = [usual, None, usual, TOOLS, "é\ud800"]
    parts = [write("a", rows[:3], compression=compression), write("b", rows[3:])]
    appended = write("a", rows[3:], mode="append", compression=compression)
    size = len(usual.encode() if usual == "héllo" else usual)
    for ds in (appended, colsnap.concat(parts), appended.select(np.arange(5))):
        for key in (-1, slice(1, None)):
            found = [ds.read(at, "x", key) for at in range(5)]
            assert spelled(found) == spelled([row and row[key] for row in rows])
        assert ds.lengths("x").tolist() == [size, 0, size, 2, 5]
        with pytest.raises(colsnap.UsageError, match="needs a column of bytes or str"):
            ds.open_file(0, "x")
    for outside in (lambda name, is_values: is_values, lambda name, is_values: True):
        read_directly(monkeypatch, outside)
        assert_holds(colsnap.open("a"), rows)
        assert_holds(colsnap.open("a", mmap=False), rows)


@pytest.mark.parametrize("shard_size", [1, 1 << 20])
@pytest.mark.parametrize("usual", [{"a": 1, "b": {"c": ["x"]}}, {}])
@pytest.mark.parametrize("odd", [{"a": 1}, {"z": [1, None]}, None, "text", 2.5])
def test_a_dict_whose_keys_differ_becomes_one_json_column(usual, odd, shard_size):
    rows = [{"id": np.int8(i), "x": x} for i, x in enumerate([usual, usual, odd, usual])]
    ds = colsnap.write("ds", rows, shard_size=shard_size)
    assert (ds.spec, list(ds)) == ({"id": Column("int8"), "x": JSON}, rows)
    assert colsnap.clean("ds").files == 0
    colsnap.write("committed", rows[:2])
    with pytest.raises(colsnap.SpecError, match=r"element 2: 'x'.*Column\(\"json\"\)"):
        colsnap.write("committed", rows[2:], mode="append")


def test_a_copy_makes_committed_dicts_json():
    rows = [{"a": 1, "b": {"c": ["x"], "d": [0.5]}}]
    ds = write("ds", rows)
    with pytest.raises(colsnap.SpecError, match="copy the dataset with a spec"):
        write("ds", [{"z": 1}], mode="append")
    copy = colsnap.write("copy", ds, spec={"x": JSON})
    with pytest.raises(colsnap.SpecError, match=r"found a dict of \('a', 'b'\); copy"):
        colsnap.concat([copy, ds])
    write("copy", [{"z": 1}], mode="append")
    assert_holds(colsnap.write("copy", ds, mode="append"), [*rows, {"z": 1}, *rows])


@pytest.mark.parametrize(
    "cells",
    [
        [{"a": 1}, {"b": 2.5}],
        [PLAIN, TOOLS],
        [[{"a": 1}, {"a": 2.5}]],
        ["hi", [{"type": "text"}]],
        [[1, "a"]],
    ],
)
def test_irregular_cells_of_a_pandas_frame_stay_as_they_are(cells):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [*cells, np.nan], "regular": [{"n": 1}] * (len(cells) + 1)})
    ds = colsnap.convert(frame, "ds")
    assert ds.spec == {"x": replace(JSON, optional=True), "regular": {"n": Column(int)}}
    assert_holds(ds, [*cells, None])
    assert frame["x"].dtype == object


def test_a_spec_settles_the_cells_of_a_pandas_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [1, "a"], "y": [{"a": 1}, {}]})
    ds = colsnap.convert(frame, "ds", spec={"x": JSON, "y": {"a": Column(int, optional=True)}})
    assert list(ds) == [{"x": 1, "y": {"a": 1}}, {"x": "a", "y": {"a": None}}]


def test_a_refused_element_turns_no_dict_into_json():
    with colsnap.Writer("ds") as writer:
        writer.write({"id": 1, "x": {"a": 1}, "y": {"a": np.float32(1)}})
        for odd in ({"id": "a", "x": {}}, {"x": {"b": b""}}, {"y": {}}):
            with pytest.raises(colsnap.SpecError, match="element 1"):
                writer.write({"id": 1, "x": {"a": 1}, "y": {"a": np.float32(1)}} | odd)
    assert colsnap.open("ds").spec["x"] == {"a": Column("int64")}


@pytest.mark.parametrize("second", [2.5, "a", [1], 2**64])
def test_another_regular_type_is_still_a_mistake(second):
    with pytest.raises(colsnap.SpecError, match="element 1, column 'x': expected int64"):
        write("ds", [0, second])
    assert_holds(write("ds", [0, second], spec={"x": JSON}), [0, second])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [(1, 2)]}, r"a tuple at \['a'\]\[0\]"),
        ({1: "a"}, "the key 1"),
        ([b"a"], "a bytes"),
        ({"a"}, "a set"),
        ([np.ones(1)], "tolist"),
        (datetime.date(2020, 1, 1), "a date"),
        (np.timedelta64(1, "s"), "a timedelta64"),
        ("\ud83d" + "\ude00", "two surrogates"),
        (10**5000, "digits"),
        (nested(201), "at most 200 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_json_would_change_is_refused(value, message):
    with pytest.raises(colsnap.SpecError, match=f"element 0, column 'x'.*{message}"):
        write("ds", [value], spec={"x": JSON})


def test_json_takes_numpys_scalars_any_mapping_and_deep_nesting():
    given = [collections.OrderedDict(a=np.int8(1), b=np.float32(0.5)), nested(200)]
    assert_holds(write("ds", given, spec={"x": JSON}), [{"a": 1, "b": 0.5}, nested(200)])
    loop = []
    loop.append(loop)
    with pytest.raises(colsnap.SpecError, match="at most 200 levels"):
        write("loop", [loop])


def test_only_arrows_json_type_is_taken_as_encoded():
    texts = ['"a"', "[NaN]"]
    with colsnap.Writer("ds", spec={"x": JSON}) as writer:
        writer.write_batch({"x": pa.array(texts)})
        writer.write_batch({"x": pa.array(texts, pa.json_())})
        within = pa.ListArray.from_arrays([0, 1], pa.array(texts[:1], pa.json_()))
        writer.write_batch({"x": within})
        for bad in ("a", "1,2", "", json.dumps(nested(201))):
            with pytest.raises(colsnap.SpecError, match="is said to be JSON"):
                writer.write_batch({"x": pa.array([bad], pa.json_())})
    assert_holds(colsnap.open("ds"), [*texts, "a", [float("nan")], ["a"]])
    table = pa.table({"x": pa.array(texts, pa.json_())})
    assert colsnap.convert(table, "text", spec={"x": str})[:]["x"] == texts


@pytest.mark.parametrize("how", ["arrow", "a.parquet", "a.arrow", "a.jsonl"])
def test_json_that_is_converted_onto_regular_chats_adds_values(how):
    source = write("source", [TOOLS, "hi"])
    if how == "arrow":
        how = pa.table({"x": source.to_arrow()["x"]})
    else:
        colsnap.export(source, how)
    write("ds", [PLAIN])
    assert_holds(colsnap.convert(how, "ds", mode="append"), [PLAIN, TOOLS, "hi"])


def test_a_key_that_the_spec_calls_optional_may_be_absent():
    maybe = Column("int64", optional=True)
    spec = {"id": int, "a": maybe, "in": {"b": maybe}}
    with colsnap.Writer("ds", spec=spec) as writer:
        writer.write_all([{"id": 0}, {"id": 1, "in": {}}, {"id": 2, "a": 1, "in": {"b": 2}}])
        writer.write_batch({"id": [3]})
        writer.write_batch(pa.table({"id": [4], "a": [5]}))
        for bad, message in [({"a": 1}, "no 'id'"), ({"id": 1, "typo": 1}, "an extra 'typo'")]:
            with pytest.raises(colsnap.SpecError, match=message):
                writer.write(bad)
        with pytest.raises(colsnap.SpecError, match="column 'id': expected int64"):
            writer.write({"id": "a"})
    found = colsnap.open("ds")[:]
    assert (found["a"], found["in"]["b"]) == ([None, None, 1, None, 5], [None, None, 2, None, None])
    with pytest.raises(colsnap.SpecError, match="no 'a'"):
        colsnap.write("no-spec", [{"id": 0, "a": None}, {"id": 1}])


@pytest.fixture
def pil():
    return pytest.importorskip("PIL.Image")


def test_a_pil_image_of_any_mode_is_kept_exactly_or_refused(pil):
    noise, kept = np.random.default_rng(0).bytes(768), set()
    for mode in (*pil.MODES, "I;16B"):
        image = pil.frombytes(mode, (5, 3), noise)
        if mode in ("P", "PA"):
            image.putpalette(noise)
        try:
            ds = write("ds", [image], mode="overwrite")
        except colsnap.SpecError as error:
            assert f"mode {mode} that cannot be stored without loss" in str(error)
            continue
        back = pil.open(io.BytesIO(ds[0]["x"]))
        assert ds.spec["x"] == Column("image")
        assert (back.mode, back.size, back.tobytes()) == (mode, (5, 3), image.tobytes())
        assert back.getpalette() == image.getpalette()
        kept.add(mode)
    assert kept >= {"1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "I;16B", "F"}


def test_an_opened_image_keeps_its_file_until_it_is_changed(pil):
    pil.new("RGB", (16, 16), "red").save("a.jpg")
    with open("a.jpg", "rb") as file, pil.open("a.jpg") as opened, pil.open("a.jpg") as drawn:
        drawn.putpixel((0, 0), (1, 2, 3))
        first, second = write("ds", [[opened, drawn]])[0]["x"]
        assert first == file.read()
        assert pil.open(io.BytesIO(second)).tobytes() == drawn.tobytes()


def test_an_image_that_was_closed_unread_is_refused(pil):
    pil.new("L", (2, 2)).save("a.png")
    with pil.open("a.png") as image:
        pass
    with pytest.raises(colsnap.SpecError, match="closed before it was read"):
        write("ds", [image])


def test_media_of_different_kinds_do_not_join():
    images, sounds = (write(kind, [b"a"], spec={"x": kind}) for kind in ("image", "audio"))
    assert write("image", [b"b"], mode="append").spec == images.spec
    with pytest.raises(colsnap.SpecError, match="expected image, found audio"):
        colsnap.concat([images, sounds])
    with pytest.raises(colsnap.SpecError, match="expected image, found audio"):
        colsnap.write("image", sounds, mode="append")
    assert colsnap.write("plain", sounds, spec={"x": bytes})[:] == {"x": [b"a"]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Column("float32", classes=["a"]),
        lambda: Column("int8", classes="ab"),
        lambda: Column("int8", classes=[]),
        lambda: Column("int8", classes=[0, 1]),
        lambda: Column("int8", classes=["a", "a"]),
        lambda: Column("int8", classes=list(map(str, range(129)))),
        lambda: Column("json", (None,)),
        lambda: Column("image", (None, None), kind="ragged"),
    ],
)
def test_a_column_that_makes_no_sense_is_refused(make):
    with pytest.raises(colsnap.SpecError):
        make()


@pytest.mark.parametrize("stray", [2, 300])
@pytest.mark.parametrize("shape", [(), (None,)])
def test_a_label_outside_the_classes_is_refused(stray, shape):
    def rows(*labels):
        return [[label] * 2 for label in labels] if shape else list(labels)

    write("ds", rows(-1), spec={"x": replace(PETS, shape=shape)})
    with colsnap.Writer("ds", mode="append") as writer:
        for make in (list, np.array, pa.array):
            with pytest.raises(colsnap.SpecError, match=f"element 2, .* the label {stray},"):
                writer.write_batch({"x": make(rows(0, stray))})
        with pytest.raises(colsnap.SpecError, match=f"element 1, .* the label {stray},"):
            writer.write({"x": rows(stray)[0]})
        writer.write_batch({"x": np.array(rows(1))})
    ds = colsnap.open("ds")
    assert (ds.spec["x"].classes, listed(ds)) == (PETS.classes, [{"x": x} for x in rows(-1, 1)])


def test_lists_of_labels_take_names_and_keep_negative_numbers():
    spec, rows = {"x": replace(PETS, shape=(None,))}, [["dog", "cat"], [], ["dog"]]
    expected = [{"x": row} for row in ([1, 0], [], [1])]
    assert listed(write("lists", rows, spec=spec)) == expected
    assert listed(colsnap.convert(pa.table({"x": rows}), "arrow", spec=spec)) == expected
    with pytest.raises(colsnap.SpecError, match="'fox', which is none of them"):
        write("odd", [["dog", "fox"]], spec=spec)

    masked = write("masked", [[-100, "dog", -1, 0]], spec=spec)
    swapped = Column("int8", (None,), classes=["dog", "cat"])
    assert colsnap.write("copy", masked, spec={"x": swapped})[0]["x"].tolist() == [-100, 0, -1, 1]
    with pytest.raises(colsnap.SpecError, match="-100, which does not fit uint8"):
        colsnap.write("unsigned", masked, spec={"x": replace(swapped, dtype="uint8")})


def test_class_names_survive_a_join_or_it_is_refused():
    def named(*names):
        return write("".join(names), names, spec={"x": Column("int64", classes=names)})

    pets, more, others = named("cat", "dog"), named("cat", "dog", "fox"), named("dog", "fox")
    assert colsnap.concat([pets, more]).spec == colsnap.mix([more, pets], [1, 1]).spec == more.spec
    for odd in (others, write("unnamed", [0])):
        for pair in ([pets, odd], [odd, pets]):
            with pytest.raises(colsnap.SpecError, match="one class throughout"):
                colsnap.concat(pair)
    for target in ("dogfox", "unnamed"):
        with pytest.raises(colsnap.SpecError, match="one class throughout"):
            colsnap.write(target, pets, mode="append")
    renumbered = colsnap.write("renumbered", others, spec=more.spec)
    ds = colsnap.write("catdog", renumbered, mode="append")
    assert [ds.spec["x"].classes[row["x"]] for row in ds] == ["cat", "dog", "dog", "fox"]
    assert write("catdog", [2], mode="append", spec={"x": "int64"}).spec == more.spec


def test_names_that_format_1_kept_in_metadata_are_the_columns():
    shutil.copytree(Path(__file__).parent.parent / "released/labels-1", "old")
    assert colsnap.open("old").spec == {"x": PETS}
    with pytest.raises(colsnap.SpecError, match="one class throughout"):
        write("old", [0], mode="append", spec={"x": Column("int64", classes=["dog", "fox"])})
    assert write("old", ["dog"], mode="append", spec={"x": PETS})[:]["x"].tolist() == [0, 1, 1]


@pytest.fixture
def ds():
    spec = {"x": JSON, "image": "image", "more": Column("audio", (None,)), "label": PETS}
    rows = [{"x": x, "image": b"i", "more": [b"a"], "label": 1} for x in (TOOLS, "a")]
    return colsnap.write("ds", rows, spec=spec)


def test_parts_and_direct_reads_of_media(ds, monkeypatch):
    assert (ds.read(0, "image", slice(1)), ds.read(1, "more", 0)) == (b"i", b"a")
    assert ds.open_file(1, "image").read() == b"i"
    assert ds.lengths("image").tolist() == ds.lengths("more").tolist() == [1, 1]
    read_directly(monkeypatch)
    batch = colsnap.open("ds")[[1, 0]]
    assert (batch["image"], batch["more"][0].tolist()) == ([b"i"] * 2, [b"a"])


def test_windows_keep_class_names():
    tags = write("tags", [[0, 1, 1], [0]], spec={"x": replace(PETS, shape=(None,))})
    assert tags.windows("x", 2).spec == {"x": replace(PETS, shape=(2,))}


def test_added_columns_and_the_cache_keep_their_meaning(ds):
    colsnap.add_columns("ds", {"new": [PLAIN, TOOLS]})
    assert colsnap.open("ds").spec == ds.spec | {"new": JSON}

    @colsnap.cache("cache", inputs=[])
    def chats():
        yield from ({"x": PLAIN}, {"x": TOOLS})

    for _ in range(2):
        assert list(chats()) == [{"x": PLAIN}, {"x": TOOLS}]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_leaves_json_and_files_as_they_are(ds, workers):
    pytest.importorskip("torch")
    from colsnap.torch import Loader

    (batch,) = Loader(ds, 2, num_workers=workers)
    assert (batch["x"], batch["image"], batch["label"].tolist()) == (
        [TOOLS, "a"],
        [b"i"] * 2,
        [1, 1],
    )


def test_tensorflow_gets_bytes_numbers_and_json_as_text(ds):
    tf = pytest.importorskip("tensorflow")
    (batch,) = ds.to_tf(2)
    for texts in (batch["x"], [element["x"] for element in ds.to_tf()]):
        assert [json.loads(text.numpy()) for text in texts] == [TOOLS, "a"]
    assert (batch["image"].numpy().tolist(), batch["more"].to_list()) == ([b"i"] * 2, [[b"a"]] * 2)
    colsnap.export(ds, "snapshot", format="tf-v2")
    first = next(tf.data.Dataset.load("snapshot").as_numpy_iterator())
    assert (json.loads(first["x"]), first["more"].tolist(), first["label"]) == (TOOLS, [b"a"], 1)
    colsnap.export(ds, "a.tfrecord")
    (record, _) = tf.data.TFRecordDataset("a.tfrecord").as_numpy_iterator()
    found = tf.train.Example.FromString(record).features.feature
    assert (json.loads(found["x"].bytes_list.value[0]), found["image"].bytes_list.value) == (
        TOOLS,
        [b"i"],
    )
