"""Iterators over real files: order, resume, threads, padding and splits."""

import gc
import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import numpy as np
import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st
from mishaps import prefetching, signalled
from samples import every_kind, exact, unbatch

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.read.source import Source

ORDERS = [False, True, "blocks"]


class Numbers(Source):
    """Element `i` is `i`, for any count. It records what is read and announced."""

    def __init__(self, count, row_bytes=8, cold=False):
        super().__init__(colsnap.Column("int64"), count, f"numbers {count}", count * row_bytes)
        self.cold, self.log = cold, []
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()

    def take(self, indices, copy):
        self.entered.set()
        assert self.gate.wait(30)
        self.log.append(("take", indices.tolist()))
        return [indices.copy()]

    def announce(self, indices, need):
        self.log.append(("wait" if need == "now" else "announce", indices.tolist()))

    def is_cold(self):
        return self.cold

    def origins(self):
        return []


def numbers(count, **options):
    return colsnap.Dataset(Numbers(count, **options))


def flat(batches):
    return [int(number) for batch in batches for number in np.ravel(batch)]


@pytest.fixture(scope="module")
def fifty(tmp_path_factory):
    path = tmp_path_factory.mktemp("iterate") / "fifty"
    colsnap.write(path, range(50), shard_size=128)
    return path


@pytest.mark.parametrize("shuffle", ORDERS)
def test_iterating_gives_what_indexing_gives_for_every_kind(tmp_path, shuffle):
    ds = colsnap.write(tmp_path / "d", every_kind(40), shard_size=300_000)
    expected = [exact(ds[i]) for i in flat(numbers(40).iterate(shuffle=bool(shuffle)))]
    found = [exact(element) for element in ds.iterate(shuffle=shuffle)]
    assert sorted(map(repr, found)) == sorted(map(repr, expected))
    assert shuffle == "blocks" or found == expected
    batches = ds.iterate(3, shuffle)
    assert [exact(row) for batch in batches for row in unbatch(ds.spec, batch)] == found


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("shuffle", ORDERS)
def test_a_pass_stopped_at_any_position_goes_on_in_a_new_reader(fifty, shuffle, prefetch):
    options = {"shuffle": shuffle, "seed": 3, "epochs": 2, "prefetch": prefetch}
    unbroken = flat(colsnap.open(fifty).iterate(**options))
    assert sorted(unbroken[:50]) == sorted(unbroken[50:]) == list(range(50))
    assert (unbroken[:50] != unbroken[50:]) == bool(shuffle)
    first = colsnap.open(fifty).iterate(**options)
    for done in range(101):  # 50 is just after an epoch's last row
        resumed = colsnap.open(fifty).iterate(7, **options)
        resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert flat(resumed) == unbroken[done:]
        next(first, None)


@given(st.integers(1, 3000), st.sampled_from(ORDERS), st.data())
def test_any_history_of_ranks_and_batch_sizes_follows_one_order(count, shuffle, data):
    ds, seen = numbers(count, row_bytes=200_000), []
    state = ds.iterate(shuffle=shuffle).state_dict()
    for steps in (*data.draw(st.lists(st.integers(0, 20), max_size=3)), None):
        size, world = data.draw(st.integers(1, 70)), data.draw(st.integers(1, 4))
        ranks = [
            ds.iterate(size, shuffle, rank=rank, world_size=world, uneven="allow")
            for rank in range(world)
        ]
        for rank in ranks:
            rank.load_state_dict(state)
        while steps != 0 and (step := flat(next(rank, []) for rank in ranks)):
            seen += step
            steps = steps and steps - 1
        state = ranks[0].state_dict()
    assert seen == flat(ds.iterate(count, shuffle))


def test_98_rows_over_4_ranks_in_batches_of_8():
    ranks = [list(numbers(98).iterate(8, True, rank=rank, world_size=4)) for rank in range(4)]
    assert [list(map(len, batches)) for batches in ranks] == [
        [8, 8, 5, 5],
        *[[8, 8, 4, 4]] * 3,
    ]
    assert sorted(flat(batch for batches in ranks for batch in batches)) == list(range(98))


@pytest.mark.parametrize("rank", range(8))
def test_8_ranks_with_3_rows_left_all_do_the_same(rank):
    def restored(**options):
        steps = numbers(99).iterate(4, rank=rank, world_size=8, epochs=2, **options)
        steps.load_state_dict(numbers(99).iterate(start=96).state_dict())
        return steps

    with pytest.raises(colsnap.UsageError, match=r"8 ranks .* the 3 elements left"):
        next(restored())
    assert next(restored(uneven="drop")).tolist() == list(range(4 * rank, 4 * rank + 4))
    assert next(restored(uneven="repeat")).tolist() == [(96 + rank) % 99]


@pytest.mark.parametrize("shuffle", ORDERS)
def test_restoring_near_the_end_of_ten_billion_reads_no_skipped_row(shuffle):
    ds = numbers(10**10)
    resumed = ds.iterate(8, shuffle, epochs=None)
    resumed.load_state_dict(ds.iterate(8, shuffle, epoch=9).skip(10**10 - 20).state_dict())
    assert source_of(ds).log == []
    batches = [batch.tolist() for batch in islice(resumed, 3)]
    assert [picks for verb, picks in source_of(ds).log if verb == "take"] == batches
    assert list(map(len, batches)) == [8, 8, 4] and resumed.epoch == 10


def test_start_and_skip_count_elements_over_all_ranks():
    steps = numbers(100).iterate(2, start=10, rank=1, world_size=3)
    assert next(steps).tolist() == [12, 13]
    assert next(steps.skip(5)).tolist() == [23, 24]
    assert next(steps.skip_steps(2)).tolist() == [41, 42]
    assert list(steps.skip(10**30)) == [] and steps.position == 100
    assert list(numbers(0).iterate(4, True)) == list(numbers(0)) == []


def test_a_state_fits_only_the_same_data_in_the_same_order(fifty, tmp_path):
    ds = colsnap.open(fifty)
    state = ds.iterate(shuffle=True, seed=1, start=5).state_dict()
    other = colsnap.write(tmp_path / "other", range(1, 51), shard_size=128)
    for steps, cause in (
        (other.iterate(shuffle=True, seed=1), "other data"),
        (ds.select(slice(None, None, -1)).iterate(shuffle=True, seed=1), "other data"),
        (ds.iterate(shuffle=True, seed=2), "its seed is 1, and here it is 2"),
        (ds.iterate(shuffle="blocks", seed=1), "its shuffle is True"),
        (ds.iterate(), "another order"),
    ):
        with pytest.raises(colsnap.UsageError, match=cause):
            steps.load_state_dict(state)
    moved = colsnap.open(shutil.copytree(fifty, tmp_path / "moved")).iterate(shuffle=True, seed=1)
    for broken in (None, {}, state | {"position": -1}, state | {"position": "5"}):
        with pytest.raises(colsnap.UsageError, match="state"):
            moved.load_state_dict(broken)
    mixed = colsnap.mix([ds, other], [1, 1]).iterate().state_dict()
    with pytest.raises(colsnap.UsageError, match="its mix is"):
        colsnap.concat([ds, other]).iterate().load_state_dict(mixed)
    with pytest.raises(colsnap.UsageError, match="epoch 3, past the end"):
        moved.load_state_dict(state | {"position": 170})
    moved.load_state_dict(state)
    assert len(list(moved)) == 45


@pytest.mark.parametrize(
    "options",
    [
        *({"batch_size": 0}, {"batch_size": 2.0}, {"batch_size": True}, {"shuffle": "yes"}),
        *({"shuffle": 7}, {"seed": None}, {"epoch": -1}, {"epochs": -1}, {"start": -1}),
        *({"rank": 1}, {"world_size": 0}, {"uneven": "pad"}, {"prefetch": -1}, {"pad_multiple": 8}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(colsnap.UsageError, match=next(iter(options))):
        numbers(10).iterate(**options)


def test_endless_epochs_without_a_step_do_not_spin():
    with pytest.raises(colsnap.UsageError, match="too few"):
        next(numbers(3).iterate(4, epochs=None, drop_last=True))
    assert list(numbers(3).iterate(epochs=None, rank=3, world_size=4, uneven="allow")) == []


@pytest.mark.parametrize("prefetch", [0, 4])
def test_threads_share_an_iterator(prefetch):
    steps = numbers(20_000).iterate(3, True, prefetch=prefetch)

    def pull(_):
        seen = []
        for count, batch in enumerate(steps):
            seen += batch.tolist()
            if count % 200 == 0:
                assert steps.skip(0).state_dict()["position"] >= len(seen)
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert sorted(flat(pool.map(pull, range(4)))) == list(range(20_000))
    assert steps.stats[:2] == (20_000, 160_000) and steps.stats.wait_seconds > 0


def test_close_wakes_a_waiting_caller_and_ends_the_thread():
    ds = numbers(100)
    source_of(ds).gate.clear()
    steps = ds.iterate(4, prefetch=2)
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(next, steps)
        assert source_of(ds).entered.wait(30) and steps.state_dict()["position"] == 0
        threads, closing = prefetching(), pool.submit(steps.close)
        with pytest.raises(colsnap.UsageError, match="closed"):
            waiting.result(30)  # while the read is still stuck
        source_of(ds).gate.set()
        closing.result(30)
    assert not any(thread.is_alive() for thread in threads) and steps.position == 0


def test_a_ctrl_c_while_waiting_for_another_threads_step_takes_no_step():
    ds = numbers(100)
    source_of(ds).gate.clear()
    steps = ds.iterate(4)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, steps)
        assert source_of(ds).entered.wait(30) and signalled(steps.__next__, 0.01)
        source_of(ds).gate.set()
        assert flat([first.result(30), *steps]) == list(range(100))


def test_prefetching_is_bounded_and_ends_with_a_dropped_iterator():
    ds = numbers(10**6, row_bytes=10**6)
    steps = ds.iterate(4, prefetch=3)
    next(steps)
    threads = prefetching()
    del steps
    gc.collect()
    for thread in threads:
        thread.join(30)
    assert threads and not prefetching() and len(source_of(ds).log) <= 4


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_iterator_that_outlives_the_modules_ends_quietly(fifty, prefetch):
    script = (
        "import colsnap, gc, os, sys; "
        f"os.kept = steps = colsnap.open(sys.argv[1]).iterate(2, prefetch={prefetch}); "
        "next(steps); gc.freeze()"
    )
    done = subprocess.run([sys.executable, "-c", script, fifty], capture_output=True, check=True)
    assert not done.stderr


def _send_rest(steps, pipe):
    pipe.send(flat(steps))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_iterator_goes_on_after_a_pickle_and_after_a_fork(fifty):
    with colsnap.open(fifty) as ds:
        steps = ds.iterate(2, True, epochs=9, prefetch=1)
    next(steps)
    copy = pickle.loads(pickle.dumps(steps))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_send_rest, args=(steps, theirs))
    child.start()
    assert ours.poll(30) and ours.recv() == flat(copy) == flat(steps)
    child.join()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_damage_stops_an_iterator_at_the_batch_that_has_it(tmp_path, prefetch):
    colsnap.write(tmp_path / "d", (np.full(16_384, i, "u1") for i in range(40)))
    (shard,) = (tmp_path / "d/shards").iterdir()
    data = bytearray(shard.read_bytes())
    data[data.index(bytes([21]) * 100)] ^= 1
    shard.chmod(0o644)
    shard.write_bytes(data)
    steps = colsnap.open(tmp_path / "d").iterate(2, prefetch=prefetch)
    assert len(list(islice(steps, 10))) == 10
    for _ in range(2):
        with pytest.raises(colsnap.CorruptError):
            next(steps)
    assert next(steps.skip(2))[:, 0].tolist() == [22, 23]


def test_a_cold_source_hears_of_each_batch_before_the_last_is_read():
    warm, cold = (numbers(100, row_bytes=10**6, cold=cold) for cold in (False, True))
    assert flat(warm.iterate(10, True)) == flat(cold.iterate(10, True))
    assert {kind for kind, _ in source_of(warm).log} == {"take"}
    batches, log = [indices for _, indices in source_of(warm).log], source_of(cold).log
    for before, batch in pairwise(batches[1:]):
        assert log.index(("announce", batch)) < log.index(("take", before))


def test_a_cold_block_shuffle_announces_whole_blocks_and_few_of_them_twice():
    ds = numbers(20_000, row_bytes=1 << 14, cold=True)
    assert sorted(flat(ds.iterate(64, "blocks"))) == list(range(20_000))
    blocks = sorted(indices for kind, indices in source_of(ds).log if kind == "announce")
    expected = {tuple(range(at, min(at + 256, 20_000))) for at in range(0, 20_000, 256)}
    assert set(map(tuple, blocks)) == expected
    assert len(blocks) < 1.2 * len(expected)  # a block cut between two pieces may come and go
    assert sorted(indices for kind, indices in source_of(ds).log if kind == "wait") == blocks


def test_a_block_shuffle_goes_on_row_by_row_once_memory_is_short(monkeypatch):
    ds = numbers(20_000, row_bytes=1 << 14, cold=True)
    steps = ds.iterate(64, "blocks")
    first = list(islice(steps, 100))
    monkeypatch.setattr("colsnap.engine.storage.allowance.cache_room", lambda: 1 << 26)
    source_of(ds).log.clear()
    assert flat([*first, *steps]) == flat(numbers(20_000, row_bytes=1 << 14).iterate(64, "blocks"))
    assert {len(picks) for kind, picks in source_of(ds).log if kind == "announce"} == {64, 32}


def test_blocks_are_announced_before_their_turn_and_again_in_each_epoch():
    ds = numbers(20_000, row_bytes=1 << 14, cold=True)
    list(islice(ds.iterate(64, "blocks"), 60))  # most of the first 16 blocks
    assert sum(kind == "announce" for kind, _ in source_of(ds).log) >= 31
    source_of(ds).log.clear()
    list(ds.iterate(64, "blocks", epochs=2))
    assert sum(kind == "announce" for kind, _ in source_of(ds).log) > 1.7 * 20_000 / 256


def test_one_of_very_many_ranks_asks_for_its_own_elements_and_not_for_blocks():
    ds = numbers(20_000, row_bytes=1 << 16, cold=True)
    own = flat(ds.iterate(4, "blocks", rank=3, world_size=100))
    announced = flat(indices for kind, indices in source_of(ds).log if kind == "announce")
    assert announced and set(announced) <= set(own)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    elements = [
        {
            "tokens": np.arange(i % 4, dtype="u2"),
            "boxes": np.ones((i % 3, 2), "f4"),
            "image": np.ones((1 + i % 2, 1 + i % 3), "i1"),
            "maybe": None if i % 2 else np.arange(i),
            "text": "ab",
        }
        for i in range(8)
    ]
    return colsnap.write(tmp_path_factory.mktemp("iterate") / "varied", elements)


def test_pad_gives_one_array_with_its_lengths(varied):
    batch = next(varied.iterate(3, pad=7))
    assert exact(batch["tokens"].values) == exact(np.array([[7, 7], [0, 7], [0, 1]], "u2"))
    assert batch["tokens"].lengths.tolist() == batch["boxes"].lengths.tolist() == [0, 1, 2]
    assert batch["boxes"].values[1].tolist() == [[1, 1], [7, 7]]
    assert batch["image"].lengths.tolist() == [[1, 1], [2, 2], [1, 3]]
    assert batch["image"].values[1].tolist() == [[1, 1, 7], [1, 1, 7]]
    assert batch["maybe"].lengths.tolist() == [0, -1, 2] and batch["text"] == ["ab"] * 3
    assert batch["maybe"].values.tolist() == [[7, 7], [7, 7], [0, 1]]
    for batch in varied.iterate(2, pad={"tokens": 0}, pad_multiple=8):
        assert batch["tokens"].values.shape == (2, 8) and type(batch["boxes"]) is list


@pytest.mark.parametrize(
    ("size", "pad", "cause"),
    [
        (2, -100, "'tokens' of uint16"),
        (2, {"tokens": 0.5}, "0.5"),
        (2, {"tokens": [1]}, "cannot pad"),
        (2, {"tokens": None}, "cannot pad"),
        (2, {"text": 0}, "only columns of numbers"),
        (2, {"token": 0}, "no column"),
        (None, True, "batch_size"),
    ],
)
def test_impossible_padding_is_refused(varied, size, pad, cause):
    with pytest.raises(colsnap.UsageError, match=cause):
        varied.iterate(size, pad=pad)


def test_stats_count_what_was_received(varied):
    steps = varied.iterate(2, prefetch=4)
    rows = [row for _ in range(3) for column in next(steps).values() for row in column]
    size = sum(len(row) if type(row) is str else getattr(row, "nbytes", 0) for row in rows)
    assert steps.stats[:2] == (6, size)


def size_of(value):
    if isinstance(value, colsnap.Ragged | colsnap.Sparse):
        return sum(size_of(getattr(value, name)) for name in value.__slots__)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return sum(map(len, value.flat))
    return 0 if value is None else getattr(value, "nbytes", None) or len(value)


@pytest.mark.parametrize("kind", ["fixed", "bytes", "strings", "texts", "ragged", "sparse"])
def test_stats_count_the_bytes_of_optional_and_complex_leaves(tmp_path, kind):
    elements = samples.rows(kind, 20, optional=True)
    steps = colsnap.write(tmp_path, elements).iterate(7)
    assert len(list(steps)) == 3
    assert steps.stats.bytes == sum(map(size_of, elements))


def test_splits_go_out_once_over_ranks_and_threads():
    ds = numbers(1003)
    providers = [ds.splits(10, rank=rank, world_size=4) for rank in range(4)]
    with ThreadPoolExecutor(8) as pool:
        ranges = [split for some in pool.map(list, providers * 2) for split in some]
    assert sorted(i for split in ranges for i in split) == list(range(1003))
    assert all(0 < len(split) <= 10 for split in ranges) and source_of(ds).log == []


def test_splits_reset_save_and_restore_on_the_iterators_cursor():
    ds = numbers(25)
    splits = ds.splits(10)
    assert next(splits) == range(10)
    steps, other = ds.iterate(), ds.splits(12)
    steps.load_state_dict(splits.state_dict())
    other.load_state_dict(steps.skip(1).state_dict())
    assert list(other) == [range(11, 23), range(23, 25)]
    assert (
        list(pickle.loads(pickle.dumps(splits))) == list(splits) == [range(10, 20), range(20, 25)]
    )
    splits.reset()
    assert next(splits) == range(10)


def test_splits_refuse_the_state_of_another_rank():
    first, second = (numbers(25).splits(10, rank=rank, world_size=2) for rank in range(2))
    with pytest.raises(colsnap.Error, match="rank"):
        second.load_state_dict(first.state_dict())


def test_padding_a_column_that_only_lacks_values_is_refused(tmp_path):
    with pytest.raises(colsnap.UsageError, match="cannot fill its Nones"):
        colsnap.write(tmp_path, [{"label": 3}, {"label": None}]).iterate(2, pad={"label": -1})
