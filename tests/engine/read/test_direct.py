"""Reads that skip the page cache give what all others give, whatever goes wrong with them."""

import errno
import os
import shutil
import sys
import threading

import histories
import numpy as np
import pytest
from crowding import read_directly
from hypothesis import given, settings
from hypothesis import strategies as st
from mishaps import may_fork
from samples import every_kind, exact

import colsnap
from colsnap.engine.read import table
from colsnap.engine.storage import Location, aio
from colsnap.engine.storage.transfers import Transfer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reads directly")

WAYS = {
    "values": lambda name, is_values: is_values,
    "all": lambda name, is_values: True,
    "some": lambda name, is_values: len(name) % 2 == is_values,
}


@pytest.fixture
def documents(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"id": i, "tokens": rng.integers(0, 999, i % 700, np.int32)} for i in range(3000)]
    return colsnap.write(tmp_path / "d", rows, shard_size=100_000), tmp_path / "d"


def epoch(ds, size=64, **options):
    return exact(list(ds.iterate(size, shuffle=True, **options)))


@pytest.fixture
def no_plain_reads(monkeypatch):
    monkeypatch.setattr(Transfer, "_read_plainly", lambda *_: pytest.fail("a read fell back"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("mmap", "compression"), [(True, None), (True, "zstd"), (False, None)])
def test_every_kind_of_column(tmp_path, monkeypatch, no_plain_reads, way, mmap, compression):
    ds = colsnap.write(tmp_path, every_kind(40), shard_size=300_000, compression=compression)
    picks = np.random.default_rng(0).integers(0, 40, 70)
    expected = exact(ds[picks]), epoch(ds, 7)
    submitted = read_directly(monkeypatch, WAYS[way])
    for copy in (True, False):
        again = colsnap.open(tmp_path, mmap=mmap, copy=copy)
        batch = again[picks]
        assert epoch(again, 7) == expected[1]
        assert exact(batch) == expected[0]  # though its buffer has served again since
    assert submitted


@pytest.mark.parametrize("mmap", [True, False])
def test_views_and_mixes(documents, tmp_path, monkeypatch, no_plain_reads, mmap):
    _, path = documents
    shutil.copytree(path, tmp_path / "twin")

    def views():
        one, two = colsnap.open(path, mmap=mmap), colsnap.open(tmp_path / "twin", mmap=mmap)
        yield one.select(np.arange(0, 3000, 3))
        yield colsnap.concat([one.select(slice(500)), two])
        yield one.windows("tokens", 500)
        yield one.windows("tokens", 50, cross=False)
        yield one.pack(300)
        yield colsnap.mix([one.windows("tokens", 99), two.windows("tokens", 99)], [1, 3])

    def read(view):
        steps = view.iterate(64, shuffle=True)
        return [exact(next(steps)) for _ in range(12)]

    expected = list(map(read, views()))
    submitted = read_directly(monkeypatch)
    for view, right in zip(views(), expected, strict=True):
        submitted.clear()
        assert read(view) == right
        assert submitted


def test_format_1_shards_beside_new_ones(tmp_path, monkeypatch, no_plain_reads):
    shutil.copytree(histories.RELEASED / "format-1" / "small", tmp_path, dirs_exist_ok=True)
    expected = epoch(colsnap.write(tmp_path, histories.elements(4, 9), mode="append"), 2)
    submitted = read_directly(monkeypatch, WAYS["all"])
    assert epoch(colsnap.open(tmp_path), 2) == expected and submitted


def test_the_next_batch_is_in_flight_and_each_is_read_once(documents, monkeypatch):
    submitted = read_directly(monkeypatch)
    monkeypatch.setattr("colsnap.views.stream._READ_BYTES", 1)
    begun, begin = [], table.Table._begin
    monkeypatch.setattr(table.Table, "_begin", lambda *a, **k: begun.append(1) or begin(*a, **k))
    steps = colsnap.open(documents[1]).iterate(100, shuffle=True)
    next(steps), next(steps)
    assert len(begun) == 3
    assert sum(1 for _ in steps) == 28 and len(begun) == 30 and max(submitted) > 20


def test_a_large_batch_is_fetched_a_bounded_step_at_a_time(documents, monkeypatch):
    ds, path = documents
    picks = np.random.default_rng(0).permutation(3000)
    expected = exact(ds[picks])
    read_directly(monkeypatch)
    monkeypatch.setattr(table, "_MAX_STEP_BYTES", 1 << 20)
    sizes, buffer = [], aio.Queue.buffer
    monkeypatch.setattr(aio.Queue, "buffer", lambda q, size: sizes.append(size) or buffer(q, size))
    assert exact(colsnap.open(path)[picks]) == expected
    assert len(sizes) > 40 and max(sizes) < 1 << 21


def _failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def _refuse_the_flag(monkeypatch):
    plain = os.open
    refused = _failing(errno.EINVAL)
    monkeypatch.setattr(
        os,
        "open",
        lambda path, flags, *a: (refused if flags & os.O_DIRECT else plain)(path, flags, *a),
    )


def _misalign(monkeypatch):
    monkeypatch.setattr("colsnap.engine.storage.transfers._SECTOR", 8)


REFUSALS = {
    "file system": _refuse_the_flag,
    "kernel": lambda monkeypatch: monkeypatch.setattr(aio, "_NUMBERS", None),
    "sandbox": lambda monkeypatch: monkeypatch.setattr(aio, "_call", _failing(errno.EPERM)),
    "disk": _misalign,
    "reaping": lambda monkeypatch: monkeypatch.setattr(aio.Queue, "reap", _failing(errno.EPERM)),
}


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("refuser", REFUSALS)
def test_where_it_is_refused_the_page_cache_serves(documents, monkeypatch, refuser, mmap):
    ds, path = documents
    expected = epoch(ds)
    read_directly(monkeypatch)
    REFUSALS[refuser](monkeypatch)
    assert epoch(colsnap.open(path, mmap=mmap)) == expected


def test_a_mapping_goes_on_serving_a_deleted_file(documents, monkeypatch):
    ds, path = documents
    expected = epoch(ds)
    read_directly(monkeypatch)
    again = colsnap.open(path)
    assert epoch(again) == expected
    shutil.rmtree(path)
    assert epoch(again) == expected


@pytest.mark.parametrize("mmap", [True, False])
def test_damage_comes_at_its_own_step_and_is_found_every_time(documents, monkeypatch, mmap):
    _, path = documents
    read_directly(monkeypatch)
    again = colsnap.open(path, mmap=mmap)
    epoch(again, 8)
    file = sorted(path.glob("shards/*.shard"))[3]
    with file.open("r+b") as shard:
        shard.seek(50_000)
        shard.write(b"\xff" * 8)
    steps, found = again.iterate(8, shuffle=True), []
    with pytest.raises(colsnap.CorruptError, match=f"{file.name}.*values of column 'tokens'"):
        found.extend(map(exact, steps))
    assert steps.position == 8 * len(found) > 0
    with pytest.raises(colsnap.CorruptError):
        next(steps)


def test_a_file_cut_short_is_named(documents, monkeypatch):
    read_directly(monkeypatch)
    ds = colsnap.open(documents[1], mmap=False)
    epoch(ds)
    os.truncate(sorted(documents[1].glob("shards/*.shard"))[3], 20_000)
    with pytest.raises(colsnap.CorruptError, match="cut short"):
        epoch(ds)


@may_fork
def test_a_child_takes_over_an_iterator_with_a_read_in_flight(documents, monkeypatch):
    ds, path = documents
    expected = epoch(ds)
    read_directly(monkeypatch)
    monkeypatch.setattr("colsnap.views.stream._READ_BYTES", 1)
    steps = colsnap.open(path).iterate(64, shuffle=True)
    first = [next(steps) for _ in range(3)]
    if not (child := os.fork()):
        os._exit(exact([*first, *steps]) != expected)
    assert exact([*first, *steps]) == expected
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("call", range(1, 9))
def test_a_ctrl_c_just_after_a_call_to_the_kernel_loses_nothing(documents, monkeypatch, call):
    ds, path = documents
    expected = epoch(ds)
    read_directly(monkeypatch)
    calls, plain = iter(range(1, 10**9)), aio._call

    def interrupted(*arguments):
        result = plain(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(aio, "_call", interrupted)
    steps, found = colsnap.open(path).iterate(64, shuffle=True), []
    with pytest.raises(KeyboardInterrupt):
        found.extend(steps)
    assert exact([*found, *steps]) == expected


def test_threads_share_a_dataset_and_few_queues(documents, monkeypatch):
    ds, path = documents
    expected = [epoch(ds, seed=seed) for seed in range(4)]
    read_directly(monkeypatch)
    shared, found = colsnap.open(path), {}
    before = sum(map(len, aio._pools.values()))
    threads = [
        threading.Thread(target=lambda seed=seed: found.update({seed: epoch(shared, seed=seed)}))
        for seed in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [found[seed] for seed in range(4)] == expected
    assert sum(map(len, aio._pools.values())) <= before + 40


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    contents = [rng.bytes(30_011) for _ in range(70)]
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)
    return lambda number: Location(str(folder / str(number))), contents


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([1, 5, 33, 3000]), st.floats(0, 1), st.booleans())
def test_a_transfer_gives_any_ranges(noise, seed, count, share, cold):
    (file, contents), rng = noise, np.random.default_rng(seed)
    numbers, offsets = rng.integers(0, 70, count), rng.integers(0, 30_011, count)
    sizes = np.minimum(rng.integers(1, 9000, count), 30_011 - offsets)
    transfer = Transfer(file, numbers, offsets, sizes, int(share * count), cold)
    transfer.wait()
    assert not transfer.refused
    for number, offset, size, place in zip(numbers, offsets, sizes, transfer.places, strict=True):
        assert transfer.buffer[place : place + size].tobytes() == contents[number][offset:][:size]


@may_fork
def test_a_loaders_workers_read_for_themselves(documents, monkeypatch):
    pytest.importorskip("torch")
    from colsnap.torch import Loader

    ds, path = documents
    expected = [np.concatenate(batch["tokens"]).tolist() for batch in ds.iterate(64, shuffle=True)]
    submitted = read_directly(monkeypatch)

    def joined(batch):
        return np.concatenate(batch["tokens"]).tolist(), len(submitted)

    options = {"num_workers": 2, "multiprocessing_context": "fork", "transform": joined}
    with Loader(colsnap.open(path), 64, shuffle=True, **options) as loader:
        found, calls = zip(*loader, strict=True)
    assert list(found) == expected and min(calls) > 0 and not submitted
