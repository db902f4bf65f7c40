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

import pytest
from disks import FAULTS, FailingDisk, ForgetfulDisk

import colsnap
from colsnap.dataset import source_of

SCALE = int(os.environ.get("COLSNAP_PROOF_SCALE", "1"))


def elements(start, stop):
    return [{"id": i, "name": f"n{i}"} for i in range(start, stop)]


def content(path):
    """The elements, with every version that is listed checked whole. None if there are none."""
    try:
        listed = colsnap.versions(path)
    except colsnap.NotFoundError:
        return None
    for entry in listed:
        colsnap.open(path, version=entry.version).verify()
    return list(colsnap.open(path))


def prepare(path):
    """Small shards, an overwritten version, and what a dead writer left."""
    colsnap.write(path, elements(50, 52))
    colsnap.write(path, elements(0, 4), mode="overwrite", shard_size=40)
    (path / "shards" / f"{'d' * 20}-0.shard").write_bytes(b"half a shard")


OLD = elements(0, 4)
OPERATIONS = {
    "create": (lambda path: colsnap.write(path, OLD, shard_size=40), OLD),
    "append": (
        lambda path: colsnap.write(path, elements(4, 8), mode="append", shard_size=40),
        elements(0, 8),
    ),
    "overwrite": (
        lambda path: colsnap.write(path, elements(7, 9), mode="overwrite"),
        elements(7, 9),
    ),
    "add_columns": (
        lambda path: colsnap.add_columns(path, lambda row: {"twice": 2 * row["id"]}),
        [{**row, "twice": 2 * row["id"]} for row in OLD],
    ),
    "compact": (colsnap.compact, OLD),
    "clean": (lambda path: colsnap.clean(path, grace=0), OLD),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_power_cut_leaves_the_old_version_or_the_new(
    tmp_path, monkeypatch, record_property, name
):
    (operation, new), old = OPERATIONS[name], None if name == "create" else OLD
    (live := tmp_path / "live").mkdir()
    if old:
        prepare(live / "sets" / "data")
    disk = ForgetfulDisk(live)
    with monkeypatch.context() as patch:
        disk.install(patch)
        operation(live / "sets" / "data")
    last, rng = colsnap.open(live / "sets" / "data").version, random.Random(0)
    luck = [lambda: False, lambda: True, *[lambda: rng.random() < 0.7] * 4 * SCALE]
    for moment, survives in itertools.product(disk.moments, luck):
        disk.restore(moment, after := tmp_path / "after", survives)
        path = after / "sets" / "data"
        assert (found := content(path)) in (old, new)
        if moment is disk.moments[-1]:  # the call has returned
            assert found == new and colsnap.open(path).version == last
        shutil.rmtree(after)
    disk.release()
    assert len(disk.moments) > 5
    record_property("cases", len(disk.moments) * len(luck))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_failed_operation_is_heard_of_and_a_retry_duplicates_nothing(
    tmp_path, monkeypatch, record_property, name
):
    (operation, new), old = OPERATIONS[name], None if name == "create" else OLD
    (start := tmp_path / "start").mkdir()
    if old:
        prepare(start / "data")
    cases = 0
    for code, after in FAULTS:
        for number in itertools.count():
            path = shutil.copytree(start, tmp_path / f"{code}-{after}-{number}") / "data"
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
            assert content(path) == new
    assert cases > 30
    record_property("cases", cases)


APPENDER = """
import colsnap, sys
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
    for _ in range(10 * SCALE):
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
