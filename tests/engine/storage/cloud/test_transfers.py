"""Slow, stalled and large transfers, and how many requests a conversion makes."""

import datetime
import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_bucket import refusal

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.storage import locate
from colsnap.engine.storage.cloud import connection, verbs

ONCE = {"max_retries": 0, "backoff": {}, "retry_timeout": datetime.timedelta(seconds=9)}


@pytest.fixture
def place(mock, monkeypatch):
    """An object for which one second is a stall."""
    monkeypatch.setattr(connection, "STALL", datetime.timedelta(seconds=1))
    return locate("s3://data/object", {**mock.options, "retry_config": ONCE})


def test_a_slow_download_ends(mock, place):
    data = mock.objects["data/object"] = os.urandom(40_000)
    mock.step, mock.pause = 1000, 0.05
    assert place.read(0, len(data)) == data


@pytest.mark.parametrize("size", [4 << 20, 12 << 20], ids=["whole", "in parts"])
def test_a_slow_upload_lands(mock, place, size):
    mock.step, mock.pause = 1 << 17, 0.05
    place.replace(data := os.urandom(size))
    assert mock.objects["data/object"] == data


def test_a_shard_has_the_time_that_a_slow_line_needs(mock):
    limits = (
        connection.Connection("s3://data", pickle.dumps(mock.options))
        .store(60 << 20)
        .client_options
    )
    assert limits["read_timeout"] == "9m 2s" and "months" in limits["timeout"]


@pytest.mark.parametrize("stall", ["before the reply", "within the reply", "after an upload"])
def test_a_stalled_transfer_times_out(mock, place, stall):
    mock.objects["data/object"], ended = bytes(2000), threading.Event()
    if stall == "within the reply":
        mock.rule = lambda request: (
            200,
            b"part",
            {"Content-Length": 2000, "ETag": "1", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"},
        )
    else:
        mock.rule = lambda request: ended.wait(100) and None
    with pytest.raises(colsnap.StorageError, match="TimedOut"):
        place.replace(bytes(1000)) if stall == "after an upload" else place.read()
    ended.set()


@given(st.integers(0, 5 << 40))
def test_an_upload_keeps_within_the_limits_on_parts(size):
    asked = {}
    store = SimpleNamespace(put=lambda key, data, **options: asked.update(options))
    verbs._send(SimpleNamespace(store=lambda sent: store), "key", b"", size)
    assert 5 << 20 <= asked["chunk_size"] <= 5 << 30 and size <= 10_000 * asked["chunk_size"]
    assert asked["chunk_size"] * asked["max_concurrency"] < 1.1 * (1 << 30)


def test_a_large_file_goes_up_in_larger_parts(mock, place, tmp_path, monkeypatch):
    monkeypatch.setattr(verbs, "_MAX_PARTS", 2)
    (file := tmp_path / "file").write_bytes(data := os.urandom(11 << 20))
    place.upload(locate(file))
    assert mock.objects["data/object"] == data
    assert sum("partNumber" in line for line in mock.requests) == 2


@pytest.mark.parametrize(
    ("format", "compression", "shards"),
    [
        ("tfrecord", "gzip", 1),
        ("tf-v2", "snappy", 1),
        ("tf-v2", "gzip", 1),
        ("tf-v2", None, 4),
        ("tfrecord", "zlib", 1),
    ],
)
def test_tensorflow_files_come_in_a_few_large_requests(mock, tmp_path, format, compression, shards):
    random = np.random.default_rng(0)
    ds = colsnap.write(tmp_path / "ds", ({"data": random.bytes(8000)} for _ in range(2000)))
    (folder := tmp_path / "files").mkdir()
    colsnap.export(ds, folder / "out", format, compression=compression, shards=shards)
    mock.take(folder, "data")
    back = colsnap.convert("s3://data/out", tmp_path / "back", storage_options=mock.options)
    assert back[:]["data"] == ds[:]["data"]
    print(len(mock.requests), *mock.requests, sep="\n")
    assert sum(bool(headers["Range"]) for headers in mock.headers) <= 10 * shards


def test_reading_ahead_pauses_while_the_server_fails(mock, tmp_path):
    colsnap.write(tmp_path / "ds", np.arange(100_000), shard_size=1 << 16)
    mock.take(tmp_path / "ds", "data/ds")
    ds = colsnap.open("s3://data/ds", storage_options={**mock.options, "retry_config": ONCE})
    mock.rule = lambda request: refusal(503, "SlowDown")
    mock.requests.clear()
    for _ in range(3):
        with pytest.raises(colsnap.StorageError, match="503"):
            ds[5]
    assert len(mock.requests) == 4  # one for each read, and only the first read's hint
    mock.rule = lambda request: None
    assert np.array_equal(ds[:], np.arange(100_000))
    assert not source_of(ds).root.is_failing()


UNFINISHED = """
import ast, json, sys
import colsnap

ds = colsnap.open("s3://data/ds", storage_options=ast.literal_eval(sys.argv[1]))
json.steps = ds.iterate(4, "lanes")  # a module that is emptied after colsnap's
next(json.steps)
sys.kept = list(sys.modules.values())  # as large libraries keep them
"""


def test_a_program_that_leaves_its_blocks_open_ends_in_silence(mock, tmp_path):
    colsnap.write(tmp_path / "ds", np.arange(1000))
    mock.take(tmp_path / "ds", "data/ds")
    command = [sys.executable, "-c", UNFINISHED, repr(mock.options)]
    assert not subprocess.run(command, capture_output=True, check=True).stderr
