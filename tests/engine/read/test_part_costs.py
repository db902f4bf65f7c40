"""A part costs at most twice its size and 256 KB: from the disk, from a bucket, and to check."""

import gc
import re
import shutil

import numpy as np
import pytest

import colsnap
from bench import system
from colsnap.engine.read import checked

SLACK = 256_000
FRAME = 84 * 84 * 3


def episodes():
    """Two rows, which shrink by little, so that compression does not hide what is read."""
    rng = np.random.default_rng(0)
    for steps in (300, 290):
        items = rng.integers(0, 128, 300 * FRAME, np.uint8)
        items.reshape(-1, 1008)[:, :150] = 0
        yield {
            "fixed": items.reshape(300, 84, 84, 3),
            "actions": np.ones((steps, 7), np.float32),
            "largest_whole": items[: 152 << 10],
            "frames": items.reshape(300, 84, 84, 3)[:steps],
            "pcm": items[: steps * FRAME].view(np.int16),
            "file": items.tobytes(),
        }


def from_file(ds):
    file, found = ds.open_file(0, "file"), b""
    file.seek(3_000_000)
    for _ in range(100):
        found += file.read(3000)
    return found


PARTS = {
    "two numbers": lambda ds: ds.read(1, "pcm", slice(1_048_575, 1_048_577)),
    "two seconds": lambda ds: ds.read(0, "pcm", slice(2_000_000, 2_032_000)),
    "a fixed clip": lambda ds: ds.read(1, "fixed", slice(100, 116)),
    "a variable clip": lambda ds: ds.read(1, "frames", slice(-16, None)),
    "frames far apart": lambda ds: ds.read(0, "fixed", [5, 290, 100]),
    "a byte of a whole row": lambda ds: ds.read(1, "largest_whole", 70_000),
    "bytes near the indexes": lambda ds: ds.read(1, "file", slice(-230_000, -229_000)),
    "a small column": lambda ds: ds.read(1, "actions"),
    "a file in order": from_file,
    "a view": lambda ds: colsnap.concat([ds, ds]).select([3]).read(0, "frames", 7),
    "a window": lambda ds: ds.windows("pcm", 1 << 21).read(1, "pcm", slice(9, 99)),
    "lengths": lambda ds: ds.lengths("frames"),
}


def assert_bounded(open_cold, cost):
    """`cost()` counts all the bytes so far."""
    for name, read in PARTS.items():
        ds = open_cold()
        before = cost()
        size = memoryview(read(ds)).nbytes
        assert 0 < cost() - before <= 2 * size + SLACK, name
        del ds


@pytest.fixture(scope="module", params=[None, "zstd", "snappy"])
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    with colsnap.write(folder, episodes(), compression=request.param) as ds:
        for read in PARTS.values():  # so that no import is counted
            read(ds)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow(unless="zstd-True")
@pytest.mark.parametrize("mmap", [True, False])
def test_bytes_from_the_disk(path, mmap):
    def open_cold():
        gc.collect()
        ds = colsnap.open(path, mmap=mmap)
        system.evict(path)
        return ds

    try:
        ds, before = open_cold(), system.bytes_read()
    except system.Unavailable as reason:
        pytest.skip(str(reason))
    ds.read(0, "actions")
    if system.bytes_read() == before:
        pytest.skip("the temporary folder is not on a disk")
    del ds
    assert_bounded(open_cold, system.bytes_read)


@pytest.mark.parametrize("mmap", [True, False])
def test_bytes_checked(path, mmap, monkeypatch):
    sizes, digest = [], checked.xxh3_64_intdigest
    monkeypatch.setattr(checked, "xxh3_64_intdigest", lambda b: sizes.append(len(b)) or digest(b))
    assert_bounded(lambda: colsnap.open(path, mmap=mmap), lambda: sum(sizes))


def downloaded(bucket):
    ranges = (re.search(r"bytes=(\d+)-(\d+)", line) for line in bucket.requests if ".shard" in line)
    return sum(int(found[2]) + 1 - int(found[1]) for found in ranges)


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_bytes_from_a_bucket(bucket, codec):
    colsnap.write(bucket.url, episodes(), compression=codec, storage_options=bucket.options)
    for limit in (1 << 30, 0):

        def open_cold(limit=limit):
            shutil.rmtree(bucket.downloads, ignore_errors=True)
            bucket.requests.clear()
            return colsnap.open(bucket.url, storage_options={**bucket.options, "cache_size": limit})

        assert_bounded(open_cold, lambda: downloaded(bucket))


def test_the_checksums_of_a_large_row_stay_in_the_bucket(bucket, monkeypatch):
    monkeypatch.setattr("colsnap.codecs.forms.layout.BLOCK_BYTES", 64)  # as a row of 500 MB has
    colsnap.write(bucket.url, [bytes(4 << 20)], storage_options=bucket.options)
    for read in (lambda ds: ds.read(0, None, slice(5)), lambda ds: ds.lengths(None)):
        shutil.rmtree(bucket.downloads, ignore_errors=True)
        bucket.requests.clear()
        read(colsnap.open(bucket.url, storage_options=bucket.options))
        assert 0 < downloaded(bucket) < 32_000


def test_a_file_in_a_bucket_plays_in_few_requests_and_mends_its_cached_copy(bucket):
    content = np.random.default_rng(0).bytes(8 << 20)
    colsnap.write(bucket.url, [content], storage_options=bucket.options)
    bucket.requests.clear()
    ds = colsnap.open(bucket.url, storage_options=bucket.options)
    file = ds.open_file(0, None)
    assert b"".join(iter(lambda: file.read(4096), b"")) == content
    assert len(bucket.requests) < 25
    (copy,) = bucket.downloads.glob("*.shard-*")
    with copy.open("r+b") as damaged:
        damaged.write(bytes(100))
    file.seek(0)
    assert file.read(200) == content[:200]
