"""Versions, appends, added columns, compaction and cleaning."""

import datetime
import fcntl
import itertools
import os
import pickle
import threading
from pathlib import Path

import histories
import numpy as np
import pytest
import samples
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from samples import assert_holds, every_kind

import colsnap
from bench import s3
from colsnap.dataset import source_of
from colsnap.engine import storage
from colsnap.engine.catalog import cleaning, versions


def shards(path):
    return {file.name: file.read_bytes() for file in (path / "shards").glob("*.shard")}


def ids(start, stop):
    return [{"id": i} for i in range(start, stop)]


def test_open_readers_keep_their_version(tmp_path):
    first = colsnap.write(tmp_path, [1], metadata={"a": 1, "b": 1})
    second = colsnap.write(tmp_path, [2], mode="append", metadata={"b": 2})
    third = colsnap.write(tmp_path, ["other"], mode="overwrite")
    assert [list(ds) for ds in (first, second, third)] == [[1], [1, 2], ["other"]]
    assert (second.metadata, third.metadata) == ({"a": 1, "b": 2}, {})
    assert list(colsnap.open(tmp_path, version=2)) == [1, 2]
    listed = [(v.version, v.operation, v.elements) for v in colsnap.versions(tmp_path)]
    assert listed == [(1, "create", 1), (2, "append", 2), (3, "overwrite", 1)]
    with pytest.raises(colsnap.NotFoundError, match="no version 4; the newest is 3"):
        colsnap.open(tmp_path, version=4)


def test_an_append_reads_no_shard_and_must_fit(tmp_path):
    colsnap.write(tmp_path, ids(0, 2))
    for file in (tmp_path / "shards").iterdir():
        file.write_bytes(b"")
    assert colsnap.write(tmp_path, ids(2, 3), mode="append")[2] == {"id": 2}
    with pytest.raises(colsnap.SpecError, match="element 3, column 'id': expected int64"):
        colsnap.write(tmp_path, [{"id": "x"}], mode="append")


def test_a_checkpoint_survives_a_later_exception(tmp_path):
    with pytest.raises(RuntimeError), colsnap.Writer(tmp_path, shard_size=8) as writer:
        writer.write_all(range(3))
        writer.commit()
        writer.write_all(range(3, 9))
        raise RuntimeError
    assert list(colsnap.open(tmp_path)) == [0, 1, 2] and len(shards(tmp_path)) == 3


def test_appends_that_widen_differently_both_land(tmp_path):
    colsnap.write(tmp_path, [[1, 2]])
    with colsnap.Writer(tmp_path, mode="append") as slow:
        slow.write(None)
        colsnap.write(tmp_path, [[3]], mode="append")
    assert_holds(colsnap.open(tmp_path), [np.array([1, 2]), np.array([3]), None])


@pytest.mark.parametrize(
    "interfere",
    [
        lambda path: colsnap.write(path, ids(5, 6), mode="overwrite"),
        lambda path: colsnap.add_columns(path, {"more": [1]}),
    ],
)
def test_an_append_to_what_has_changed_shape_is_a_conflict(tmp_path, interfere):
    colsnap.write(tmp_path, ids(0, 1))
    with pytest.raises(colsnap.ConflictError), colsnap.Writer(tmp_path, mode="append") as slow:
        slow.write({"id": 1})
        expected = list(interfere(tmp_path))
    assert list(colsnap.open(tmp_path)) == expected and len(shards(tmp_path)) == 2


@pytest.mark.parametrize("mmap", [True, False])
def test_added_columns_rewrite_nothing_and_read_like_the_rest(tmp_path, mmap):
    elements = every_kind(30)
    names = list(elements[0])
    colsnap.write(
        tmp_path, ({k: row[k] for k in names[:9]} for row in elements[:20]), shard_size=9000
    )
    before = shards(tmp_path)
    more = {name: [row[name] for row in elements[:20]] for name in names[9:]}
    colsnap.add_columns(tmp_path, more, shard_size=5000, compression="zstd")
    assert before.items() < shards(tmp_path).items()
    colsnap.write(tmp_path, elements[20:], mode="append")
    assert_holds(colsnap.open(tmp_path, mmap=mmap), elements)
    colsnap.compact(tmp_path)
    colsnap.clean(tmp_path, grace=0)
    assert len(shards(tmp_path)) == 2
    assert_holds(colsnap.open(tmp_path, mmap=mmap), elements)
    picked = colsnap.open(tmp_path, columns=["text", "scalar"], mmap=mmap)
    assert_holds(picked, [{"scalar": row["scalar"], "text": row["text"]} for row in elements])


def test_a_function_adds_columns_and_replaces_only_when_asked(tmp_path):
    colsnap.write(tmp_path, ({"id": i, "meta": {"a": 1, "b": 2}} for i in range(5)))
    colsnap.add_columns(tmp_path, lambda batch: {"half": batch["id"] / 2}, batch_size=2)
    calls = []

    def describe(element):
        calls.append(list(element))
        return {"meta": str(element["id"])}

    with pytest.raises(colsnap.ExistsError, match="replace=True"):
        colsnap.add_columns(tmp_path, describe, columns=["id"])
    assert calls == [["id"]]
    ds = colsnap.add_columns(tmp_path, describe, replace=True)
    assert list(ds) == [{"id": i, "meta": str(i), "half": i / 2} for i in range(5)]
    ds.verify()


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        ({"x": [1, 2]}, {}, "2 rows, not 3"),
        (lambda batch: {"x": [1]}, {"batch_size": 2}, "1 rows for 2"),
        (lambda element: 5, {}, "as a dict"),
    ],
)
def test_columns_that_do_not_line_up_are_refused(tmp_path, new, options, message):
    colsnap.write(tmp_path, ids(0, 3))
    with pytest.raises(colsnap.SpecError, match=message):
        colsnap.add_columns(tmp_path, new, **options)
    assert colsnap.open(tmp_path).version == 1 and len(shards(tmp_path)) == 1


def test_columns_computed_across_an_append_are_a_conflict(tmp_path):
    def interfere(element):
        colsnap.write(tmp_path, ids(1, 2), mode="append")
        return {"x": 0}

    colsnap.write(tmp_path, ids(0, 1))
    with pytest.raises(colsnap.ConflictError):
        colsnap.add_columns(tmp_path, interfere)
    assert list(colsnap.open(tmp_path)) == ids(0, 2)


def test_two_replacements_of_one_column_are_a_conflict_and_other_columns_are_not(tmp_path):
    def plus_one(element, meanwhile):
        colsnap.add_columns(tmp_path, meanwhile, replace=True)
        return {"id": element["id"] + 1}

    colsnap.write(tmp_path, ids(0, 1))
    colsnap.add_columns(tmp_path, lambda element: plus_one(element, {"x": [7]}), replace=True)
    with pytest.raises(colsnap.ConflictError, match="replaced columns"):
        colsnap.add_columns(tmp_path, lambda element: plus_one(element, {"id": [5]}), replace=True)
    assert list(colsnap.open(tmp_path)) == [{"id": 5, "x": 7}]


def test_compaction_leaves_full_shards_that_only_look_small(tmp_path):
    rng = np.random.default_rng(0)
    rows = [bytes(1000)] * 80 + [rng.bytes(1000) for _ in range(400)]
    colsnap.write(tmp_path, rows, compression="zstd", shard_size=20_200)
    before = shards(tmp_path)
    assert colsnap.compact(tmp_path, shard_size=20_200).version == 1 and shards(tmp_path) == before


def before_next_commit(monkeypatch, action):
    """Run `action` once, as if a writer had stalled just before publishing its manifest."""

    def publish(self, data, real=storage.Location.publish):
        monkeypatch.setattr(storage.Location, "publish", real)
        action()
        real(self, data)

    monkeypatch.setattr(storage.Location, "publish", publish)


def test_compaction_keeps_full_shards_codecs_states_and_concurrent_appends(tmp_path, monkeypatch):
    texts = [f"{i} " * 200 for i in range(70)]
    options = {"mode": "append", "compression": "snappy", "shard_size": 20_000}
    for part in (texts[:2], texts[2:4], texts[4:40], texts[40:41], texts[41:43]):
        ds = colsnap.write(tmp_path, part, **options)
    iterator = ds.iterate(shuffle=True)
    next(iterator)
    state, full = iterator.state_dict(), source_of(ds).manifest.groups[0].shards["name"][2]
    compacted = colsnap.compact(tmp_path, shard_size=12_000)
    assert source_of(compacted).manifest.groups[0].shards["name"][1:2] == [full]
    assert source_of(compacted).manifest.size < source_of(ds).manifest.size < ds.nbytes / 2
    resumed = compacted.iterate(shuffle=True)
    resumed.load_state_dict(state)
    assert list(resumed) == list(iterator)
    assert colsnap.compact(tmp_path, shard_size=12_000).version == compacted.version
    before_next_commit(monkeypatch, lambda: colsnap.write(tmp_path, texts[43:], **options))
    assert list(colsnap.compact(tmp_path)) == texts


def test_clean_waits_for_the_grace_period_and_spares_what_is_not_colsnaps(tmp_path):
    for value in range(3):
        colsnap.write(tmp_path, [value], mode="overwrite")
    foreign = [tmp_path / name for name in ("a.txt", "shards/my.shard", "versions/notes.json")]
    for file in [*foreign, dead := tmp_path / "shards" / f"{'d' * 20}-0.shard"]:
        file.write_text("x")
    assert colsnap.clean(tmp_path) == ([], 0, 0)
    os.utime(dead, (0, 0))
    assert colsnap.clean(tmp_path, grace=datetime.timedelta(hours=1)) == ([], 1, 1)
    planned = colsnap.clean(tmp_path, grace=0, keep=3, dry_run=True)
    assert planned.versions == [1] and list(colsnap.open(tmp_path, version=1)) == [0]
    assert colsnap.clean(tmp_path, grace=0, keep=3) == planned
    assert [entry.version for entry in colsnap.versions(tmp_path)] == [2, 3, 4]
    assert all(file.exists() for file in foreign) and list(colsnap.open(tmp_path)) == [2]


@pytest.mark.parametrize("mmap", [True, False])
def test_a_reader_of_a_cleaned_version_is_told_so(tmp_path, mmap):
    colsnap.write(tmp_path, [1, 2])
    old = colsnap.open(tmp_path, mmap=mmap)
    colsnap.write(tmp_path, [3], mode="overwrite")
    colsnap.clean(tmp_path, grace=0)
    for read in (
        *[lambda: old[0], lambda: old[[0]], lambda: old[:], old.verify],
        *[lambda: colsnap.open(tmp_path, version=1), lambda: pickle.loads(pickle.dumps(old))],
    ):
        with pytest.raises(colsnap.NotFoundError, match=r"version 1 .* was cleaned away"):
            read()


def test_clean_spares_a_live_writer_however_long_it_stalls(tmp_path, monkeypatch):
    def others_go_on():
        for _ in range(2):
            colsnap.write(tmp_path, [1], mode="append")
        colsnap.clean(tmp_path, grace=0)

    colsnap.write(tmp_path, [0])
    before_next_commit(monkeypatch, others_go_on)
    ds = colsnap.write(tmp_path, [2], mode="append")
    assert (ds.version, list(ds)) == (4, [0, 1, 1, 2])


def test_clean_spares_a_writer_that_is_about_to_lock_its_lease(tmp_path, monkeypatch):
    def flock(file, how, real=fcntl.flock):
        if how & fcntl.LOCK_EX:
            cleaner.start()
            cleaner.join(0.2)
        real(file, how)

    colsnap.write(tmp_path, [0])
    cleaner = threading.Thread(target=colsnap.clean, args=[tmp_path], kwargs={"grace": 0})
    monkeypatch.setattr(fcntl, "flock", flock)
    with colsnap.Writer(tmp_path, mode="append") as writer:
        for value in (1, 2):
            writer.write(value)
            before_next_commit(monkeypatch, lambda: colsnap.clean(tmp_path, grace=0))
            writer.commit()
            cleaner.join()
    assert list(colsnap.open(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("clean_finishes", [True, False])
def test_a_writer_taken_for_dead_never_names_a_lost_shard(tmp_path, monkeypatch, clean_finishes):
    def clean():
        with monkeypatch.context() as patch:
            patch.setattr(storage.Location, "is_held", lambda self: False)  # as without locks
            if not clean_finishes:
                patch.setattr(storage.Location, "delete", lambda self: None)
            colsnap.clean(tmp_path, grace=0)
        colsnap.write(tmp_path, [1], mode="append")

    colsnap.write(tmp_path, [0])
    before_next_commit(monkeypatch, clean)
    with pytest.raises(colsnap.ConflictError, match="took this write for dead"):
        colsnap.write(tmp_path, [2], mode="append")
    assert list(colsnap.open(tmp_path)) == [0, 1]


def test_a_writer_that_commits_while_a_clean_decides_keeps_its_shards(tmp_path, monkeypatch):
    colsnap.write(tmp_path, [0])
    writer = colsnap.Writer(tmp_path, mode="append", shard_size=8)
    writer.write_batch(np.arange(1, 5))
    monkeypatch.setattr(storage.Location, "is_held", lambda self: False)
    before_next_commit(monkeypatch, writer.close)
    colsnap.clean(tmp_path, grace=0)
    assert list(colsnap.open(tmp_path)) == [0, 1, 2, 3, 4]


def test_a_clean_whose_own_version_is_cleaned_away_keeps_what_was_committed(tmp_path, monkeypatch):
    def condemn(*args, real=cleaning._condemn):
        monkeypatch.setattr(cleaning, "_condemn", real)
        writer.close()
        fence = real(*args)
        colsnap.write(tmp_path, [5], mode="append")
        colsnap.clean(tmp_path, grace=0)
        return fence

    colsnap.write(tmp_path, [0])
    writer = colsnap.Writer(tmp_path, mode="append", shard_size=8)
    writer.write_batch(np.arange(1, 5))
    monkeypatch.setattr(storage.Location, "is_held", lambda self: False)
    monkeypatch.setattr(cleaning, "_condemn", condemn)
    colsnap.clean(tmp_path, grace=0)
    assert list(colsnap.open(tmp_path)) == [0, 1, 2, 3, 4, 5]


def test_repeated_overwrites_say_what_can_be_won_back(tmp_path, caplog):
    for _ in range(2):
        ds = colsnap.write(tmp_path, range(1000), mode="overwrite")
    assert not caplog.text
    colsnap.write(tmp_path, range(1000), mode="overwrite")
    assert (
        f"take {2 * source_of(ds).manifest.size:,} bytes" in caplog.text and "clean" in caplog.text
    )


def test_a_damaged_newest_manifest_is_an_error_and_not_an_older_version(tmp_path):
    for value in range(2):
        ds = colsnap.write(tmp_path, [value], mode="append")
    Path(versions.version_file(source_of(ds).root, 2).path).write_bytes(b"{")
    for call in (colsnap.open, lambda path: colsnap.clean(path, grace=0)):
        with pytest.raises(colsnap.CorruptError, match=r"00000002\.json"):
            call(tmp_path)
    assert list(colsnap.open(tmp_path, version=1)) == [0] and len(shards(tmp_path)) == 2


CELLS = st.none() | st.lists(st.integers(-300, 300), min_size=1, max_size=40)
OPTIONS = st.fixed_dictionaries(
    {"shard_size": st.sampled_from([1, 200, 10**6]), "compression": st.sampled_from([None, "zstd"])}
)


def test_compacting_later_shards_keeps_the_old_names_of_listed_ones(tmp_path, monkeypatch):
    histories.list_early(monkeypatch)
    colsnap.write(tmp_path, ({"a": i, "b": -i} for i in range(12)), shard_size=1)
    assert source_of(colsnap.rename_columns(tmp_path, {"a": "b", "b": "a"})).manifest.sections
    colsnap.delete(tmp_path, [9])
    ds = colsnap.compact(tmp_path, shard_size=1)
    assert samples.listed(ds) == [{"b": i, "a": -i} for i in range(12) if i != 9]


class History(RuleBasedStateMachine):
    """Any history of operations gives, in every version, what a list would."""

    def __init__(self, path):
        super().__init__()
        self.path = path
        if not versions.numbers(path):
            colsnap.write(path, [{"a": [0]}])
        listed = [entry.version for entry in colsnap.versions(path)]
        self.expected = {v: samples.listed(colsnap.open(path, version=v)) for v in listed}
        self.rows, self.tags = self.expected[listed[-1]], {}

    def note(self, rows):
        self.rows = self.expected[colsnap.open(self.path).version] = rows

    @rule(cells=st.lists(CELLS, max_size=6), options=OPTIONS)
    def append(self, cells, options):
        rows = [dict.fromkeys(self.rows[0], cell) for cell in cells]
        colsnap.write(self.path, rows, mode="append", **options)
        self.note(self.rows + rows)

    @rule(cells=st.lists(CELLS, min_size=1, max_size=6), options=OPTIONS)
    def overwrite(self, cells, options):
        rows = [{"a": cell} for cell in cells]
        colsnap.write(self.path, rows, mode="overwrite", **options)
        self.note(rows)

    @rule(options=OPTIONS)
    def abandon_an_append(self, options):
        writer = colsnap.Writer(self.path, mode="append", **options)
        writer.write_all(self.rows)
        writer.abort()

    @rule(name=st.sampled_from("abc"), data=st.data(), options=OPTIONS)
    def add_column(self, name, data, options):
        cells = [data.draw(CELLS) for _ in self.rows]
        colsnap.add_columns(self.path, {name: cells}, replace=True, **options)
        self.note([{**row, name: cell} for row, cell in zip(self.rows, cells, strict=True)])

    def some(self, data, most):
        return data.draw(st.lists(st.integers(0, len(self.rows) - 1), min_size=1, max_size=most))

    @precondition(lambda self: len(self.rows) > 1)
    @rule(data=st.data())
    def delete(self, data):
        colsnap.delete(self.path, gone := self.some(data, len(self.rows) - 1))
        self.note([row for index, row in enumerate(self.rows) if index not in gone])

    @rule(data=st.data())
    def update(self, data):
        indices, rows = self.some(data, 4), [*map(dict, self.rows)]
        names = data.draw(st.sets(st.sampled_from([*rows[0]]), min_size=1))
        # Values that the column has, and so that fit it.
        batch = {
            n: [data.draw(st.sampled_from(self.rows))[n] for _ in indices] for n in sorted(names)
        }
        colsnap.update(self.path, indices, batch)
        for place, index in enumerate(indices):
            rows[index].update({name: cells[place] for name, cells in batch.items()})
        self.note(rows)

    @precondition(lambda self: len(self.rows[0]) > 1)
    @rule(data=st.data())
    def drop_column(self, data):
        colsnap.drop_columns(self.path, name := data.draw(st.sampled_from([*self.rows[0]])))
        self.note([{key: row[key] for key in row if key != name} for row in self.rows])

    @rule(names=st.permutations("abc"))
    def rename_columns(self, names):
        new = {old: dict(zip("abc", names, strict=True)).get(old, old) for old in self.rows[0]}
        colsnap.rename_columns(self.path, new)
        self.note([{new[key]: row[key] for key in row} for row in self.rows])

    @rule(name=st.sampled_from("xy"), data=st.data())
    def tag_or_untag(self, name, data):
        if self.tags.pop(name, None):
            colsnap.untag(self.path, name)
        else:
            version = data.draw(st.sampled_from([*self.expected]))
            self.tags[name] = colsnap.tag(self.path, name, version)

    @rule(options=OPTIONS)
    def compact(self, options):
        colsnap.compact(self.path, **options)
        self.note(self.rows)

    @precondition(lambda self: len(self.expected) > 2)
    @rule(keep=st.integers(1, 2))
    def clean(self, keep):
        colsnap.clean(self.path, keep=keep, grace=0)
        spared = {*range(max(self.expected) + 1)[-keep:], *self.tags.values()}
        self.expected = {v: rows for v, rows in self.expected.items() if v in spared}

    @invariant()
    def every_version_reads(self):
        assert [entry.version for entry in colsnap.versions(self.path)] == list(self.expected)
        for version, rows in self.expected.items():
            arrays = [{k: v and np.array(v) for k, v in row.items()} for row in rows]
            assert_holds(colsnap.open(self.path, version=version), arrays)

    def teardown(self):
        colsnap.open(self.path).verify()
        for name, version in self.tags.items():
            assert colsnap.open(self.path, version=name).version == version
            colsnap.untag(self.path, name)
        colsnap.clean(self.path, grace=0)
        manifest = source_of(colsnap.open(self.path)).manifest
        named = manifest.shard_names | {section.name for section in manifest.sections}
        files = [self.path / f"shards/{name}" for name in (self.path / "shards").names()]
        assert {file.name.partition(".")[0] for file in files} == named
        assert manifest.size == sum(file.size() for file in files if file.name.endswith(".shard"))


@pytest.mark.slow(unless="disk.*empty")
@pytest.mark.parametrize("begins", ["empty", "in format 1"])
@pytest.mark.parametrize(("place", "runs"), [("disk", 15), ("s3", 4)])
def test_any_history_gives_what_a_list_would(request, tmp_path, monkeypatch, place, runs, begins):
    histories.list_early(monkeypatch)
    top, numbers = storage.locate(tmp_path), itertools.count()
    if place == "s3":
        options = s3.options(request.getfixturevalue("s3_port"))
        top = storage.locate(request.getfixturevalue("bucket").url, options)

    def machine():
        root = top / str(next(numbers))
        if begins == "in format 1":
            histories.upload(histories.RELEASED / "format-1" / "history", root)
        return History(root)

    count = runs * int(os.environ.get("COLSNAP_PROOF_SCALE", "1"))
    run_state_machine_as_test(
        machine, settings=settings(max_examples=count, stateful_step_count=14)
    )
