"""Processes that share a download cache fetch each byte once, on a disk or over NFS."""

import ctypes
import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colsnap
from colsnap.engine.storage import downloads, eviction, reservations, syscalls
from colsnap.engine.storage.sparse import Sparse

COUNT = 4096
ROWS = np.arange(COUNT, dtype="i2").repeat(1500).reshape(COUNT, -1)

# Four ranks with two forked workers each, which all start at one moment.
EPOCH = """
import ast, multiprocessing, sys
import numpy as np
import colsnap

def work(rank):
    ds = colsnap.open(sys.argv[1])
    barrier.wait()
    steps = ds.iterate(32, ast.literal_eval(sys.argv[2]), rank=rank, world_size=8, prefetch=2)
    return np.concatenate([batch[:, -1] for batch in steps])

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
with context.Pool(8) as pool:
    assert sorted(np.concatenate(pool.map(work, range(8), 1))) == list(range(4096))
"""


@pytest.fixture
def size(bucket):
    """Stores the rows in several shards, and gives the bytes that they take."""
    colsnap.write(bucket.url, ROWS, shard_size=1 << 22)
    bucket.shard_bytes.clear()
    return ROWS.nbytes


@pytest.mark.slow(unless="True")
@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_processes_that_share_a_cache_fetch_each_byte_once(bucket, size, shuffle):
    bucket.spoil(r"GET .*\.shard", lambda: time.sleep(0.02), 10_000)
    subprocess.run([sys.executable, "-c", EPOCH, bucket.url, repr(shuffle)], check=True)
    assert size <= sum(bucket.shard_bytes) <= 1.02 * size


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_process_stalls_nobody(bucket, size, ending, monkeypatch):
    ds = colsnap.open(bucket.url)
    ds[0]
    if ending == signal.SIGKILL:  # its death is noticed at once, without the stamps
        monkeypatch.setattr(reservations, "_EXPIRY", 1e6)
    asked, release = threading.Event(), threading.Event()
    bucket.spoil(r"GET .*\.shard", lambda: asked.set() or (release.wait(100) and None))
    code = "import colsnap, sys; colsnap.open(sys.argv[1])[500]"
    with subprocess.Popen([sys.executable, "-c", code, bucket.url]) as child:
        try:
            assert asked.wait(60)
            child.send_signal(ending)
            assert ds[500][0] == 500
        finally:
            child.kill()
            release.set()


@pytest.mark.slow
def test_a_slow_download_is_waited_for(bucket, size):
    ds = colsnap.open(bucket.url)
    ds[0]
    asked = threading.Event()
    bucket.spoil(r"GET .*\.shard", lambda: asked.set() or time.sleep(reservations._EXPIRY + 1))
    bucket.shard_bytes.clear()
    code = "import colsnap, sys; colsnap.open(sys.argv[1])[500]"
    with subprocess.Popen([sys.executable, "-c", code, bucket.url]):
        assert asked.wait(60)
        assert ds[500][0] == 500
    assert len(bucket.shard_bytes) == 1


def test_a_failed_download_leaves_its_pages_to_the_next(tmp_path):
    data, asked = os.urandom(50_000), threading.Event()

    def failing(start, end):
        asked.set()
        time.sleep(0.1)
        raise colsnap.StorageError("refused")

    def read(limit, download):  # caches of unlike limits know nothing of each other's tasks
        copy = downloads.Copy(downloads.Downloads(str(tmp_path), limit), "x", len(data), download)
        downloads.finish(downloads.fetch([(copy, [(0, len(data))])]))
        return copy.map([(0, len(data))]).tobytes()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(read, 1 << 30, failing)
        assert asked.wait(60)
        assert read(1 << 31, lambda start, end: memoryview(data)[start:end]) == data
    assert isinstance(first.exception(), colsnap.StorageError)


@given(st.lists(st.booleans(), min_size=200, max_size=200), st.data())
def test_requests_cover_what_is_wanted_and_nothing_that_is_here(here, data):
    bounds = st.tuples(st.integers(0, 200), st.integers(0, 200))
    wanted = [range(*sorted(pair)) for pair in data.draw(st.lists(bounds))]
    asked = [page for run in downloads._requests(bytearray(here), wanted) for page in run]
    assert len(asked) == len(set(asked)) and not any(here[page] for page in asked)
    assert {page for run in wanted for page in run if not here[page]} <= set(asked)


def _as_nfs(real, file, action):
    descriptor = file if isinstance(file, int) else file.fileno()
    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    if mode == (os.O_RDONLY if action & fcntl.LOCK_EX else os.O_WRONLY):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    return real(file, action)


def _without_locks(*_):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_cache_on_nfs_makes_room(bucket, size, monkeypatch, has_locks):
    if has_locks:
        real = fcntl.flock
        monkeypatch.setattr(fcntl, "flock", lambda *args: _as_nfs(real, *args))
    else:
        monkeypatch.setattr(fcntl, "flock", _without_locks)
        monkeypatch.setattr(fcntl, "lockf", _without_locks)
    ds = colsnap.open(bucket.url, storage_options={"cache_size": size // 2})
    for start in range(0, COUNT, 256):
        assert ds[start : start + 256][-1, -1] == start + 255
    bucket.requests.clear()
    assert ds[-256:][0, 0] == COUNT - 256 and not bucket.requests
    assert sum(file.stat().st_blocks * 512 for file in bucket.downloads.iterdir()) <= size // 2


def test_a_cache_on_a_small_disk_makes_room_and_leaves_some_free(bucket, size, monkeypatch):
    def used():
        return sum(eviction.contents(bucket.downloads).values())

    def small_disk(_):
        return SimpleNamespace(f_frsize=1, f_blocks=size, f_bavail=size // 2 - used())

    monkeypatch.setattr(os, "statvfs", small_disk)
    ds = colsnap.open(bucket.url)
    for start in range(0, COUNT, 256):
        assert ds[start : start + 256][-1, -1] == start + 255
        assert used() < 0.91 * size / 2
    bucket.requests.clear()
    assert ds[-256:][0, 0] == COUNT - 256 and not bucket.requests


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.ENOSPC])
def test_a_volume_that_gives_no_room_ahead_costs_no_second_download(
    bucket, size, monkeypatch, code
):
    def refuse(*_):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(syscalls, "_libc", SimpleNamespace(fallocate=refuse))
    assert np.array_equal(colsnap.open(bucket.url)[:], ROWS)
    assert sum(bucket.shard_bytes) < 1.02 * size
    is_cached = sum(eviction.contents(bucket.downloads).values()) >= size
    assert is_cached == (code == errno.EOPNOTSUPP)


def test_a_copy_that_is_spoiled_twice_is_not_blamed_on_the_bucket(bucket, size, monkeypatch):
    store, delete, deleted = Sparse.store, downloads.Copy.delete, []

    def spoiling(file, pages, data):
        store(file, pages, data if len(deleted) > 1 else memoryview(bytes(len(data))))

    monkeypatch.setattr(Sparse, "store", spoiling)
    monkeypatch.setattr(downloads.Copy, "delete", lambda copy: deleted.append(delete(copy)))
    assert colsnap.open(bucket.url)[[500]][0, 0] == 500
    assert len(deleted) == 2
