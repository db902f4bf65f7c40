"""The writer's promises: its own copy, bounded memory, and all or nothing."""

import errno
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import programs
import pytest

import colsnap
from colsnap.dataset import source_of


def files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("shard_size", [100, 3000, 1 << 27])
def test_callers_may_reuse_their_buffers(tmp_path, shard_size):
    row, text, batch = np.zeros(4, "i8"), bytearray(1), np.zeros((200, 4), "i8")
    with colsnap.Writer(tmp_path, shard_size=shard_size) as writer:
        for value in range(5):
            row[:], text[0], batch[:] = value, value, value
            writer.write((row, text))
            writer.write_batch((batch, [text] * 200))
            batch[:] = -1
    numbers, texts = colsnap.open(tmp_path)[:]
    assert np.array_equal(numbers, np.arange(5).repeat(201 * 4).reshape(-1, 4))
    assert b"".join(texts) == bytes(np.arange(5, dtype="u1").repeat(201))


def test_create_refuses_a_dataset_even_one_that_appears_meanwhile(tmp_path):
    late = colsnap.Writer(tmp_path)
    late.write(2)
    colsnap.write(tmp_path, [1])
    before = files(tmp_path)
    for attempt in (late.close, lambda: colsnap.write(tmp_path, [3])):
        with pytest.raises(FileExistsError, match="mode='overwrite'"):
            attempt()
    assert files(tmp_path) == before and list(colsnap.open(tmp_path)) == [1]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, KeyError])
def test_an_exception_from_the_iterable_publishes_nothing(tmp_path, error):
    def elements():
        yield from range(1000)
        raise error

    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "a" / "b"):
        with pytest.raises(error):
            colsnap.write(path, elements(), shard_size=500)
    assert files(tmp_path) == ["notes.txt"] and not (tmp_path / "a").exists()


def test_a_file_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(FileExistsError):
        colsnap.write(tmp_path / "file", [1], mode="overwrite")
    assert (tmp_path / "file").read_text() == "mine"


def test_a_refused_batch_adds_nothing_even_after_shards_were_cut(tmp_path):
    with colsnap.Writer(tmp_path, shard_size=1 << 19) as writer:
        writer.write(b"first")
        with pytest.raises(colsnap.SpecError, match="element 3001"):
            writer.write_batch([b"x" * 1000] * 2999 + [None, "text"])
        writer.write(b"second")
    ds = colsnap.open(tmp_path)
    assert ds[:] == [b"first", b"second"] and not ds.spec.optional and len(files(tmp_path)) == 2


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "'a' has 1, 'b' has 2"),
        ({"a": 1}, "list or an array"),
        ({}, "leaf"),
    ],
)
def test_a_malformed_batch_is_refused(tmp_path, batch, message):
    with colsnap.Writer(tmp_path) as writer, pytest.raises(colsnap.SpecError, match=message):
        writer.write_batch(batch)


@pytest.mark.parametrize("failing_write", [0, 3, 9])
def test_a_full_disk_is_reported_and_the_old_version_reads(tmp_path, monkeypatch, failing_write):
    colsnap.write(tmp_path, [7])
    before, calls, writev = files(tmp_path), iter(range(100)), os.writev

    def fail(descriptor, pieces):
        if next(calls) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")
        return writev(descriptor, pieces)

    monkeypatch.setattr(os, "writev", fail)
    with pytest.raises(colsnap.StorageError, match="No space left"):
        colsnap.write(tmp_path, range(100), mode="overwrite", shard_size=80)
    assert files(tmp_path) == before and list(colsnap.open(tmp_path)) == [7]


def test_a_writer_that_lost_rows_never_commits(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    writer = colsnap.Writer(tmp_path, shard_size=8)
    with monkeypatch.context() as patch, pytest.raises(colsnap.StorageError):
        patch.setattr(os, "fsync", fail)
        writer.write_all(range(10))
    with pytest.raises(colsnap.UsageError, match="failed earlier"):
        writer.close()
    assert files(tmp_path) == []


FORKS = """
import colsnap, os, sys
done, tell = os.pipe()
with colsnap.Writer(sys.argv[1], shard_size=8) as writer:
    writer.write_all(range(5))
    if not (child := os.fork()):
        os.read(done, 1)
        sys.exit() if sys.argv[2] == "aborts" else None
if child:
    os.write(tell, b"x")
    os.waitpid(child, 0)
"""


@pytest.mark.parametrize("child", ["aborts", "commits"])
def test_a_forked_child_cannot_harm_its_parents_write(tmp_path, child):
    done = subprocess.run([sys.executable, "-c", FORKS, tmp_path, child], capture_output=True)
    assert (b"not to a forked one" in done.stderr) == (child == "commits")
    assert list(colsnap.open(tmp_path)) == [0, 1, 2, 3, 4]


def test_short_writes_are_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda fd, pieces: os.write(fd, b"".join(pieces)[:37]))
    ds = colsnap.write(tmp_path, [(i, "x" * i) for i in range(50)])
    ds.verify()
    assert ds[49] == (49, "x" * 49)


def test_a_volume_without_hard_links_still_commits_once(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert list(colsnap.write(tmp_path, [1])) == [1]
    with pytest.raises(colsnap.ExistsError):
        colsnap.engine.storage.locate(tmp_path / "versions/00000001.json").publish(b"other")


@pytest.mark.parametrize("how", ["elements", "batches", "one list", "nones first"])
def test_memory_stays_under_four_shards(tmp_path, how):
    shard_size, row = 4 << 20, np.ones(4096, "u1")
    many = [row] * 20_000
    tracemalloc.start()
    with colsnap.Writer(tmp_path, shard_size=shard_size) as writer:
        if how == "batches":
            for _ in range(100):
                writer.write_batch(np.ones((200, 4096), "u1"))
        elif how == "one list":
            writer.write_batch(many)
        else:
            writer.write_all([None] * 19_999 + [row] if how == "nones first" else many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * shard_size and len(colsnap.open(tmp_path)) == 20_000


def test_an_empty_dataset_keeps_its_spec_and_can_grow(tmp_path):
    typed = colsnap.write(tmp_path / "a", [], spec={"x": colsnap.Column("f4", (2,))})
    assert typed[:]["x"].shape == typed[[]]["x"].shape == (0, 2)
    assert list(colsnap.write(tmp_path / "b", [])) == []
    assert list(colsnap.write(tmp_path / "b", [{"x": 1}], mode="append")) == [{"x": 1}]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "w"},
        {"shard_size": 0},
        {"compression": "gzip"},
        {"compression": {"nope": "zstd"}},
        {"metadata": {"a": object()}},
        {"metadata": {"a": {1: 2}}},
    ],
    ids=str,
)
def test_bad_options_are_refused_and_leave_nothing(tmp_path, options):
    with pytest.raises(colsnap.UsageError):
        colsnap.write(tmp_path / "new", [{"x": 1}], **options)
    assert not (tmp_path / "new").exists()


def test_a_thread_that_outlives_the_main_one_can_write(tmp_path):
    program = """
        import threading

        def write():
            threading.main_thread().join()
            colsnap.write("data", range(100), shard_size=200)

        threading.Thread(target=write).start()
    """
    programs.save(tmp_path, "late.py", program)
    programs.run(tmp_path, "late.py")
    assert colsnap.open(tmp_path / "data")[:].tolist() == list(range(100))


def test_a_small_batch_that_is_refused_or_widens_keeps_the_columns_in_step(tmp_path):
    ids, names = np.arange(3), ["a", "b", "c"]
    with colsnap.Writer(tmp_path) as writer:
        for _ in range(2):
            writer.write_batch((ids, names))
        with pytest.raises(colsnap.SpecError, match="element 8, column '1'"):
            writer.write_batch((ids + 10, ["x", "y", 1.5]))
        writer.write((7, "d"))
        writer.write_batch((ids[::-1], ["e", None, "f"]))
        ids[:] = -1
    found = colsnap.open(tmp_path)[:]
    assert found[0].tolist() == [0, 1, 2, 0, 1, 2, 7, 2, 1, 0]
    assert found[1] == [*"abcabcde", None, "f"]


def test_only_a_dataset_itself_is_copied_by_chunks(tmp_path):
    ds = colsnap.write(tmp_path / "ds", range(3), metadata={"a": 1})

    class Wrapper:
        def __getattr__(self, name):
            return getattr(ds, name)

        def __iter__(self):
            return (2 * number for number in ds)

    class Subclass(colsnap.Dataset):
        __iter__ = Wrapper.__iter__

    for doubled in (Wrapper(), Subclass(source_of(ds))):
        assert list(colsnap.write(tmp_path / "copy", doubled, mode="overwrite")) == [0, 2, 4]
    assert colsnap.write(tmp_path / "both", colsnap.concat([ds, ds])).metadata == {"a": 1}
    with pytest.raises(TypeError), colsnap.Writer(tmp_path / "mix") as writer:
        writer.write_all(colsnap.mix([ds, ds], [1, 0]))
