"""What a read returns is the caller's, and nothing steers a read to a stray address."""

import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from programs import run
from samples import every_kind, exact

import colsnap
from colsnap.engine.read import checked, memory


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, colsnap.Ragged):
        yield from arrays_in([value.values, value.row_splits])
    elif isinstance(value, colsnap.Sparse):
        yield from (value.indices, value.values, value.dense_shape)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)


READS = {
    "element": lambda ds: [ds[3], ds[3], ds[-1]],
    "slice": lambda ds: [ds[2:4], ds[:], ds[::2]],
    "gather": lambda ds: [ds[[5, 5, 0]], ds[np.arange(40) % 7], ds.__getitems__([1, 1])],
    "loop": list,
    "iterate": lambda ds: [*ds.iterate(4), *ds.iterate(None, True), *ds.iterate(1, prefetch=1)],
    "padded": lambda ds: [*ds.iterate(4, pad=True), *ds.iterate(4, True, pad=True)],
}


@pytest.mark.slow(unless="stored")
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"mmap": False}], ids=str)
@pytest.mark.parametrize("view", ["stored", "select", "concat", "added", "pickled"])
def test_every_array_can_be_overwritten_without_changing_another(tmp_path, options, view):
    mmap = options.get("mmap", True)
    colsnap.write(tmp_path, every_kind(24), shard_size=4000, compression=options.get("compression"))
    if view == "added":
        colsnap.add_columns(tmp_path, {"more": np.ones((24, 2))})
    ds = colsnap.open(tmp_path, mmap=mmap)
    ds = {
        "select": ds.select(np.arange(24)[::-1]),
        "concat": colsnap.concat([ds, colsnap.open(tmp_path, mmap=mmap, copy=False)]),
        "pickled": pickle.loads(pickle.dumps(ds)),
    }.get(view, ds)
    for name, read in 2 * list(READS.items()):  # the second time, every block has been checked
        before = exact(found := read(ds))
        arrays = list(arrays_in(found))
        assert arrays and all(array.flags.writeable for array in arrays), name
        numbers = [array for array in arrays if array.dtype != object and array.size]
        for mark, array in enumerate(numbers):
            array.reshape(-1).view(np.uint8)[:] = mark % 251
        assert all((a.reshape(-1).view("u1") == n % 251).all() for n, a in enumerate(numbers)), name
        assert exact(read(ds)) == before, name


def test_views_of_a_dataset_without_copies_have_none_either(tmp_path):
    colsnap.write(tmp_path, ({"x": np.full(3, i), "t": np.arange(i + 1)} for i in range(9)))
    ds = colsnap.open(tmp_path, copy=False)
    for one in (ds, ds.select(range(1, 8)), colsnap.concat([ds]), pickle.loads(pickle.dumps(ds))):
        found = [one[2], one[1:3], one[[4, 1]]["t"], next(one.iterate(2))]
        assert not any(array.flags.writeable for array in arrays_in(found))
        assert all(array.flags.writeable for array in arrays_in(one.__getitems__([1, 2])))


def test_a_dataset_shows_only_its_public_names():
    assert [name for name in dir(colsnap.Dataset) if not name.startswith("_")] == [
        *["clips", "close", "filter", "find", "iterate", "lengths", "map", "metadata", "nbytes"],
        *["open_file", "pack", "read", "select", "sort", "spec", "splits", "to_arrow"],
        *["to_arrow_reader", "to_tf", "train_test_split", "unique", "verify", "version", "windows"],
    ]


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint64"])
def test_indices_that_change_during_a_read_do_not_steer_it(tmp_path, dtype):
    ds = colsnap.write(tmp_path, range(1000), shard_size=800)
    for moment in range(400):  # at every call that the read makes, as another thread could
        indices, calls = np.arange(0, 1000, 10).astype(dtype), iter(range(moment, -1, -1))

        def spoil(*_, indices=indices, calls=calls):
            if next(calls, None) == 0:
                indices[:] = 2**31 - 1

        sys.setprofile(spoil)
        try:
            found = ds[indices].tolist()
        except colsnap.RangeError:
            continue
        finally:
            sys.setprofile(None)
        assert found == list(range(0, 1000, 10))
    assert indices[0] == 0, "the last read ended before its moment, so every moment was tried"


PRINT_LOCALS = """
import sys, numpy as np, colsnap
from colsnap.engine.read import memory

def show(frame, *_):
    if frame.f_globals["__name__"].startswith("colsnap.engine.read"):
        for value in frame.f_locals.values():
            repr(value), [repr(item) for item in getattr(value, "__dict__", {}).values()]
        return show

rows = [{"x": np.ones(5000, "f4"), "y": np.ones(3), "s": "a", "t": np.arange(i)} for i in range(50)]
ds = colsnap.write("data", rows)
np.set_printoptions(threshold=4, edgeitems=1)
sys.settrace(show)
for _ in range(3):
    ds[np.arange(50)[::-1]], ds.windows("t", 9)[[3, 1]]
sys.settrace(None)
print(len(repr(vars(memory))) > 0)
"""


def test_printing_every_local_of_a_read_touches_no_gap_in_the_address_space(tmp_path):
    assert run(tmp_path, "-c", PRINT_LOCALS) == "True"
    assert memory._buffer.readonly


def test_a_huge_selection_takes_little_more_memory_than_its_result(tmp_path):
    with colsnap.Writer(tmp_path, shard_size=1 << 22) as writer:
        writer.write_batch({"x": np.arange(3_000_000), "y": np.zeros(3_000_000, "u1")})
    ds, picks = colsnap.open(tmp_path), np.random.default_rng(0).permutation(3_000_000)
    for view in (ds.select(picks), colsnap.concat([ds.select(picks[:9]), ds.select(picks[9:])])):
        view[[0, 10]]
        tracemalloc.start()
        try:
            assert np.array_equal((batch := view[:])["x"], picks)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 2.2 * (batch["x"].nbytes + batch["y"].nbytes)


@pytest.mark.parametrize("mmap", [True, False])
def test_random_elements_open_only_their_own_shards(tmp_path, monkeypatch, mmap):
    with colsnap.Writer(tmp_path, shard_size=80) as writer:
        writer.write_batch(np.arange(3000))
    opened, real = [], checked.Shard.__init__
    monkeypatch.setattr(checked.Shard, "__init__", lambda *args: opened.append(real(*args)))
    ds, picks = colsnap.open(tmp_path, mmap=mmap), np.random.default_rng(0).permutation(300)[:40]
    for shard in picks.tolist():
        assert ds[10 * shard] == ds[10 * shard + 3 : 10 * shard + 4] - 3
    assert len(opened) == len(picks)


LIMITED = """
import resource, numpy as np, colsnap
ds = colsnap.open("data")
ds[[0]]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20),) * 2)
total = sum(int(batch[:, 0].sum()) for batch in ds.iterate(8, shuffle=True))
print(total, ds[1023][0], len(bytearray(32 << 20)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_a_limit_on_address_space_reads_go_on_and_leave_room(tmp_path):
    with colsnap.Writer(tmp_path / "data", shard_size=1 << 20) as writer:
        writer.write_batch(np.arange(1024)[:, None].repeat(1 << 14, 1))
    assert run(tmp_path, "-c", LIMITED) == f"{sum(range(1024))} 1023 {32 << 20}"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropping_a_dataset_and_its_views_unmaps_it_without_a_collection(tmp_path):
    colsnap.write(tmp_path, ({"t": np.arange(i), "x": np.ones(900)} for i in range(40)))
    gc.disable()
    try:
        ds = colsnap.open(tmp_path)
        views = [ds, ds.select([3, 1]), colsnap.concat([ds, colsnap.open(tmp_path)])]
        for view in [*views, ds.windows("t", 4)]:
            view[0], view[[1, 0]], view[:2]
        del ds, views, view
        with open("/proc/self/maps") as maps:
            assert str(tmp_path) not in maps.read()
    finally:
        gc.enable()


def test_an_element_kept_from_a_loop_pins_no_other(tmp_path):
    ds = colsnap.write(tmp_path, ({"x": np.full(99, i), "t": np.arange(i)} for i in range(300)))
    for elements in (ds, ds.iterate(shuffle=True), ds.select(np.arange(300)[::-1])):
        assert all(array.base is None for array in arrays_in(list(elements)))


def test_editing_the_lists_of_a_batch_leaves_the_iterator_right(tmp_path):
    rows = [{"s": "ab", "m": np.ones((i % 2 + 1, 2), "u1"), "r": [{"k": 1}]} for i in range(40)]
    steps = colsnap.write(tmp_path, rows).iterate(4)
    for batch in steps:
        batch["s"][0], batch["m"][:] = 7, [None]
        batch["r"][0].clear()
    assert steps.stats[:2] == (40, 40 * (2 + 3 + 8))


@pytest.mark.parametrize("shape", [(0,), (0, 4)])
def test_empty_lists_read_as_the_empty_arrays_that_followed_them(tmp_path, shape):
    colsnap.write(tmp_path, [{"x": []}] * 2)
    ds = colsnap.write(tmp_path, [{"x": np.zeros(shape, "f4")}], mode="append")
    for key, count in ((slice(None), 3), (slice(2), 2), ([1, 0], 2), ([2, 0], 2)):
        assert (ds[key]["x"].shape, ds[key]["x"].dtype) == ((count, *shape), "f4")
    assert [(e["x"].shape, e["x"].dtype) for e in ds] == [(shape, "f4")] * 3
