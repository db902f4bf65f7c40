"""Power cuts, failing disks and killed processes, at every step of every operation.

COLSNAP_PROOF_SCALE=20 makes the seeded parts twenty times longer.
"""

import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from crowding import read_directly
from disks import FAULTS, FailingDisk, ForgetfulDisk
from histories import CASES, content, start, upload

import colsnap
from bench import s3
from colsnap.dataset import source_of
from colsnap.engine.catalog import tags
from colsnap.engine.storage import client, locate

SCALE = int(os.environ.get("COLSNAP_PROOF_SCALE", "1"))


@pytest.mark.slow(unless="inline|edited")
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_power_cut_leaves_the_old_version_or_the_new(
    tmp_path, monkeypatch, record_property, kind, name
):
    (live := tmp_path / "live").mkdir()
    operation, old, new = start(live / "sets" / "data", kind, name, monkeypatch)
    disk = ForgetfulDisk(live)
    with monkeypatch.context() as patch:
        disk.install(patch)
        operation(live / "sets" / "data")
    tagged = tags.read_all(locate(live / "sets" / "data"))
    last, rng = colsnap.open(live / "sets" / "data").version, random.Random(0)
    luck = [lambda: False, lambda: True, *[lambda: rng.random() < 0.7] * 4 * SCALE]
    read_directly(monkeypatch)
    for moment, survives in itertools.product(disk.moments, luck):
        disk.restore(moment, after := tmp_path / "after", survives)
        path = after / "sets" / "data"
        found = content(path)
        assert found in (old, new)
        if found:  # a gather, unlike a pass in order, skips the page cache
            assert colsnap.open(path).__getitems__(range(len(found))[::-1]) == found[::-1]
        if moment is disk.moments[-1]:  # the call has returned
            assert found == new and colsnap.open(path).version == last
            assert tags.read_all(locate(path)) == tagged
        shutil.rmtree(after)
    disk.release()
    assert len(disk.moments) > (1 if name == "untag" else 5)
    record_property("cases", len(disk.moments) * len(luck))


@pytest.mark.slow(unless="inline|edited-update")
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_failed_operation_is_heard_of_and_a_retry_duplicates_nothing(
    tmp_path, monkeypatch, record_property, kind, name
):
    (first := tmp_path / "start").mkdir()
    operation, old, new = start(first / "data", kind, name, monkeypatch)
    cases, tagged = 0, tags_after(operation, first, tmp_path / "trial")
    for code, after in FAULTS:
        for number in itertools.count():
            path = shutil.copytree(first, tmp_path / f"{code}-{after}-{number}") / "data"
            disk, error = FailingDisk(number, code, after), None
            with monkeypatch.context() as patch:
                disk.install(patch)
                try:
                    operation(path)
                except colsnap.Error as caught:
                    error = caught
            if not disk.failed:
                break
            cases += 1
            made_room = name == "clean" and code == errno.ENOSPC
            assert error or made_room or disk.failed not in ("fsync", "writev")
            if isinstance(error, colsnap.CommitUnknownError):
                assert content(path) == new
            elif error:
                assert os.strerror(code) in str(error) and content(path) == old
                operation(path)
            assert content(path) == new and tags.read_all(locate(path)) == tagged
    assert cases > (2 if name == "untag" else 10)
    record_property("cases", cases)


def tags_after(operation, start, trial):
    """The tags once an operation has run, undisturbed, on a copy of its dataset."""
    operation(path := shutil.copytree(start, trial) / "data")
    return tags.read_all(locate(path))


class FailingBucket:
    """Fails one write or deletion, before or after it takes effect, and perhaps all after."""

    def __init__(self, number, after, dies):
        self.left, self.after, self.dies = number, after, dies

    def request(self, base, options, verb, *args):
        changes = verb in ("put", "create", "delete")
        if self.left < 0 and self.dies:
            raise colsnap.StorageError("the network is gone")
        if not changes or self.left < 0:
            return self.send(base, options, verb, *args)
        self.left -= 1
        if self.left >= 0 or self.after:
            self.send(base, options, verb, *args)
        if self.left < 0:
            raise colsnap.StorageError("the network is gone")
        return None

    def send(self, *request):
        return client._processes[-1].client().request(*request)


@pytest.mark.slow(unless="append|update")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *[("lists", name) for name in ("create", "overwrite", "compact")],
        *[("mixed", name) for name in ("add_columns", "clean")],
        *[("format 1", name) for name in ("append", "delete")],
        *[case for case in CASES if case[0] == "edited" and case[1] != "add_columns"],
    ],
)
def test_in_a_bucket_any_request_may_fail_or_be_the_last(
    tmp_path, s3_port, bucket, monkeypatch, record_property, kind, name
):
    (first := tmp_path / "start").mkdir()
    operation, old, new = start(first / "data", kind, name, monkeypatch)
    cases, tagged = 0, tags_after(operation, first, tmp_path / "trial")
    for after, dies in [(False, True), (True, True), (True, False)]:
        for number in itertools.count():
            root = locate(f"{bucket.url}/{after}-{dies}-{number}", s3.options(s3_port))
            upload(first / "data", root)
            failing, error = FailingBucket(number, after, dies), None
            with monkeypatch.context() as patch:
                patch.setattr(client, "request", failing.request)
                try:
                    operation(root)
                except colsnap.Error as caught:
                    error = caught
            if failing.left >= 0:
                break
            cases += 1
            found = content(root)
            if isinstance(error, colsnap.CommitUnknownError):
                assert found in (old, new)
            else:
                assert found == (old if error else new)
            if found != new or (error and tags.read_all(root) != tagged):
                operation(root)
            assert tags.read_all(root) == tagged
            for tag in tagged:
                colsnap.untag(root, tag)
            colsnap.clean(root, grace=0)
            manifest = source_of(ds := colsnap.open(root)).manifest
            lists = {section.name for section in manifest.sections}
            assert len((root / "shards").names()) == len(manifest.shard_names | lists)
            assert list(ds) == new
    assert cases >= 3
    record_property("cases", cases)


APPENDER = """
import colsnap, sys
from colsnap.engine.catalog import lists, numbering
lists.INLINE = numbering.HINTED = 3
path, who, commits = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with colsnap.Writer(path, mode="append", shard_size=200) as writer:
    start = len(writer) if who < 0 else 0
    for n in range(start, start + 20 * commits):
        writer.write((who, n))
        if n % 20 == 19:
            writer.commit()
            print(n + 1, flush=True)
"""


def appender(path, who, commits):
    command = [sys.executable, "-c", APPENDER, path, str(who), str(commits)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_writers_killed_at_random_lose_no_commit_and_readers_never_notice(tmp_path):
    rng = random.Random(0)
    for round in range(10 * SCALE):
        if round % 10 == 9:  # or each read gives the writer time to make the next one longer
            colsnap.compact(tmp_path)
        with appender(tmp_path, -1, 10**6) as child:
            reported = [child.stdout.readline()]
            deadline = time.monotonic() + rng.random() * 0.03
            while time.monotonic() < deadline:
                ds = colsnap.open(tmp_path)
                assert ds[:][1].tolist() == list(range(len(ds)))
            child.kill()
            reported += child.stdout.read().split()
        ds = colsnap.open(tmp_path)
        assert len(ds) >= int(reported[-1]) and ds[:][1].tolist() == list(range(len(ds)))
    colsnap.clean(tmp_path, grace=0)
    colsnap.open(tmp_path).verify()
    manifest = source_of(ds).manifest
    assert len(os.listdir(tmp_path / "shards")) == len(manifest.shard_names) + len(
        manifest.sections
    )


def test_eight_appenders_all_land_beside_compaction_and_cleaning(tmp_path):
    colsnap.write(tmp_path, [], spec=(int, int))
    children = [appender(tmp_path, who, 5 * SCALE) for who in range(8)]
    while any(child.poll() is None for child in children):
        colsnap.compact(tmp_path)
        colsnap.clean(tmp_path, grace=0)
    assert [child.communicate() and child.returncode for child in children] == [0] * 8
    who, numbers = colsnap.open(tmp_path)[:]
    for one in range(8):
        assert numbers[who == one].tolist() == list(range(100 * SCALE))


@pytest.mark.slow(unless="disk")
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_racing_editors_hit_only_their_own_elements_beside_upkeep(request, tmp_path, place):
    path = request.getfixturevalue("bucket").url if place == "bucket" else tmp_path / "data"
    rounds = (6 if place == "disk" else 2) * SCALE
    colsnap.write(path, [{"id": n, "note": ""} for n in range(8 * rounds)], shard_size=100)

    def until_it_lands(edit):
        # A reader may find its version cleaned away. A commit may then be in doubt, in a bucket.
        while True:
            with suppress(colsnap.ConflictError, colsnap.NotFoundError, colsnap.CommitUnknownError):
                return edit(colsnap.open(path))

    def edit(who):
        for own in range(8 * rounds)[who::4][::2]:
            until_it_lands(lambda ds, n=own: colsnap.delete(ds, ds.find("id", n)))
            until_it_lands(
                lambda ds, n=own + 4: colsnap.update(ds, ds.find("id", n), {"note": [str(n)]})
            )

    with ThreadPoolExecutor(4) as pool:
        editors = [pool.submit(edit, who) for who in range(4)]
        while not all(editor.done() for editor in editors):
            with suppress(colsnap.ConflictError):
                colsnap.compact(path)
            colsnap.clean(path, grace=0)
    assert [editor.result() for editor in editors] == [None] * 4
    kept = [n for n in range(8 * rounds) if n % 8 >= 4]
    assert content(path) == [{"id": n, "note": str(n)} for n in kept]
