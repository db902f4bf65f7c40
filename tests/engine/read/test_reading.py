"""Indexing, opening, and readers that are shared."""

import gc
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from samples import Box, assert_holds, every_kind, exact

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.storage import mapping
from colsnap.index.runs import Runs

COUNT = 50
TABLE = np.arange(COUNT * 2).reshape(COUNT, 2)
INDICES = st.integers(-COUNT, COUNT - 1)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    elements = ({"row": row, "name": str(row[0])} for row in TABLE)
    return colsnap.write(tmp_path_factory.mktemp("table"), elements, shard_size=150)


@given(
    INDICES
    | INDICES.map(np.int8)
    | INDICES.map(np.array)
    | st.slices(COUNT + 5)
    | st.just(slice(-(2**70), 2**70, 2**70))
    | st.lists(INDICES)
    | arrays.arrays(bool, COUNT)
    | arrays.arrays("i2", arrays.array_shapes(min_side=0, max_dims=2), elements=INDICES)
    | arrays.arrays("u8", 4, elements=st.integers(0, COUNT - 1)).map(lambda a: a[::2])
    | arrays.arrays("i8", 4, elements=INDICES).map(lambda a: a[::-2])
)
def test_indexing_is_numpys(table, key):
    found = table[key]
    assert exact(found["row"]) == exact(TABLE[key])
    assert found["name"] == TABLE[:, 0].astype(str)[key].tolist()


@pytest.mark.parametrize(
    "key",
    [
        *[COUNT, -COUNT - 1, 2**70, [0, COUNT], [2**70], np.array([-COUNT - 1])],
        *[np.array([2**64 - 1], "u8"), np.ones(COUNT - 1, bool), [0.0], [[0], [0, 1]]],
        *[1.0, True, None, "row", (0, 1), slice(0, 1, 0), slice("a")],
    ],
    ids=repr,
)
def test_a_bad_index_is_an_index_error(table, key):
    with pytest.raises(IndexError) as caught:
        table[key]
    assert isinstance(caught.value, colsnap.Error)


@given(st.lists(st.sampled_from([0, 1, 2, 7, 1000]), min_size=1).filter(any))
def test_runs_find_what_a_search_finds(lengths):
    runs, numbers = Runs(lengths), np.arange(sum(lengths))
    found, places = runs.find(numbers)
    assert np.array_equal(found, np.repeat(np.arange(len(lengths)), lengths))
    assert np.array_equal(runs.starts[found] + places, numbers)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("a", {"a": 1}),
        (["t", "a"], {"a": 1, "t": (5, 6)}),
        (["t/1", "n/x/y"], {"n": {"x": Box(2, 3)[:1]}, "t": (6,)}),
        ([("n", "z"), "n/z"], {"n": {"z": 4}, "n/z": 7}),
    ],
)
def test_columns_pick_part_of_the_nest(tmp_path, columns, expected):
    colsnap.write(tmp_path, [{"a": 1, "n": {"x": Box(2, 3), "z": 4}, "t": (5, 6), "n/z": 7}])
    ds = pickle.loads(pickle.dumps(colsnap.open(tmp_path, columns=columns)))
    assert ds[0] == expected
    assert_holds(ds, [ds[0]])


@pytest.mark.parametrize("columns", [["nope"], []])
def test_unknown_columns_are_refused(table, columns):
    with pytest.raises(colsnap.UsageError, match="column"):
        colsnap.open(source_of(table).root, columns=columns)


def test_what_is_no_dataset_says_so(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path, message in [
        ("gone", "does not exist"),
        ("", "not a colsnap"),
        ("file", "not a colsnap"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            colsnap.open(tmp_path / path)


def test_a_folder_as_users_copy_it_opens(tmp_path, monkeypatch):
    colsnap.write(tmp_path / "a", range(3), metadata={"by": "é"})
    copy = shutil.copytree(tmp_path / "a", tmp_path / "my data [1]")
    for stray in (".DS_Store", "versions/._00000002.json", "versions/00000001 (copy).json"):
        (copy / stray).write_bytes(b"\0")
    monkeypatch.chdir(tmp_path)
    ds = colsnap.open("my data [1]/")
    monkeypatch.chdir("/")
    assert (list(ds), ds.metadata, ds.version) == ([0, 1, 2], {"by": "é"}, 1)


def test_opening_reads_no_shard_and_an_element_reads_one(tmp_path):
    manifest = source_of(colsnap.write(tmp_path, range(100), shard_size=80)).manifest
    for name in manifest.groups[0].shards["name"][:-1]:
        (tmp_path / "shards" / f"{name}.shard").unlink()
    ds = colsnap.open(tmp_path)
    assert ds[95] == 95 and ds[[99, 90]].tolist() == [99, 90]
    with pytest.raises(colsnap.CorruptError, match="missing"):
        ds[0]


def test_views_of_the_files_are_read_only_and_outlive_close(tmp_path):
    colsnap.write(tmp_path, [(np.arange(3), np.arange(n)) for n in (1, 2)])
    with colsnap.open(tmp_path, copy=False) as ds:
        kept = [*ds[1], ds[:][0], ds[[1]][1][0]]
    with pytest.raises(colsnap.UsageError, match="closed"):
        ds[0]
    del ds
    gc.collect()
    shutil.rmtree(tmp_path)
    assert [array.tolist() for array in kept] == [[0, 1, 2], [0, 1], [[0, 1, 2]] * 2, [0, 1]]
    for array in kept:
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("copied", [0, 400_000, 1 << 28])
def test_mappings_are_lazy_bounded_and_hold_no_descriptor(tmp_path, monkeypatch, copied):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    elements = every_kind(30)
    colsnap.write(tmp_path, elements, shard_size=1)
    gc.collect()
    monkeypatch.setattr(mapping, "MAX_MAPPINGS", len(mapping._mapped) + 10)
    monkeypatch.setattr(mapping, "MAX_COPIED", copied)
    monkeypatch.setattr(mapping, "_SMALL_FILE", 1 << 18)
    ds = colsnap.open(tmp_path)
    assert mappings() == 0
    assert_holds(ds, elements)
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert mappings() == 10 and not [path for path in opened if str(tmp_path) in path]
    assert 0 < mapping._copied[0] <= copied or mapping._copied == [copied]
    ds.close()
    assert mappings() == mapping._copied[0] == 0


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_threads_share_a_fresh_reader(tmp_path, compression):
    elements = ((i, np.full(i % 90, i)) for i in range(4000))
    colsnap.write(tmp_path, elements, shard_size=20_000, compression=compression)

    def read(ds, seed):
        for picks in np.random.default_rng(seed).integers(0, 4000, (10, 40)):
            numbers, arrays = ds[picks]
            assert np.array_equal(numbers, picks) and ds[picks[0]][0] == picks[0]
            assert np.array_equal(np.concatenate(arrays), picks.repeat(picks % 90))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            for _ in range(4):
                list(pool.map(read, [colsnap.open(tmp_path)] * 6, range(6)))
    finally:
        sys.setswitchinterval(interval)


def _send_sum(ds, queue):
    queue.put(int(ds[np.arange(len(ds))].sum() + ds[7]))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_used_reader_works_in_another_process(tmp_path, method):
    with colsnap.Writer(tmp_path, shard_size=1 << 20) as writer:
        writer.write_batch(np.arange(10**6))
    ds, context = colsnap.open(tmp_path), multiprocessing.get_context(method)
    assert ds[3] == 3 and len(pickle.dumps(ds)) < 500
    colsnap.write(tmp_path, [0], mode="overwrite")
    queue = context.Queue()
    child = context.Process(target=_send_sum, args=(ds, queue))
    child.start()
    assert queue.get(timeout=60) == sum(range(10**6)) + 7
    child.join()


def test_a_pickle_never_opens_other_data(tmp_path):
    pickled = pickle.dumps(colsnap.write(tmp_path / "d", [1]))
    shutil.rmtree(tmp_path / "d")
    colsnap.write(tmp_path / "d", [2])
    with pytest.raises(colsnap.NotFoundError, match="replaced"):
        pickle.loads(pickled)


def test_simple_data_needs_no_heavy_import(tmp_path):
    code = (
        "import colsnap, sys; colsnap.write(sys.argv[1], [(1, 'a')])[[0]]\n"
        "print({'pyarrow', 'google.protobuf', 'ml_dtypes', 'zstandard'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]) == b"set()\n"
