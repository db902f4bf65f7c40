"""`shuffle="lanes"` over real files: what comes back, and how much of a bucket it fetches."""

import datetime
import os
import re
import threading
import time

import numpy as np
import pytest
import samples
from mock_bucket import refusal

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.read import scanning
from colsnap.engine.read.held import Held
from colsnap.engine.storage import allowance, eviction

COUNT, LANES = 24_000, 4  # of about 2 KB each, so a lane has a dozen blocks


def element(i):
    return {"id": i, "tokens": np.arange(i, i + 100 + i * 7919 % 800, dtype="i4")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("lanes") / "data"
    colsnap.write(path, map(element, range(COUNT)), shard_size=12 << 20)
    return path


@pytest.fixture
def machine(mock, folder, tmp_path):
    """Opens the dataset in the bucket, each time with a cache of its own."""
    mock.take(folder, "data/set")

    def open_(name="set", columns=None, **options):
        options = {"cache_dir": tmp_path / os.urandom(4).hex(), **mock.options, **options}
        return colsnap.open(f"s3://data/{name}", columns=columns, storage_options=options)

    return open_


def fetched(mock, name="set"):
    """The bytes that were asked for, over the size of the shards."""
    ranges = [re.findall("[0-9]+", one["Range"]) for one in mock.headers if one["Range"]]
    size = sum(len(data) for key, data in mock.objects.items() if key.startswith(f"data/{name}/"))
    return sum(int(last) + 1 - int(first) for first, last in ranges) / size


def steps_of(ds, size=32, **options):
    return ds.iterate(size, "lanes", lanes=LANES, uneven="allow", **options)


def ids(batches):
    found = []
    for batch in batches:
        found += batch["id"].tolist()
        assert [int(row[0]) for row in batch["tokens"]] == batch["id"].tolist()
    return found


@pytest.mark.parametrize("world_size", [2, 4])
def test_machines_together_fetch_each_byte_about_once(mock, machine, world_size):
    seen = []
    for rank in range(world_size):
        seen += ids(steps_of(machine(), rank=rank, world_size=world_size))
    assert sorted(seen) == list(range(COUNT))
    assert fetched(mock) < 1.1
    assert len(mock.requests) < 500


def test_a_small_cache_costs_little_more_and_keeps_to_its_size(mock, machine, tmp_path):
    limit, cache, most, seen = 10 << 20, tmp_path / "small", 0, []
    for batch in steps_of(machine(cache_dir=cache, cache_size=limit)):
        seen += ids([batch])
        most = max(most, sum(eviction.contents(cache).values()))
    assert sorted(seen) == list(range(COUNT))
    assert most <= limit
    assert fetched(mock) < 1.25


VIEWS = {
    "slice": lambda ds: ds.select(slice(3000, 20_000)),
    "filter": lambda ds: ds.select(np.flatnonzero(np.arange(COUNT) * 7 % 10 < 3)),
    "packs": lambda ds: ds.pack(2048),
    "windows": lambda ds: ds.windows("tokens", 1024),
    "concat": lambda ds: colsnap.concat([ds.select(slice(9000, None)), ds.select(slice(9000))]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_keep_to_their_lanes_too(mock, machine, folder, view):
    for rank in range(2):
        far, near = (
            steps_of(view(ds), rank=rank, world_size=2) for ds in (machine(), colsnap.open(folder))
        )
        for found, expected in zip(far, near, strict=True):
            assert samples.exact(found) == samples.exact(expected)
    assert fetched(mock) < 1.3
    assert len(mock.requests) < 600


def test_a_mix_keeps_to_its_lanes_and_resumes_on_other_ranks(mock, machine):
    def mixed(size, **options):
        ds = machine()
        parts = ds.select(slice(6000)), ds.select(slice(6000, None))
        return colsnap.mix(parts, [1, 3]).iterate(size, "lanes", lanes=LANES, **options)

    ranks = [mixed(48, rank=rank, world_size=2) for rank in range(2)]
    seen = [i for steps in ranks for i in ids(next(steps) for _ in range(125))]
    state = ranks[0].state_dict()
    for rank in range(3):
        steps = mixed(32, rank=rank, world_size=3)
        steps.load_state_dict(state)
        seen += ids(next(steps) for _ in range(125))
    assert sorted(seen) == list(range(COUNT))
    assert fetched(mock) < 2.2


def test_edited_rows_come_right_and_cost_little(mock, machine, tmp_path, folder):
    path = tmp_path / "edited"
    colsnap.write(path, colsnap.open(folder), shard_size=12 << 20)
    changed = np.arange(5, COUNT, 199)
    colsnap.update(path, changed, {"tokens": [np.array([i], "i4") for i in changed]})
    colsnap.delete(path, np.arange(0, COUNT, 50))
    mock.take(path, "data/edited")
    lengths = {}
    for batch in steps_of(machine("edited", cache_size=12 << 20)):
        lengths.update(zip(ids([batch]), map(len, batch["tokens"]), strict=True))
    kept = [i for i in range(COUNT) if i % 50]
    assert lengths == {i: 1 if i % 199 == 5 else len(element(i)["tokens"]) for i in kept}
    assert fetched(mock, "edited") < 1.25


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("cache_size", [1 << 30, 24 << 20])
def test_every_kind_of_column_comes_from_held_blocks(
    mock, machine, tmp_path, compression, cache_size
):
    elements = samples.every_kind(400) * 2
    near = colsnap.write(tmp_path / "kinds", elements, compression=compression, shard_size=8 << 20)
    mock.take(tmp_path / "kinds", "data/kinds")
    far = machine("kinds", cache_size=cache_size)
    steps = (ds.iterate(50, "lanes", lanes=2) for ds in (far, near))
    held = []
    for found, expected in zip(*steps, strict=True):
        assert samples.exact(found) == samples.exact(expected)
        held.append(bool(source_of(far).tables[0]._held))
    assert any(held)


def test_neither_chosen_nor_added_columns_change_the_order(tmp_path, folder):
    path = tmp_path / "wider"
    steps = steps_of(colsnap.write(path, colsnap.open(folder)))
    first, state, rest = ids([next(steps)]), steps.state_dict(), ids(steps)
    assert state["lanes"] == LANES
    narrow = steps_of(colsnap.open(path, columns=["id"]))
    assert [i for batch in narrow for i in batch["id"].tolist()] == first + rest

    colsnap.add_columns(path, {"more": np.zeros((COUNT, 3000), "u1")})
    resumed = steps_of(colsnap.open(path, columns=["id", "tokens"]))
    resumed.load_state_dict(state)
    assert ids(resumed) == rest


def test_damage_in_the_cache_is_mended_and_in_the_bucket_is_reported(mock, machine, tmp_path):
    cache = tmp_path / "spoiled"
    expected = ids(steps_of(machine(cache_dir=cache)))
    for path in eviction.contents(cache):
        with open(path, "r+b") as file:
            file.seek(1 << 20)
            file.write(b"\xff" * 8)
    assert ids(steps_of(machine(cache_dir=cache))) == expected

    name = next(name for name in mock.objects if name.endswith(".shard"))
    data = mock.objects[name]
    mock.objects[name] = data[: 1 << 20] + b"\xff" * 8 + data[(1 << 20) + 8 :]
    with pytest.raises(colsnap.CorruptError, match="'tokens'"):
        ids(steps_of(machine()))


def test_a_loaders_workers_share_one_download_and_resume_on_other_ranks(mock, machine):
    pytest.importorskip("torch")
    from colsnap.torch import Loader

    def loader(ds, **options):
        return Loader(ds, 32, shuffle="lanes", lanes=LANES, uneven="allow", **options)

    ds, seen = machine(), []
    with loader(ds, num_workers=2) as first:
        for batch in first:
            seen += batch["id"].tolist()
            if len(seen) >= COUNT // 3:
                state = first.state_dict()
                break
    for rank in range(2):
        with loader(ds, num_workers=2, rank=rank, world_size=2) as later:
            later.load_state_dict(state)
            seen += [i for batch in later for i in batch["id"].tolist()]
    assert sorted(seen) == list(range(COUNT))
    assert fetched(mock) < 1.1


def test_blocks_beyond_memory_are_held_a_round_at_a_time_and_then_let_go(folder, monkeypatch):
    expected = ids(steps_of(colsnap.open(folder)))
    retired = []
    monkeypatch.setattr(allowance, "cache_room", lambda: 20 << 20)
    monkeypatch.setattr(scanning, "retire", lambda _, sizes: retired.append(sizes.sum()))
    ds, seen, most = colsnap.open(folder), [], 0
    for batch in steps_of(ds):
        seen += ids([batch])
        most = max(most, len(source_of(ds).tables[0]._held._stretches))
    assert seen == expected
    assert LANES <= most <= 2 * LANES + 1
    assert 0.95 < sum(retired) / source_of(ds).nbytes < 1.15


@pytest.fixture
def held(monkeypatch):
    """How many rows each block has that is held."""
    found, add = [], Held.add
    monkeypatch.setattr(Held, "add", lambda *args: found.append(len(args[1])) or add(*args))
    return found


def test_a_block_is_held_once_though_a_read_has_fewer_rows_than_lanes(
    mock, machine, tmp_path, held
):
    colsnap.write(tmp_path / "large", np.zeros((512, 1 << 17), "u1"))
    mock.take(tmp_path / "large", "data/large")
    steps = machine("large", cache_size=80 << 20).iterate(4, "lanes", lanes=16)
    assert sum(map(len, steps)) == 512
    assert 0 < sum(held) <= 512


@pytest.mark.parametrize("room", [1 << 40, 1 << 26])
def test_a_filters_gaps_are_held_only_if_memory_has_room(machine, monkeypatch, held, room):
    monkeypatch.setattr(allowance, "cache_room", lambda: room)
    found = ids(steps_of(machine().select(slice(None, None, 8)), world_size=2))
    assert len(set(found)) == COUNT // 16
    assert bool(held) == (room > 1 << 30)


@pytest.mark.parametrize("view", [VIEWS["slice"], VIEWS["windows"]], ids=["rows", "windows"])
def test_a_failing_server_is_not_tried_for_each_block_in_turn(mock, machine, view):
    once = {"max_retries": 0, "backoff": {}, "retry_timeout": datetime.timedelta(seconds=9)}
    steps = view(machine(retry_config=once)).iterate(64, "lanes")
    mock.rule = lambda request: refusal(503, "SlowDown")
    with pytest.raises(colsnap.StorageError, match="503"):
        next(steps)
    mock.requests.clear()
    with pytest.raises(colsnap.StorageError, match="503"):
        next(steps)
    assert len(mock.requests) < 16
    mock.rule = lambda request: None
    assert len(list(steps)) > 50
    assert len(mock.requests) < 600


def test_the_small_shards_of_a_block_are_fetched_together(mock, machine, tmp_path):
    colsnap.write(tmp_path / "small", map(element, range(1000)), shard_size=100_000)
    mock.take(tmp_path / "small", "data/small")
    ds, counts = machine("small"), []
    under_way = set()

    def counted(request):
        under_way.add(own := threading.get_ident())
        time.sleep(0.05)
        counts.append(len(under_way))
        under_way.remove(own)

    mock.rule = counted
    next(ds.iterate(8, "lanes", lanes=1))
    assert max(counts) > 4
