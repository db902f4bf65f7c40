"""The newest version is found whatever has happened to the folder, and in few requests."""

import functools
import os
import shutil
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import histories
import pytest
from proxy import serving

import colsnap
from colsnap.engine.catalog import numbering
from colsnap.engine.storage import locate


@pytest.fixture(autouse=True)
def early(monkeypatch):
    histories.list_early(monkeypatch)


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return locate(tmp_path / "root")
    monkeypatch.setattr(numbering, "_PAGE", 4)
    bucket = request.getfixturevalue("bucket")
    return locate(bucket.url, bucket.options)


def count_to(path, stop):
    with colsnap.Writer(path, mode="append") as writer:
        for n in range(len(writer), stop):
            writer.write(n)
            writer.commit()


def assert_goes_on_from(root, version):
    for _ in range(2):  # in a process that has seen the dataset before, and in a new one
        assert colsnap.open(root).version == version
        numbering._last_seen.clear()
    ds = colsnap.write(root, [version], mode="append")
    assert (ds.version, list(ds)) == (version + 1, list(range(version + 1)))


@pytest.mark.slow(unless="^(?!.*s3)")
@pytest.mark.parametrize("gone", [[4, 5], [1, 2, 3, 4, 5, 6], [5, 6, 7]])
@pytest.mark.parametrize("hint", ["fresh", "old", "none", b"", b"99\n"])
def test_no_gap_and_no_hint_hides_the_newest_version(root, gone, hint):
    file = root / f"versions/{numbering.HINT_NAME}"
    count_to(root, 3)
    old = file.read()
    count_to(root, 7)
    if hint == "none":
        file.delete()
    elif hint != "fresh":
        file.replace(old if hint == "old" else hint)
    for version in gone:
        numbering.version_file(root, version).delete()
    assert_goes_on_from(root, max({*range(1, 8)} - {*gone}))


def test_a_later_version_that_is_copied_in_at_once_is_the_newest(tmp_path):
    count_to(tmp_path / "whole", 3)
    shutil.copytree(tmp_path / "whole", tmp_path / "copy")
    count_to(tmp_path / "whole", 9)
    shutil.copytree(tmp_path / "whole/shards", tmp_path / "copy/shards", dirs_exist_ok=True)
    count_to(tmp_path / "copy", 4)
    os.link(tmp_path / "whole/versions/00000009.json", tmp_path / "copy/versions/00000009.json")
    assert_goes_on_from(tmp_path / "copy", 9)


def test_a_commit_does_not_trust_a_mount_whose_folders_keep_no_time(tmp_path, monkeypatch):
    def stat(path, real=os.stat, **options):
        return frozen if path == str(tmp_path / "versions") else real(path, **options)

    count_to(tmp_path, 1)
    os.utime(tmp_path / "versions", (1, 1))
    frozen = os.stat(tmp_path / "versions")
    monkeypatch.setattr(os, "stat", stat)
    count_to(tmp_path, 3)
    old = (hint := tmp_path / "versions" / numbering.HINT_NAME).read_bytes()
    count_to(tmp_path, 5)
    hint.write_bytes(old)
    (tmp_path / "versions/00000004.json").unlink()
    assert_goes_on_from(tmp_path, 5)


def test_a_commit_that_was_told_of_an_old_version_lands_after_the_newest(tmp_path, monkeypatch):
    count_to(tmp_path, 5)
    colsnap.clean(tmp_path, grace=0, keep=2)
    for told in (4, 2):
        monkeypatch.setattr(numbering, "newest_for_commit", lambda root, told=told: told)
        assert_goes_on_from(tmp_path, colsnap.open(tmp_path).version)


def test_a_link_in_the_place_of_the_hint_is_not_written_through(tmp_path):
    count_to(tmp_path / "ds", 1)
    (mine := tmp_path / "mine").write_text("mine")
    (tmp_path / "ds/versions" / numbering.HINT_NAME).symlink_to(mine)
    count_to(tmp_path / "ds", 4)
    assert mine.read_text() == "mine"


def test_a_bucket_with_pages_of_versions_takes_a_few_small_requests(bucket, monkeypatch):
    monkeypatch.setattr(numbering, "_PAGE", 4)
    count_to(root := locate(bucket.url, bucket.options), 11)
    numbering._last_seen.clear()
    bucket.requests.clear()
    assert len(colsnap.open(root)) == 11
    page, hint, rest, manifest, *lists = bucket.requests
    assert "list-type" in page and ".hint" in hint and "00000010" in rest and ".json" in manifest
    assert 1 <= len(lists) <= 3
    bucket.requests.clear()
    colsnap.write(root, [11], mode="append")
    assert all("start-after" in line for line in bucket.requests if "list-type" in line)


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def log_request(self, *_):
        self.server.asked += 1


def test_a_web_server_is_asked_from_the_hint_on(tmp_path):
    pytest.importorskip("obstore")
    handler = functools.partial(Handler, directory=tmp_path)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        root, server.asked = locate(f"http://127.0.0.1:{server.server_port}/ds"), 0
        count_to(tmp_path / "ds", 5)
        old = (hint := tmp_path / "ds/versions" / numbering.HINT_NAME).read_bytes()
        count_to(tmp_path / "ds", 70)
        fresh = hint.read_bytes()
        assert numbering.newest(root) == 70 and server.asked == 4
        for content in (old, b"", b"900"):
            hint.write_bytes(content)
            assert numbering.newest(root) == 70
        hint.write_bytes(fresh)
        for version in (2, 64, 69, 1):
            (tmp_path / f"ds/versions/{version:08d}.json").unlink()
            assert numbering.newest(root) == 70
