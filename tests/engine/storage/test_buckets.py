"""What is particular to buckets: failing requests, the download cache, secrets and forks."""

import datetime
import functools
import multiprocessing
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from programs import examples
from proxy import serving

import colsnap
from bench import s3
from colsnap.dataset import source_of
from colsnap.engine.storage import locate

MOMENT = datetime.timedelta(milliseconds=1)
RETRY = {"max_retries": 2, "backoff": {"init_backoff": MOMENT, "max_backoff": MOMENT, "base": 2}}
COUNT = 2000


def element(i):
    return {"id": i, "data": np.random.default_rng(i).bytes(1000 + i % 7)}


@pytest.fixture
def options(bucket):
    retry = {**RETRY, "retry_timeout": datetime.timedelta(seconds=20)}
    return {**bucket.options, "retry_config": retry, "client_options": {"timeout": "1s"}}


@pytest.fixture
def stored(bucket, options):
    """Opens a remote dataset of four shards."""
    colsnap.write(
        bucket.url, map(element, range(COUNT)), shard_size=600_000, storage_options=bucket.options
    )
    bucket.requests.clear()
    return lambda **more: colsnap.open(bucket.url, storage_options={**options, **more})


def assert_epoch(ds, **options):
    seen = []
    for batch in ds.iterate(100, **options):
        seen += batch["id"].tolist()
        assert batch["data"][::20] == [element(i)["data"] for i in batch["id"][::20].tolist()]
    assert sorted(seen) == list(range(COUNT))


def test_opening_and_one_element_take_four_rounds(bucket, stored):
    assert stored()[1234] == element(1234)
    listing, manifest, tail, *values = bucket.requests
    assert "list-type" in listing and ".json" in manifest and "bytes=" in tail
    assert len(values) <= 2  # one for each column, and these go out together


def test_one_element_fetches_a_long_index_with_the_footer(mock, tmp_path):
    colsnap.write(tmp_path / "d", (b"x" * (i % 9) for i in range(50_000)))
    mock.take(tmp_path / "d", "data/d")
    assert colsnap.open("s3://data/d", storage_options=mock.options)[20_000] == b"xx"
    assert len(mock.requests) == 4  # a listing, the manifest, the tail and the value


@pytest.mark.parametrize("shuffle", [False, True, "blocks", "lanes"])
def test_a_second_epoch_asks_for_nothing_and_is_mapped(bucket, stored, shuffle):
    stored()[0]
    shutil.rmtree(bucket.downloads)  # as users may, at any time
    assert_epoch(stored(), shuffle=shuffle)
    assert len(bucket.requests) < 100
    again = stored()
    bucket.requests.clear()
    assert_epoch(again, shuffle=True)
    assert not bucket.requests and source_of(again).tables[0].settled


@pytest.mark.parametrize("limit", [0, 700_000])
def test_the_cache_stays_within_its_size_and_spares_other_files(bucket, stored, limit):
    bucket.downloads.mkdir()
    (mine := bucket.downloads / "mine.shard").write_bytes(b"")
    ds = stored(cache_size=limit)
    for start in range(0, COUNT, 100):
        assert ds[start : start + 100]["data"][-1] == element(start + 99)["data"]
        assert sum(f.stat().st_blocks * 512 for f in bucket.downloads.iterdir()) <= limit
    assert ds[:]["id"][-1] == COUNT - 1 and ds[[5, 1500]]["id"].tolist() == [5, 1500]
    assert sum(f.stat().st_blocks * 512 for f in bucket.downloads.iterdir()) <= limit
    assert mine.exists()


def test_a_block_shuffle_through_a_small_cache_fetches_blocks_not_rows(bucket, monkeypatch):
    monkeypatch.setattr("colsnap.index.shuffle._BLOCK_BYTES", 1 << 19)
    monkeypatch.setattr("colsnap.engine.storage.downloads._MAX_GAP", 4)
    rows = np.arange(4096, dtype="i2").repeat(8192).reshape(4096, -1)  # 128 blocks in 4 shards
    colsnap.write(bucket.url, rows, shard_size=1 << 24, storage_options=bucket.options)
    ds = colsnap.open(bucket.url, storage_options={**bucket.options, "cache_size": 3 << 23})
    bucket.requests.clear()
    seen = np.concatenate([batch[:, -1] for batch in ds.iterate(64, "blocks")])
    assert sorted(seen) == list(range(4096)) and len(bucket.requests) < 600


def test_a_concat_of_remote_and_local_parts(bucket, stored, tmp_path):
    local = colsnap.write(tmp_path / "local", map(element, range(5)))
    joined = colsnap.concat([stored(), local, stored().select([9, 3, 4])])
    picks, ids = [COUNT + 6, 1500, COUNT + 2], [3, 1500, 2]
    assert joined[picks]["data"] == [element(i)["data"] for i in ids]


def test_a_cache_that_cannot_be_written_is_only_slower(stored, tmp_path):
    (tmp_path / "file").write_text("")
    assert stored(cache_dir=tmp_path / "file" / "cache")[[7]]["data"] == [element(7)["data"]]


@pytest.mark.parametrize(
    "read",
    [
        lambda ds: ds[3],
        lambda ds: ds[[3]],
        lambda ds: ds[3:4],
        lambda ds: ds.select([3])[0],
        lambda ds: colsnap.concat([ds, ds])[3],
    ],
)
@pytest.mark.parametrize("whole", [False, True])
def test_a_damaged_cache_is_fetched_again(bucket, stored, read, whole):
    stored()[: COUNT if whole else 10]
    expected = read(stored())["data"]
    for file in bucket.downloads.iterdir():
        with file.open("r+b") as opened:
            opened.write(bytes(20_000))
    assert read(stored())["data"] == expected


def test_a_replaced_dataset_shows_its_new_rows(bucket, stored):
    assert stored()[0] == element(0)
    for path in (root := locate(bucket.url, bucket.options)).contents():
        (root / path).delete()
    colsnap.write(bucket.url, [element(5)], storage_options=bucket.options)
    assert list(stored()) == [element(5)]


@pytest.mark.parametrize("fault", ["503", "timeout", "half", "nothing", "garbled", "lost reply"])
def test_a_spoiled_download_is_never_used(bucket, stored, fault):
    ds = stored()
    bucket.spoil(r"GET .*\.shard", fault)
    assert ds[[9]]["data"] == [element(9)["data"]] and not bucket.faults
    bucket.spoil(r"GET .*\.shard", fault, 1000)
    with pytest.raises((colsnap.StorageError, colsnap.CorruptError), match=r"\.shard"):
        ds[[1900]]
    bucket.faults.clear()
    assert ds[1900] == element(1900)


@pytest.mark.parametrize("fault", ["503", "timeout", "lost reply"])
@pytest.mark.parametrize("target", [r"PUT .*\.shard", r"PUT .*\.json"])
def test_a_spoiled_write_lands_once_or_says_that_it_may_not(bucket, options, fault, target):
    colsnap.write(bucket.url, [1], storage_options=options)
    bucket.spoil(target, fault)
    try:
        expected = list(colsnap.write(bucket.url, [2], mode="append", storage_options=options))
        assert expected == [1, 2]
    except colsnap.CommitUnknownError:
        expected = [1]
        assert fault == "timeout"
    assert list(colsnap.open(bucket.url, storage_options=options)) == expected


def test_after_a_commit_of_unknown_fate_nothing_is_deleted(bucket, options):
    bucket.spoil(r"PUT .*\.json", "lost reply", 10)
    bucket.spoil(r"GET .*\.json", "503", 10)
    with pytest.raises(colsnap.CommitUnknownError):
        colsnap.write(bucket.url, [1], storage_options=options)
    bucket.faults.clear()
    assert list(colsnap.open(bucket.url, storage_options=options)) == [1]


def test_a_commit_that_landed_survives_a_refused_retry(bucket, options):
    bucket.spoil(r"PUT .*\.json", "lost reply")
    bucket.spoil(r"PUT .*\.json", "403")
    assert list(colsnap.write(bucket.url, [1], storage_options=options)) == [1]


def test_a_commit_that_was_cleaned_away_before_its_retry_lands_once(bucket, options):
    def others_go_on():
        colsnap.write(bucket.url, [3], mode="append", storage_options=bucket.options)
        colsnap.clean(bucket.url, grace=0, storage_options=bucket.options)

    colsnap.write(bucket.url, [1], storage_options=options)
    bucket.spoil(r"PUT .*2\.json", "lost reply")
    bucket.spoil(r"PUT .*2\.json", others_go_on)
    patient = {**options, "client_options": {}}
    assert list(colsnap.write(bucket.url, [2], mode="append", storage_options=patient)) == [1, 2, 3]


@pytest.mark.parametrize("typo", [{"endpoint": "127.0.0.1:1"}, {"access_key_id": "key\n"}])
def test_a_malformed_option_is_named(bucket, typo):
    with pytest.raises(colsnap.UsageError, match=next(iter(typo))):
        colsnap.open(bucket.url, storage_options={**bucket.options, **typo})


def test_ctrl_c_ends_a_program_whose_server_stalls(bucket):
    asked, release = threading.Event(), threading.Event()
    bucket.spoil("GET", lambda: asked.set() or (release.wait(60) and None))
    with subprocess.Popen([sys.executable, "-m", "colsnap", "info", bucket.url]) as child:
        assert asked.wait(60)
        child.send_signal(signal.SIGINT)
        status = child.wait(20)
    release.set()
    assert status == 130


def test_credentials_reach_no_manifest_repr_log_or_error(bucket, stored, options, caplog):
    caplog.set_level("DEBUG")
    ds = stored()
    shown = [
        repr(ds),
        repr(source_of(ds).root),
        (source_of(ds).root / "versions/00000001.json").read(),
    ]
    bucket.spoil("", "403", 100)
    for attempt in (
        stored,
        lambda: ds[0],
        lambda: colsnap.write(bucket.url, [1], mode="append", storage_options=options),
        lambda: stored(no_such_option=s3.SECRET),
        lambda: colsnap.open(f"s3://{s3.KEY}:{s3.SECRET}@{s3.BUCKET}/x"),
        lambda: colsnap.open(f"{options['endpoint']}/x?signature={s3.SECRET}"),
    ):
        with pytest.raises(colsnap.Error) as caught:
            attempt()
        shown += traceback.format_exception(caught.value)
    assert "403" in str(shown) and "no_such_option" in str(shown)
    assert s3.KEY not in f"{shown}{caplog.text}" and s3.SECRET not in f"{shown}{caplog.text}"


def test_the_usual_aws_credentials_work(bucket, stored, tmp_path, monkeypatch):
    assert len(colsnap.open(bucket.url, storage_options={"region": "eu-west-1"})) == COUNT
    (file := tmp_path / "credentials").write_text(
        f"[default]\naws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    endpoint = {"endpoint": bucket.options["endpoint"]}
    assert len(colsnap.open(bucket.url, storage_options=endpoint)) == COUNT


def _send_rows(ds, queue):
    queue.put(ds[[700, 1999]]["data"])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_used_client_works_in_a_daemon_process(stored, method):
    ds, context = stored(), multiprocessing.get_context(method)
    assert ds[0] == element(0) and len(pickle.dumps(ds)) < 2000
    queue = context.Queue()
    child = context.Process(target=_send_rows, args=(ds, queue), daemon=True)
    child.start()
    assert queue.get(timeout=60) == [element(700)["data"], element(1999)["data"]]
    child.join()


class RangeHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if not (wanted := self.headers.get("Range")):
            return super().do_GET()
        data = Path(self.translate_path(self.path)).read_bytes()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        return self.wfile.write(data[first : last + 1])


def test_a_web_server_is_read_without_listing(tmp_path, monkeypatch):
    pytest.importorskip("obstore")
    monkeypatch.setenv("COLSNAP_CACHE_DIR", str(tmp_path / "downloads"))
    handler = functools.partial(RangeHandler, directory=tmp_path)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        url = f"http://127.0.0.1:{server.server_port}/my%20data"
        with pytest.raises(colsnap.NotFoundError):
            colsnap.open(url)
        for count in range(1, 7):
            colsnap.write(tmp_path / "my data", [count], mode="append")
            colsnap.clean(tmp_path / "my data", grace=0)
            assert list(colsnap.open(url)) == list(range(1, count + 1))
        colsnap.open(url).verify()
        with pytest.raises(colsnap.UsageError, match="can only be read"):
            colsnap.write(url, [7], mode="append")


@pytest.mark.parametrize("path", ["ftp://host/x", "s3://", Path("s3://bucket/x")], ids=str)
def test_a_malformed_url_is_refused(path):
    with pytest.raises(colsnap.UsageError, match="URL"):
        colsnap.open(path)


def test_the_manuals_examples_run(bucket, tmp_path):
    (tmp_path / "example.py").write_text(examples("docs/buckets.md", "py"))
    printed = subprocess.check_output([sys.executable, tmp_path / "example.py"])
    assert sum(map(int, printed.split())) == sum(n * n for n in range(1000))


@pytest.mark.parametrize(
    ("format", "shards", "pattern"),
    [("tf-v2", 1, ""), ("tfrecord", 2, "/part-*"), ("parquet", 1, ""), ("arrow", 3, "")],
)
def test_sources_and_targets_may_be_remote(bucket, stored, format, shards, pattern):
    target, options = f"{bucket.url}-out", {"storage_options": bucket.options}
    for overwrite in (False, True):
        colsnap.export(stored(), target, format, shards=shards, overwrite=overwrite, **options)
    with pytest.raises(colsnap.ExistsError):
        colsnap.export(stored(), target, format, **options)
    back = colsnap.convert(target + pattern, f"{bucket.url}-back", **options)
    assert sorted(back, key=lambda row: row["id"]) == list(map(element, range(COUNT)))
    with pytest.raises(colsnap.NotFoundError):
        colsnap.convert(f"{bucket.url}-missing/*", f"{bucket.url}-never", **options)
