"""Which parts are taken to stay in the page cache."""

import itertools

import numpy as np
import pytest

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.read import residence, scanning
from colsnap.engine.read.residence import Residence, Way
from colsnap.engine.storage import allowance

PART, NOWHERE = ("x", True), np.zeros(0, np.int64)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Gives a residence for a share of 8 MiB in rows of a megabyte, with room for one row."""
    colsnap.write(tmp_path, [{"x": np.zeros(1 << 20, np.uint8)}] * 8)
    monkeypatch.setattr(allowance, "cache_room", lambda: 1 << 20)
    monkeypatch.setattr(residence, "_living", set())
    monkeypatch.setattr(residence, "perf_counter", itertools.count(1).__next__)
    residence._claims_at.cache_clear()

    def follow(share):
        (table,) = source_of(colsnap.open(tmp_path)).tables
        table.shards.advice.missed()
        found = Residence(table.shards, table.columns)
        found._share, found._on_trial = share, False
        found.note(NOWHERE, 8)
        return found

    return follow


def test_each_reader_of_the_same_data_is_judged_by_its_own_share(follow):
    whole, most, little = follow(1), follow(0.9), follow(0.05)
    assert PART in whole.tight
    assert PART in most.tight
    assert not little.tight


def test_one_batch_of_large_rows_tells_whether_they_are_cached(follow, monkeypatch):
    found, rows = follow(1), np.zeros(8, np.int64)
    monkeypatch.setattr(residence, "is_cached", lambda *_: True)
    assert found.way(PART, rows, rows) == Way.MAPPED
    monkeypatch.setattr(residence, "is_cached", lambda *_: False)
    assert found.way(PART, rows, rows) == Way.DIRECT


def test_a_part_that_seems_to_fit_is_fetched_once_it_faults_and_until_it_stays(follow, monkeypatch):
    found, rows = follow(0.05), np.zeros(8, np.int64)
    monkeypatch.setattr(residence, "major_faults", lambda: 1 << 40)
    for cached, way in ((False, Way.FETCHED), (True, Way.MAPPED)):
        monkeypatch.setattr(residence, "is_cached", lambda *_, cached=cached: cached)
        for _ in range(30):
            found.note(NOWHERE, 8)
            last = found.way(PART, rows, rows) if found.tight else Way.MAPPED
        assert last == way
    assert not found.tight


def test_a_block_of_narrow_columns_is_mapped_in_when_memory_is_short(tmp_path, monkeypatch):
    with colsnap.Writer(tmp_path) as writer:
        writer.write_batch({name: np.zeros(4096) for name in "abc"})
    loaded = []
    monkeypatch.setattr(allowance, "exceeds", lambda size: True)
    monkeypatch.setattr(scanning, "populate", lambda _, offset, size, huge: loaded.append(size))
    source = source_of(colsnap.open(tmp_path))
    for need in ("later", "now"):
        source.announce(np.arange(1024), need)
    assert loaded == [8192, 8] * 3  # each column's values, and their checksum
