"""Deleting and updating elements, and dropping and renaming columns."""

import pickle
import shutil

import histories
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import samples
import second_reader
from crowding import read_directly
from samples import assert_holds, exact

import colsnap
from colsnap import Column
from colsnap.dataset import source_of
from colsnap.engine.read import edited
from colsnap.engine.write.sink import Sink


def notes(start, stop):
    return [
        {"id": np.int64(i), "text": f"note {i}", "tokens": np.arange(i, i + i % 7, dtype="i4")}
        for i in range(start, stop)
    ]


def edit(path, rows, gone, changed, names, seed=0):
    """Give some rows the values of others, and then delete some. Returns what a list would hold."""
    rows, donors = [*map(dict, rows)], np.random.default_rng(seed).choice(len(rows), len(changed))
    batch = {name: [rows[donor][name] for donor in donors] for name in names}
    colsnap.update(path, changed, batch)
    for place, index in enumerate(changed):
        rows[index].update({name: batch[name][place] for name in names})
    colsnap.delete(path, gone)
    return [row for index, row in enumerate(rows) if index not in set(gone)]


def stored_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize(("compression", "mmap"), [(None, True), ("zstd", True), (None, False)])
def test_every_kind_of_column_takes_edits(tmp_path, monkeypatch, compression, mmap):
    monkeypatch.setattr(edited, "_FEW_RUNS", 2)
    rows = samples.every_kind(24)
    colsnap.write(tmp_path / "a", rows, compression=compression, shard_size=200_000)
    rows = edit(tmp_path / "a", rows, [0, 5, 6, 23], [9, 2, 5, 17, 2], list(rows[0]))
    rows = edit(tmp_path / "a", rows, [3], [1, 12], list(rows[0])[::3], seed=1)
    assert_holds(ds := colsnap.open(tmp_path / "a", mmap=mmap), rows)
    ds.verify()
    for name in ds.spec:
        assert [exact(ds.read(i, name)) for i in (1, 11)] == [exact(rows[i][name]) for i in (1, 11)]
    assert exact(list(colsnap.write(tmp_path / "copy", ds))) == exact(rows)
    assert exact(list(colsnap.compact(tmp_path / "a"))) == exact(rows)


PLANS = [
    lambda ds: ds.pack(8)[:],
    lambda ds: ds.windows("tokens", 2, cross=False)[:],
    lambda ds: ds.clips(2, by="text")[:],
    lambda ds: list(ds.iterate(budget=200, by="tokens", shuffle=True)),
    lambda ds: list(ds.iterate(128, weights="id", shuffle=True)),
    lambda ds: ds.filter(pc.list_value_length(pc.field("tokens")) > 2).sort("text")[:],
    lambda ds: (ds.unique("tokens")[:], ds.find("text", ["note 5", "note 300"])),
]


@pytest.mark.parametrize("place", ["mapped", "unmapped", "beyond memory", "compressed", "bucket"])
def test_every_way_of_reading_sees_the_edits(request, tmp_path, monkeypatch, place):
    histories.list_early(monkeypatch, 4)
    monkeypatch.setattr(edited, "_STEP", 100)
    path = request.getfixturevalue("bucket").url if place == "bucket" else tmp_path / "data"
    rows, rng = notes(0, 400), np.random.default_rng(0)
    colsnap.write(
        path, rows, shard_size=4000, compression="zstd" if place == "compressed" else None
    )
    for turn in range(5):
        gone, changed = rng.choice(len(rows), 9).tolist(), rng.choice(len(rows), 20).tolist()
        rows = edit(path, rows, gone, changed, ["tokens", "text"][: 1 + turn % 2], turn)
    colsnap.write(path, notes(400, 420), mode="append")
    rows += notes(400, 420)
    plain = colsnap.write(tmp_path / "plain", rows)
    if place == "beyond memory":
        read_directly(monkeypatch)
    ds = colsnap.open(path, mmap=place != "unmapped")
    assert_holds(ds, rows)
    ds.verify()
    picks = rng.permutation(len(ds))[:150]
    for view in (lambda d: d, lambda d: d.select(picks), lambda d: colsnap.concat([d, plain, d])):
        mine, theirs = view(ds), view(plain)
        assert mine.to_arrow().equals(theirs.to_arrow())
        assert mine.to_arrow_reader(batch_size=7).read_all().equals(theirs.to_arrow())
        assert mine.lengths("tokens").tolist() == theirs.lengths("tokens").tolist()
        assert np.array_equal(*(d.windows("tokens", 9, 5)[:]["tokens"] for d in (mine, theirs)))
        for index in (0, 37, -1):
            assert mine.open_file(index, "text").read() == theirs[index]["text"].encode()
            assert exact(mine.read(index, "tokens", slice(1, 3))) == exact(
                theirs[index]["tokens"][1:3]
            )
            assert exact(mine.windows("tokens", 9).read(index, None, slice(2, 8))) == exact(
                theirs.windows("tokens", 9)[index]["tokens"][2:8]
            )
        for plan in PLANS:
            assert exact(plan(mine)) == exact(plan(theirs))
    for shuffle in (False, True, "blocks", "lanes"):
        found = sorted(i for batch in ds.iterate(32, shuffle=shuffle) for i in batch["id"])
        assert found == [row["id"] for row in rows]
    assert exact(list(pickle.loads(pickle.dumps(ds)))) == exact(rows)
    assert rows[0]["text"] in ds._repr_html_()
    colsnap.export(ds, tmp_path / "out.parquet")
    assert samples.listed(
        colsnap.convert(tmp_path / "out.parquet", tmp_path / "back")
    ) == samples.listed(plain)


def test_later_commits_follow_edits_and_a_second_reader_agrees(tmp_path, monkeypatch):
    histories.list_early(monkeypatch)

    def check():
        assert_holds(ds := colsnap.open(tmp_path), rows)
        assert exact(second_reader.columns(tmp_path)) == exact(
            {name: [row[name] for row in rows] for name in rows[0]}
        )
        name = "tokens" if "tokens" in rows[0] else "text"
        items = np.concatenate([row[name] for row in rows])
        assert ds.windows(name, 1)[:][name].ravel().tolist() == items.tolist()

    colsnap.write(tmp_path, rows := notes(0, 40), shard_size=300)
    for turn in range(4):
        rows = edit(tmp_path, rows, [turn, 30], [7, turn + 9], ["tokens", "text"], turn)
    colsnap.add_columns(tmp_path, lambda row: {"twice": row["id"] * 2})
    rows = [row | {"twice": row["id"] * 2} for row in rows]
    check()
    rows = edit(tmp_path, rows, [1, 2], [0, 20], ["twice", "text"])
    colsnap.rename_columns(tmp_path, swap := {"tokens": "text", "text": "tokens"})
    colsnap.rename_columns(tmp_path, {"tokens": "words", "id": "twice", "twice": "id"})
    swap |= {"text": "words", "id": "twice", "twice": "id"}
    rows = [{swap[name]: row[name] for name in row} for row in rows]
    check()
    more = rows[:9]
    colsnap.build(tmp_path, lambda split: more[split::3], range(3), mode="append", workers=0)
    rows = edit(tmp_path, rows + more[::3] + more[1::3] + more[2::3], [4], [5, 33], ["text"])
    check()
    colsnap.drop_columns(tmp_path, ["twice", "words"])
    rows = [{name: row[name] for name in ("text", "id")} for row in rows]
    check()
    colsnap.compact(tmp_path, shard_size=300)
    check()


def test_a_dataset_of_format_1_takes_every_edit(tmp_path):
    path = shutil.copytree(histories.RELEASED / "format-1" / "small", tmp_path / "data")
    old = list(colsnap.open(path))
    rows = edit(path, old, [0], [1, 2], ["name"])
    colsnap.rename_columns(path, {"name": "title"})
    assert list(colsnap.drop_columns(path, "id")) == [{"title": row["name"]} for row in rows]
    assert list(colsnap.open(path, version=2)) == old


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        *[(name, [3, 3]) for name in ("delete", "rename")],
        ("update", [3, 2]),
        *[(name, [2, 2]) for name in ("append", "add_columns", "drop_columns")],
    ],
)
def test_a_release_that_knows_no_edits_is_kept_out_by_the_format(tmp_path, name, formats):
    colsnap.write(tmp_path, notes(0, 9))
    for change, format in zip((RIVALS[name][0], colsnap.compact), formats, strict=True):
        change(tmp_path)
        assert second_reader.newest(tmp_path)["format"] == format


def test_edits_write_little_and_a_reader_has_few_lists_of_rows_to_open(tmp_path):
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch({"x": np.zeros((20_000, 64)), "y": (y := np.zeros(20_000))})
    whole, rng = stored_bytes(tmp_path), np.random.default_rng(0)
    for turn in range(100):
        before, indices = stored_bytes(tmp_path), rng.choice(len(y), 20)
        if turn % 5:
            ds, y[indices] = colsnap.update(tmp_path, indices, {"y": [float(turn)] * 20}), turn
        else:
            ds, y = colsnap.delete(tmp_path, indices), np.delete(y, indices)
        assert stored_bytes(tmp_path) - before < whole / 300
    assert np.array_equal(ds[:]["y"], y)
    assert max(map(len, source_of(ds).manifest.row_lists)) <= 6


def test_arrow_is_served_in_place_between_edits_and_in_few_pieces_among_many(tmp_path):
    def is_in_place(chunk):
        data = source_of(ds).tables[0].shards.shard(0).data
        return 0 <= chunk.buffers()[1].address - data.ctypes.data < len(data)

    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch({"x": np.arange(300_000)})
    colsnap.delete(tmp_path, [5, 100_000])
    ds = colsnap.update(tmp_path, [7], {"x": [-1]})
    assert [*map(is_in_place, ds.to_arrow()["x"].chunks)] == [True, True, False, True, True]
    expected = np.delete(ds[:]["x"], np.s_[:90_000:3])
    ds = colsnap.delete(ds, slice(0, 90_000, 3))
    column = ds.to_arrow()["x"]
    assert np.array_equal(column, expected) and column.num_chunks <= 3
    assert is_in_place(column.chunks[-1])


def ids(ds):
    return ds[:]["id"].tolist()


def test_the_indices_of_views_are_translated(tmp_path):
    ds = colsnap.write(tmp_path, notes(0, 20))
    view = ds.select(slice(None, None, -1)).select([0, 5, 6, 5])
    assert colsnap.update(view, [1, -2], {"id": [114, 113]})[13:15]["id"].tolist() == [113, 114]
    narrow = colsnap.open(tmp_path, columns="text")
    colsnap.update(narrow.select([2]), slice(None), {"id": [102]})
    both = colsnap.concat([ds.select([1, 3]), colsnap.open(tmp_path).select([7, 8])])
    ds = colsnap.delete(both, [False, True, True, False])
    assert ids(ds)[:7] == [0, 1, 102, 4, 5, 6, 8]
    assert ids(colsnap.delete(ds.select(range(2, 18)))) == [0, 1]
    assert ids(colsnap.delete(tmp_path, -1)) == [0]
    ds = colsnap.delete(tmp_path, [])
    assert colsnap.delete(ds.select([])).version == ds.version == 6
    ds = colsnap.delete(tmp_path, slice(None))
    assert ids(ds) == [] == ds.to_arrow().to_pylist()
    assert ids(colsnap.compact(tmp_path)) == []
    assert ids(colsnap.write(tmp_path, notes(5, 7), mode="append")) == [5, 6]
    assert ids(colsnap.open(tmp_path, version=1)) == list(range(20))


def test_a_batch_may_be_nested_named_or_a_table(tmp_path):
    spec = {"a": {"b": "int8", "c": str}, "t": ("float32", bytes), "later": None}
    colsnap.write(
        tmp_path / "n", [{"a": {"b": 0, "c": ""}, "t": (0, b""), "later": None}] * 2, spec=spec
    )
    colsnap.update(tmp_path / "n", [0], {"a/b": [1], "t": {1: [b"x"]}})
    colsnap.update(tmp_path / "n", [1], pa.table({"a": [{"c": "y"}], "later": [[1, 2]]}))
    ds = colsnap.update(tmp_path / "n", [1], {"t": ([0.5], [b"z"]), "a": {"b": np.int8([2])}})
    assert samples.listed(ds) == [
        {"a": {"b": 1, "c": ""}, "t": (0, b"x"), "later": None},
        {"a": {"b": 2, "c": "y"}, "t": (0.5, b"z"), "later": [1, 2]},
    ]
    assert ds.spec["a"]["b"] == Column("int8")
    colsnap.write(tmp_path / "leaf", range(3))
    assert list(colsnap.update(tmp_path / "leaf", np.arange(3) > 0, pa.array([8, 9]))) == [0, 8, 9]


def test_the_rows_of_a_pandas_frame_count_by_their_order(tmp_path):
    frame = colsnap.write(tmp_path, notes(0, 5)).to_arrow().to_pandas().iloc[[3, 0, 1]][["id"]]
    assert ids(colsnap.update(tmp_path, frame.index, frame + 10)) == [10, 11, 2, 13, 4]


REFUSED = [
    (colsnap.RangeError, "index 5 is out of range", lambda p: colsnap.delete(p, [0, 5])),
    (colsnap.RangeError, "does not fit 5", lambda p: colsnap.delete(p, [True])),
    (colsnap.RangeError, "one dimension", lambda p: colsnap.delete(p, [[0]])),
    (colsnap.RangeError, "an index is", lambda p: colsnap.update(p, [0.5], {"n": [1]})),
    (colsnap.UsageError, "say which", colsnap.delete),
    (colsnap.UsageError, "is no index", lambda p: colsnap.delete(p, colsnap.open(p).select([0]))),
    (colsnap.UsageError, "say which", lambda p: colsnap.delete(colsnap.open(p))),
    (colsnap.UsageError, "windows", lambda p: colsnap.delete(colsnap.open(p).windows("v", 2))),
    (
        colsnap.UsageError,
        "one dataset at a time",
        lambda p: colsnap.delete(
            colsnap.concat([ds := colsnap.open(p), colsnap.write(f"{p}2", ds)])
        ),
    ),
    (colsnap.UsageError, "no column 'm'", lambda p: colsnap.update(p, [0], {"m": [1]})),
    (colsnap.SpecError, "no column", lambda p: colsnap.update(p, [0], {})),
    (colsnap.SpecError, "expected a dict", lambda p: colsnap.update(p, [0], [{"n": 1}])),
    (colsnap.SpecError, "1 rows for 2", lambda p: colsnap.update(p, [0, 1], {"n": [1]})),
    (colsnap.SpecError, "a list or an array", lambda p: colsnap.update(p, 0, {"n": 1})),
    (colsnap.SpecError, "'n'.*int8", lambda p: colsnap.update(p, [0], {"n": [300]})),
    (colsnap.SpecError, "'n'.*int8", lambda p: colsnap.update(p, [0], {"n": np.array([0.5])})),
    (colsnap.SpecError, "'n'.*None", lambda p: colsnap.update(p, [0], {"n": [None]})),
    (colsnap.SpecError, "'v'", lambda p: colsnap.update(p, [0], {"v": np.zeros((1, 3))})),
    (colsnap.SpecError, "'label'", lambda p: colsnap.update(p, [0], {"label": np.array([2])})),
    (colsnap.UsageError, "no column 'm'", lambda p: colsnap.drop_columns(p, ["n", "m"])),
    (colsnap.SpecError, "at least one", lambda p: colsnap.drop_columns(p, ["n", "v", "label"])),
    (colsnap.UsageError, "no column 'm'", lambda p: colsnap.rename_columns(p, {"m": "k"})),
    (colsnap.ExistsError, "two columns", lambda p: colsnap.rename_columns(p, {"n": "v"})),
    (colsnap.UsageError, "a new name", lambda p: colsnap.rename_columns(p, {"n": None})),
    (colsnap.NotFoundError, "no dataset", lambda p: colsnap.delete(p / "missing", [0])),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSED)
def test_a_bad_call_says_why_and_writes_nothing(tmp_path, error, message, call):
    spec = {"n": "int8", "v": Column("float64", (2,)), "label": Column(int, classes=["a", "b"])}
    colsnap.write(path := tmp_path / "data", [{"n": 1, "v": [0.0, 0.0], "label": 0}] * 5, spec=spec)
    before = set(path.rglob("*"))
    with pytest.raises(error, match=message):
        call(path)
    assert set(path.rglob("*")) == before


RIVALS = {  # and whether a delete and an update may follow it
    "append": (lambda p: colsnap.write(p, notes(10, 12), mode="append"), True, True),
    "compact": (colsnap.compact, True, True),
    "compact and clean": (lambda p: (colsnap.compact(p), colsnap.clean(p, grace=0)), True, True),
    "update": (lambda p: colsnap.update(p, [3, 5], {"text": ["x", "y"]}), True, True),
    "add_columns": (lambda p: colsnap.add_columns(p, {"new": np.arange(9)}), True, True),
    "drop_columns": (lambda p: colsnap.drop_columns(p, "text"), True, False),
    "rename": (
        lambda p: colsnap.rename_columns(p, {"text": "tokens", "tokens": "text"}),
        True,
        False,
    ),
    "delete": (lambda p: colsnap.delete(p, [0]), False, False),
    "delete and compact": (lambda p: (colsnap.delete(p, [0]), colsnap.compact(p)), False, False),
    "overwrite": (lambda p: colsnap.write(p, notes(0, 10), mode="overwrite"), False, False),
}


def before_the_commit(monkeypatch, action):
    def commit(*args):
        monkeypatch.setattr(Sink, "commit", real)
        action()
        return real(*args)

    real = Sink.commit
    monkeypatch.setattr(Sink, "commit", commit)


@pytest.mark.parametrize("when", ["since the open", "during the call"])
@pytest.mark.parametrize("deletes", [True, False])
@pytest.mark.parametrize("name", RIVALS)
def test_an_edit_hits_the_elements_that_were_meant_or_raises(
    tmp_path, monkeypatch, name, deletes, when
):
    colsnap.write(tmp_path, notes(0, 10), shard_size=100)
    ds, (rival, *allows), between = colsnap.delete(tmp_path, [1]), RIVALS[name], []

    def interfere():
        rival(tmp_path)
        between.extend(samples.listed(colsnap.open(tmp_path)))

    def call():
        target = ds if when == "since the open" else tmp_path
        return (
            colsnap.delete(target, [3]) if deletes else colsnap.update(target, [3], {"text": ["!"]})
        )

    interfere() if when == "since the open" else before_the_commit(monkeypatch, interfere)
    if not allows[not deletes]:
        with pytest.raises(colsnap.ConflictError, match="open it again"):
            call()
    else:
        call()
        assert between[3]["id"] == 4
        between[3:4] = [] if deletes else [between[3] | {"text": "!"}]
    assert samples.listed(colsnap.open(tmp_path)) == between
    version = colsnap.open(tmp_path).version
    colsnap.clean(tmp_path, grace=0)
    assert colsnap.open(tmp_path).version == version  # so it found no file that was left behind


@pytest.mark.parametrize("name", ["update", "delete", "rename"])
@pytest.mark.parametrize(
    "job", [colsnap.compact, lambda p: colsnap.add_columns(p, lambda r: {"n": 1})]
)
def test_a_long_job_never_undoes_an_edit(tmp_path, monkeypatch, job, name):
    colsnap.write(tmp_path, notes(0, 9), shard_size=100)
    before_the_commit(monkeypatch, lambda: RIVALS[name][0](tmp_path))
    with pytest.raises(colsnap.ConflictError):
        job(tmp_path)
    assert colsnap.versions(tmp_path)[-1].operation.startswith(name)


def test_an_append_lands_after_edits_and_during_a_compaction(tmp_path, monkeypatch):
    colsnap.write(tmp_path, notes(0, 4))
    with colsnap.Writer(tmp_path, mode="append") as writer:
        writer.write_all(notes(4, 6))
        colsnap.update(colsnap.delete(tmp_path, [1]), [0], {"id": [-1]})
    before_the_commit(monkeypatch, lambda: RIVALS["append"][0](tmp_path))
    assert ids(colsnap.compact(tmp_path)) == [-1, 2, 3, 4, 5, 10, 11]


def test_an_append_never_lands_under_names_that_were_swapped(tmp_path):
    colsnap.write(tmp_path, [{"a": 1, "b": 2}])
    writer = colsnap.Writer(tmp_path, mode="append")
    writer.write({"a": 1, "b": 2})
    colsnap.rename_columns(tmp_path, {"a": "b", "b": "a"})
    with pytest.raises(colsnap.ConflictError, match="renamed"):
        writer.close()


def test_a_patch_shares_the_dictionary_of_its_column(tmp_path):
    texts = [" ".join(f"word{n * i % 97}" for n in range(60)) for i in range(4000)]
    colsnap.write(tmp_path, texts, compression="zstd")
    ds = colsnap.update(tmp_path, slice(0, 1000), texts[2000:3000])
    base, patch = (source_of(ds).tables[0].shards.open(n).segments[""] for n in range(2))
    assert base.parts["dictionary"].size and base.decompressor is patch.decompressor
    assert ds[:] == texts[2000:3000] + texts[1000:]


def test_states_keys_and_pickles_notice_just_the_edits_that_touch_them(tmp_path):
    def loads(columns, state):
        try:
            colsnap.open(path, columns).iterate(2, shuffle="blocks").load_state_dict(state)
        except colsnap.UsageError:
            return False
        return True

    def state_of(columns):
        return colsnap.open(path, columns).iterate(2, shuffle="blocks").state_dict()

    @colsnap.cache(tmp_path / "cache", inputs=[])
    def texts(ds):
        yield from ds[:]["text"]

    path = tmp_path / "data"
    pickled, states = (
        pickle.dumps(colsnap.write(path, notes(0, 6))),
        [*map(state_of, ("id", "text"))],
    )
    assert texts(colsnap.open(path))[0] == "note 0"
    for text in "ab":
        assert texts(colsnap.update(path, [0], {"text": [text]}))[0] == text
    assert (loads("id", states[0]), loads("text", states[1])) == (True, False)
    colsnap.drop_columns(path, "tokens")
    assert loads("id", states[0])
    assert texts(colsnap.delete(path, [0]))[0] == "note 1" and not loads("id", states[0])
    state = state_of(None)
    colsnap.compact(path)
    assert loads(None, state)
    assert texts(colsnap.rename_columns(path, {"id": "text", "text": "id"}))[0] == 1
    assert not loads(None, state)
    assert exact(list(pickle.loads(pickled))) == exact(notes(0, 6))


def test_nested_columns_are_dropped_and_renamed_in_their_places(tmp_path):
    colsnap.write(tmp_path, [{"a": {"b": 1, "c": "c"}, "t": (1.5, b"x", True), 7: 7}])
    assert colsnap.drop_columns(tmp_path, "t/0")[0]["t"] == (b"x", True)
    ds = colsnap.rename_columns(tmp_path, {"a/b": "a/d", ("a", "c"): "b", "a": "x/y", 7: "seven"})
    row = {"x/y": {"d": 1, "b": "c"}, "t": (b"x", True), "seven": 7}
    assert list(ds) == [row] and list(ds[0]) == list(row)
    assert list(colsnap.write(tmp_path, [row], mode="append")) == [row, row]
    with pytest.raises(colsnap.UsageError, match="in a tuple"):
        colsnap.rename_columns(tmp_path, {"t/0": "first"})
    with pytest.raises(colsnap.UsageError, match="stays in its own dict"):
        colsnap.rename_columns(tmp_path, {("x/y", "d"): "t/d"})


def test_hugging_faces_features_follow_a_rename(tmp_path):
    label, text = {"_type": "ClassLabel", "names": ["a"]}, {"_type": "Value", "dtype": "string"}
    metadata = {"huggingface": {"info": {"features": {"y": label, "x": text}}}}
    colsnap.write(tmp_path, [{"y": 0, "x": ""}], metadata=metadata)
    colsnap.drop_columns(tmp_path, "x")
    ds = colsnap.rename_columns(tmp_path, {"y": "x"})
    assert ds.metadata["huggingface"]["info"]["features"] == {"x": label}


def test_versions_say_what_each_commit_changed(tmp_path):
    colsnap.write(tmp_path, notes(0, 6))
    edit(tmp_path, notes(0, 6), [0, 1, 1], [2], ["text", "id"])
    colsnap.add_columns(tmp_path, {"n": [1] * 4, "id": [2] * 4}, replace=True)
    colsnap.rename_columns(tmp_path, {"n": "m"})
    colsnap.drop_columns(tmp_path, "m")
    colsnap.compact(tmp_path)
    assert [(v.operation, v.elements, v.changes) for v in colsnap.versions(tmp_path)] == [
        ("create", 6, {"added": 6}),
        ("update", 6, {"updated": 1, "updated_columns": ["id", "text"]}),
        ("delete", 4, {"deleted": 2}),
        ("add_columns", 4, {"added_columns": ["n"], "updated_columns": ["id"]}),
        ("rename_columns", 4, {"renamed_columns": {"n": "m"}}),
        ("drop_columns", 4, {"dropped_columns": ["m"]}),
        ("compact", 4, {}),
    ]


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def damaged_elements(path):
    with pytest.raises(colsnap.CorruptError) as caught:
        colsnap.open(path).verify()
    return [index for damage in caught.value.damage for index in range(damage.start, damage.stop)]


def test_damage_is_told_by_element_and_can_be_deleted(tmp_path):
    rows = [np.full(1024, i) for i in range(60)]  # a block each
    colsnap.write(tmp_path, rows)
    colsnap.delete(tmp_path, slice(0, 60, 2))
    ds = colsnap.update(tmp_path, [4, 20], [rows[0], rows[2]])
    (group,) = source_of(ds).manifest.groups
    files = [
        tmp_path / f"shards/{part.shards['name'][0]}.shard"
        for part in (group.entries, group.patches[0].entries, group.deleted)
    ]
    for row in (2, 9, 11):  # deleted, replaced, and element 5
        flip(files[0], row * 8192)
    flip(files[1], 8192)
    assert damaged_elements(tmp_path) == [5, 20]
    flip(files[2], 0)
    assert damaged_elements(tmp_path) == list(range(30))
    with pytest.raises(colsnap.CorruptError):
        colsnap.open(tmp_path)[0]
    flip(files[2], 0)
    colsnap.delete(tmp_path, [5, 20])
    (ds := colsnap.compact(tmp_path)).verify()
    assert ds[:6][:, 0].tolist() == [1, 3, 5, 7, 0, 13]
