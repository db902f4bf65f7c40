"""Volumes that lack hard links, shared locks or a full sync, or that have no room left."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from isolation import isolation

import colsnap
from colsnap.engine.storage import claims, locate, syscalls


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture(params=["own locks", "no locks"])
def mount(request, tmp_path, monkeypatch):
    """A dataset on a mount without hard links, whose locks keep no other writer out."""
    colsnap.write(tmp_path, [0])
    flock = failing(errno.ENOLCK) if request.param == "no locks" else lambda *_: None
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(claims, "_PATIENCE", 0.05)
    return tmp_path


def append(path, value):
    colsnap.write(path, [value], mode="append")


def at_the_last_rename(monkeypatch, action):
    """Call `action(rename)` once, in the place of a rename to a version's name."""
    real = os.rename

    def rename(old, new):
        if not new.endswith(".json"):
            return real(old, new)
        monkeypatch.setattr(os, "rename", real)
        return action(lambda: real(old, new))

    monkeypatch.setattr(os, "rename", rename)


def test_a_writer_that_stalls_at_its_rename_replaces_no_other_commit(mount, monkeypatch):
    at_the_last_rename(monkeypatch, lambda rename: (append(mount, 1), rename()))
    append(mount, 2)
    assert list(colsnap.open(mount)) == [0, 1, 2] and len(os.listdir(mount / "versions")) == 3


def test_a_rename_whose_reply_is_lost_commits_once(mount, monkeypatch):
    at_the_last_rename(monkeypatch, lambda rename: (rename(), failing(errno.ENOENT)()))
    append(mount, 1)
    assert list(colsnap.open(mount)) == [0, 1]


def test_a_dead_writers_bid_blocks_nobody_and_is_cleaned(mount, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(colsnap.StorageError):
        at_the_last_rename(patch, failing(errno.EIO))
        patch.setattr(claims, "_withdraw", lambda _: None)
        append(mount, 1)
    assert len(os.listdir(mount / "versions")) == 2
    append(mount, 2)
    colsnap.clean(mount, grace=0)
    assert list(colsnap.open(mount)) == [0, 2] and len(os.listdir(mount / "versions")) == 2


@pytest.mark.parametrize("patience", [0.004, 0.05])
def test_many_machines_all_land(mount, monkeypatch, patience):
    def slow(old, new, real=os.rename):
        threading.Event().wait(0.002)
        real(old, new)

    monkeypatch.setattr(os, "rename", slow)
    monkeypatch.setattr(claims, "_PATIENCE", patience)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append, [mount] * 30, range(1, 31)))
    assert sorted(colsnap.open(mount)) == list(range(31))


def test_a_name_that_the_mount_remembers_as_free_is_still_taken(mount, monkeypatch):
    monkeypatch.setattr(os.path, "lexists", lambda _: False)
    with pytest.raises(colsnap.ExistsError):
        locate(mount / "versions/00000001.json").publish(b"other")
    assert list(colsnap.open(mount)) == [0]


def test_a_mount_with_stale_listings_is_refused(mount, monkeypatch):
    stale = os.listdir(mount / "versions")
    monkeypatch.setattr(os, "listdir", lambda _: stale)
    monkeypatch.setattr(claims, "_LISTING_PATIENCE", 0)
    with pytest.raises(colsnap.StorageError, match="does not list a new file"):
        append(mount, 1)


def as_on_macos(monkeypatch, code):
    monkeypatch.setattr(syscalls, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(syscalls, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=failing(code)))


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_without_a_full_sync_a_plain_one_is_made(code, tmp_path, monkeypatch):
    synced = set()
    as_on_macos(monkeypatch, code)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    assert list(colsnap.write(tmp_path, [1])) == [1]
    assert synced >= {path.stat().st_ino for path in tmp_path.rglob("*")}


def test_a_full_sync_that_fails_is_not_covered_up(tmp_path, monkeypatch):
    as_on_macos(monkeypatch, errno.EIO)
    with pytest.raises(colsnap.StorageError, match="sync"):
        colsnap.write(tmp_path, [1])


def test_a_volume_that_cannot_sync_folders_takes_writes(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    assert list(colsnap.write(tmp_path, [1])) == [1]


FULL_DISK = """
import contextlib, itertools, os, sys
import colsnap

case, rows = sys.argv[1], [bytes(100_000)]
ds = colsnap.write("ds", rows)
if case in ("overwritten", "mapped", "both"):
    if case == "mapped":  # so that deleting its shard frees nothing
        ds[0]
    rows = list(colsnap.write("ds", [b"new"], mode="overwrite"))
if case == "appended":
    rows = list(colsnap.write("ds", [b"more"], mode="append"))
if case in ("dead writer", "both"):
    open(f"ds/shards/{'d' * 20}.lock", "w").close()
    for n in range(3):
        with open(f"ds/shards/{'d' * 20}-{n}.shard", "wb") as file:
            file.write(bytes(20_000))
if case == "cache":
    colsnap.cache("cache", key="k")(lambda: rows)()
with contextlib.suppress(OSError), open("filler", "wb", buffering=0) as file:
    while True:
        file.write(bytes(4096))
if sys.argv[2] == "inodes":
    with contextlib.suppress(OSError):
        for n in itertools.count():
            open(f"filler-{n}", "w").close()
assert os.statvfs(".").f_bfree == 0

if case == "cache":
    colsnap.remove_cache("cache", colsnap.list_cache("cache"))
    assert os.listdir("cache") == []
else:
    planned = colsnap.clean("ds", grace=0, dry_run=True)
    assert colsnap.clean("ds", grace=0) == planned != ([], 0, 0)
    assert len(os.listdir("ds/shards")) == len(rows)
    for entry in colsnap.versions("ds"):
        assert list(colsnap.open("ds", version=entry.version)) == rows
assert case in ("appended", "mapped") or os.statvfs(".").f_bfree > 10
"""


@pytest.mark.slow(unless="both")
@pytest.mark.parametrize("full_of", ["bytes", "inodes"])
@pytest.mark.parametrize(
    "case", ["overwritten", "mapped", "appended", "dead writer", "both", "cache"]
)
def test_room_is_won_back_on_a_full_disk(case, full_of, tmp_path):
    mounted = 'mount -t tmpfs -o size=1m,nr_inodes=300 tmpfs "$0" && cd "$0" && "$@"'
    command = [*isolation(), "sh", "-c", mounted, tmp_path, sys.executable, "-c", FULL_DISK]
    done = subprocess.run([*command, case, full_of], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_on_a_full_disk_a_writer_that_woke_in_time_keeps_its_shards(tmp_path, monkeypatch):
    def no_room(file, data):
        patch.undo()
        writer.close()
        monkeypatch.setattr(syscalls, "write", failing(errno.ENOSPC))
        file.publish(data)

    colsnap.write(tmp_path, [0])
    writer = colsnap.Writer(tmp_path, mode="append", shard_size=8)
    writer.write_batch([1, 2, 3, 4])
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr(colsnap.engine.storage.Location, "publish", no_room)
        colsnap.clean(tmp_path, grace=0)
    assert list(colsnap.open(tmp_path)) == [0, 1, 2, 3, 4]
