"""Lists of shards: what commits cost, and how lists meet cleans, races and damage."""

import errno
import os
import pickle
import shutil

import histories
import numpy as np
import pytest
from histories import elements

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.catalog import lists
from colsnap.engine.catalog.manifest import seal, unseal
from colsnap.engine.storage import Location, syscalls


@pytest.fixture
def early(monkeypatch):
    histories.list_early(monkeypatch)


@pytest.fixture
def unsynced(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def touched(monkeypatch):
    """The name of each manifest and list that is read, and of each folder that is listed."""
    found = []

    def spy(real):
        def call(self, *args):
            if not self.name.endswith(".shard"):
                found.append(self.name)
            return real(self, *args)

        return call

    for method in ("read", "read_into", "names"):
        monkeypatch.setattr(Location, method, spy(getattr(Location, method)))
    return found


def append(path, start, stop):
    """A shard for each element."""
    return colsnap.write(path, elements(start, stop), mode="append", shard_size=1)


def list_files(path):
    return sorted(path.glob("shards/*.list"))


def catalog_bytes(path):
    return sum(file.stat().st_size for file in [*list_files(path), *path.glob("versions/*")])


def test_many_commits_cost_in_proportion(tmp_path, unsynced, touched):
    for n in range(1000):
        touched.clear()
        ds = append(tmp_path, n, n + 1)
        assert len({section.name for section in source_of(ds).manifest.sections}) <= 3
        assert n < 70 or "versions" not in touched
        assert (n + 1) % lists.INLINE == 0 or not any(name.endswith(".list") for name in touched)
    assert catalog_bytes(tmp_path) < 1000 * 3000
    assert ds[999] == ds[-1] == elements(999, 1000)[0] and ds[500]["id"] == 500

    touched.clear()
    assert colsnap.open(tmp_path)[0]["id"] == 0 and len(touched) <= 5
    touched.clear()
    listed = colsnap.versions(tmp_path)
    assert len(touched) < 1010 and [entry.elements for entry in listed] == list(range(1, 1001))
    assert listed[-1].nbytes == sum(f.stat().st_size for f in tmp_path.glob("shards/*.shard"))
    touched.clear()
    assert len(colsnap.clean(tmp_path, grace=0).versions) == 999 and len(touched) < 1040
    assert len(list_files(tmp_path)) <= 3 and list(colsnap.open(tmp_path)) == elements(0, 1000)


def test_other_commits_write_in_proportion_to_what_they_change(tmp_path, unsynced):
    def written_by(change):
        before = catalog_bytes(tmp_path)
        change()
        return catalog_bytes(tmp_path) - before

    def batch(start, stop):
        return ({"x": np.full(1000, i)} for i in range(start, stop))

    assert written_by(lambda: colsnap.write(tmp_path, batch(0, 1001), shard_size=16_000)) > 20_000
    for change in (
        lambda: colsnap.write(tmp_path, batch(1001, 1002), mode="append"),
        lambda: colsnap.compact(tmp_path, shard_size=30_000),  # takes the list's last shard
        lambda: colsnap.add_columns(tmp_path, {"y": np.arange(1002)}),
    ):
        assert 0 < written_by(change) < 1500
    colsnap.clean(tmp_path, grace=0)
    ds = colsnap.open(tmp_path)
    assert ds[:]["x"][:, 0].tolist() == ds[:]["y"].tolist() == list(range(1002))
    assert len(list(tmp_path.glob("shards/*.shard"))) == 502
    assert written_by(lambda: colsnap.write(tmp_path, [1], mode="overwrite")) < 1000


def test_a_build_appends_without_reading_earlier_lists(tmp_path, unsynced, touched):
    for n in range(70):
        append(tmp_path, n, n + 1)
    touched.clear()
    ds = colsnap.build(tmp_path, lambda n: elements(n, n + 1), [70], mode="append", workers=0)
    assert not [name for name in touched if name == "versions" or name.endswith(".list")]
    assert list(ds) == elements(0, 71)


def test_twin_builds_commit_their_shards_once_though_those_are_in_a_list(
    tmp_path, early, monkeypatch
):
    def build():
        options = {"mode": "append", "workers": 0, "key": "k"}
        return colsnap.build(tmp_path, lambda n: elements(n, n + 1), [9, 10], **options)

    append(tmp_path, 0, 9)
    once_before(monkeypatch, "publish", "00000002.json", build)
    assert list(build()) == list(colsnap.open(tmp_path)) == elements(0, 11)


def test_groups_share_their_lists(tmp_path, early):
    rows = list(append(tmp_path, 0, 3))
    for name in "abcdef":
        colsnap.add_columns(tmp_path, lambda row, name=name: {name: row["id"]}, shard_size=16)
        rows = [{**row, name: row["id"]} for row in rows]
        ds = colsnap.write(tmp_path, rows[:2], mode="append", shard_size=1)
        rows += rows[:2]
        assert len({section.name for section in source_of(ds).manifest.sections}) <= 3
    colsnap.clean(tmp_path, grace=0)
    assert list(colsnap.open(tmp_path)) == rows


@pytest.mark.parametrize("first", [[7, 7], None])
def test_windows_span_a_column_that_began_to_vary_after_it_was_listed(tmp_path, early, first):
    rows = [first] * 9
    colsnap.write(tmp_path, rows, shard_size=1)
    for n in range(1, 8):
        rows.append(list(range(n)))
        colsnap.write(tmp_path, rows[-1:], mode="append")
        group = source_of(colsnap.open(tmp_path)).manifest.groups[0]
        if first:
            tape = colsnap.open(tmp_path).windows("", 1)[:]
            assert tape.ravel().tolist() == [item for row in rows for item in row]
        elif n > 1:
            assert group.entries.items[""][-n:] == list(range(1, n + 1))


def test_a_reader_keeps_its_lists_from_when_it_is_opened_or_first_read(tmp_path, early):
    append(tmp_path, 0, 2)
    used, opened = append(tmp_path, 2, 3), colsnap.open(tmp_path)
    unread = colsnap.write(tmp_path, [], mode="append")
    assert used[2] == opened[2]
    append(tmp_path, 3, 9)
    assert colsnap.clean(tmp_path, grace=0).files == 1
    assert list(used) == list(opened) == [used[i] for i in range(3)] == elements(0, 3)
    for read in (lambda: unread[0], lambda: unread[:], lambda: list(unread), unread.verify):
        with pytest.raises(colsnap.NotFoundError, match="was cleaned away"):
            read()


@pytest.mark.parametrize(
    "use",
    [
        lambda ds: [ds[i] for i in range(6)],
        lambda ds: list(ds.select(np.arange(6))),
        lambda ds: list(colsnap.concat([ds, ds]))[6:],
        lambda ds: list(pickle.loads(pickle.dumps(ds))),
        lambda ds: ds.to_arrow().to_pylist(),
        lambda ds: sorted(ds.iterate(shuffle="blocks"), key=lambda row: row["id"]),
        lambda ds: ds.verify() or list(ds),
    ],
)
def test_what_an_append_returns_reads_in_every_way(tmp_path, early, use):
    append(tmp_path, 0, 5)
    assert use(append(tmp_path, 5, 6)) == elements(0, 6)


def once_before(patch, method, suffix, action):
    """Run `action` just before a file of this suffix is next used in this way."""

    real = getattr(Location, method)

    def call(self, *args):
        if self.name.endswith(suffix):
            patch.setattr(Location, method, real)
            action()
        return real(self, *args)

    patch.setattr(Location, method, call)


@pytest.mark.parametrize(
    ("call", "last"),
    [
        (colsnap.open, []),
        (lambda path: append(path, 20, 22), elements(20, 22)),
        (colsnap.compact, []),
        (lambda path: colsnap.clean(path, grace=0), []),
    ],
)
def test_lists_that_are_cleaned_away_midway_send_one_to_the_newer_version(
    tmp_path, early, monkeypatch, call, last
):
    def others_go_on():
        append(tmp_path, 2, 8)
        assert colsnap.clean(tmp_path, grace=0).files == 1

    append(tmp_path, 0, 2)
    once_before(monkeypatch, "read_into", ".list", others_go_on)
    call(tmp_path)
    assert histories.content(tmp_path) == elements(0, 8) + last


def test_the_list_of_a_commit_that_loses_is_deleted(tmp_path, early, monkeypatch):
    append(tmp_path, 0, 1)
    once_before(monkeypatch, "publish", ".json", lambda: append(tmp_path, 1, 3))
    assert list(append(tmp_path, 3, 5)) == elements(0, 5) and len(list_files(tmp_path)) == 2


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_clean_never_takes_a_list_that_is_then_committed(tmp_path, early, monkeypatch, has_locks):
    append(tmp_path, 0, 1)
    if not has_locks:
        monkeypatch.setattr(Location, "is_held", lambda self: False)
    once_before(monkeypatch, "publish", ".json", lambda: colsnap.clean(tmp_path, grace=0))
    if has_locks:
        append(tmp_path, 1, 3)
    else:
        with pytest.raises(colsnap.ConflictError, match="for dead"):
            append(tmp_path, 1, 3)
    assert histories.content(tmp_path) == elements(0, 3 if has_locks else 1)
    assert len(list_files(tmp_path)) == has_locks


def test_a_list_that_is_committed_while_a_clean_decides_stays(tmp_path, early, monkeypatch):
    append(tmp_path, 0, 1)
    before = set(tmp_path.glob("versions/*.json"))
    append(tmp_path, 1, 3)
    (late,) = set(tmp_path.glob("versions/*.json")) - before
    aside = late.rename(tmp_path / "aside")  # as if its writer had stalled before the last step
    once_before(monkeypatch, "publish", ".json", lambda: aside.rename(late))
    colsnap.clean(tmp_path, grace=0)
    assert histories.content(tmp_path) == elements(0, 3)


def test_a_clean_that_stops_on_a_full_disk_leaves_the_next_one_able(tmp_path, early, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "full")

    append(tmp_path, 0, 3)
    colsnap.write(tmp_path, [1], mode="overwrite")
    with monkeypatch.context() as patch, pytest.raises(colsnap.StorageError):
        patch.setattr(syscalls, "write", no_room)
        colsnap.clean(tmp_path, grace=0)
    assert colsnap.clean(tmp_path) == ([], 0, 0)
    assert colsnap.clean(tmp_path, grace=0).versions == [1]
    assert len(os.listdir(tmp_path / "shards")) == 1


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "swap"])
def test_a_damaged_list_is_named_and_nothing_is_cleaned_or_lost(tmp_path, early, harm):
    append(tmp_path, 0, 1)
    append(tmp_path, 1, 9)
    (file,) = list_files(tmp_path)
    unread, opened = append(tmp_path, 9, 10), colsnap.open(tmp_path)
    whole = file.read_bytes()
    file.unlink()
    if harm != "delete":
        broken = {"flip": whole.replace(b"-3", b"-4"), "cut": whole[:-1], "swap": whole[::-1]}
        file.write_bytes(broken[harm])
    for call in (
        *[lambda: colsnap.open(tmp_path), lambda: unread[0], lambda: append(tmp_path, 0, 20)],
        *[lambda: colsnap.clean(tmp_path, grace=0), lambda: colsnap.compact(tmp_path)],
    ):
        with pytest.raises(colsnap.CorruptError, match=file.name):
            call()
    for ds, lost in (unread, 9), (opened, 0):
        with pytest.raises(colsnap.CorruptError) as caught:
            ds.verify()
        assert [found[:4] for found in caught.value.damage] == [(str(file), None, 0, lost)]
    assert list(opened) == elements(0, 10) and len(colsnap.versions(tmp_path)) == 3
    assert list(colsnap.open(tmp_path, version=1)) == elements(0, 1)
    file.write_bytes(whole)
    assert histories.content(tmp_path) == elements(0, 10)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("name", name) for name in ("../../x", f"{'a' * 20}-{'b' * 20}/../x", 5)],
        *[(key, n) for key in ("offset", "size", "shards", "rows") for n in (-1, 1, 2**40, "2")],
        *[("version", None), ("checksum", None), ("size", 2**63)],
    ],
)
def test_a_sealed_but_impossible_section_is_refused(tmp_path, early, key, value):
    append(tmp_path, 0, 3)
    file = tmp_path / "versions" / "00000001.json"
    stored = unseal(file.read_bytes(), file)
    stored["groups"][0]["lists"][0][key] = value
    file.write_bytes(seal(stored))
    with pytest.raises(colsnap.CorruptError):
        colsnap.open(tmp_path)


def test_a_list_that_names_a_file_elsewhere_is_refused(tmp_path, early, monkeypatch):
    def write(root, name, version, parts, real=lists.write):
        parts[0].shards["name"][0] = "../../elsewhere"
        return real(root, name, version, parts)

    monkeypatch.setattr(lists, "write", write)
    append(tmp_path, 0, 3)
    with pytest.raises(colsnap.CorruptError, match="name is not one"):
        colsnap.open(tmp_path)


def test_a_moved_dataset_finds_its_lists(tmp_path, early):
    append(tmp_path / "a", 0, 5)
    assert list(append(shutil.move(tmp_path / "a", tmp_path / "b"), 5, 9)) == elements(0, 9)


def nine():
    return range(9)


def test_a_cache_entry_with_lists_is_served_and_removed_whole(tmp_path, early):
    for mode in ("write", "write", "read"):
        assert list(colsnap.cache(tmp_path, inputs=[], mode=mode, shard_size=8)(nine)()) == list(
            range(9)
        )
    assert list(tmp_path.glob("*/shards/*.list")) and list(tmp_path.glob("*/versions/*.hint"))
    colsnap.remove_cache(tmp_path, "nine")
    assert not os.listdir(tmp_path)
