"""Parallel builds: the same dataset for any workers, and after any failure."""

import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import finish, lines, run, save, start, wait_for

import colsnap
from colsnap.dataset import source_of
from colsnap.engine.catalog import builds
from colsnap.engine.storage import Location

HERE = {"workers": 0, "shard_size": 32}


class Flaky:
    """Makes ten numbers for each split, and fails at one until it is told otherwise."""

    def __init__(self, fails_at=None, scale=1):
        self.fails_at, self.scale, self.calls = fails_at, scale, []

    def __colsnap_key__(self):
        return self.scale

    def __call__(self, split):
        self.calls.append(split)
        for number in range(10 * split, 10 * split + 10):
            if number == self.fails_at:
                raise OSError("a fault that passes")
            yield number * self.scale


def stopped(path, splits=range(4), **options):
    """A build that has finished the splits 0 and 1."""
    with pytest.raises(colsnap.SplitError, match=r"split 2 \(2\).*OSError: a fault") as raised:
        colsnap.build(path, Flaky(25), splits, **HERE, **options)
    assert isinstance(raised.value.__cause__, OSError)


def stray_files(path):
    manifest = source_of(colsnap.open(path)).manifest
    named = {f"{name}.shard" for name in manifest.shard_names}
    named |= {section.file.name for section in manifest.sections}
    files = {file.name for file in path.rglob("*") if file.parent.name != "versions"}
    return files - named - {"shards", "versions"}


def test_every_kind_of_worker_makes_the_same_dataset(tmp_path):
    lock = threading.Lock()

    def make(split):
        with lock:
            return [{"n": n, "tokens": np.arange(n % 3)} for n in range(split, 2 * split)]

    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, spawn) as processes:
        ways = [{"workers": 0}, {"workers": 2}, {"executor": threads}, {"executor": processes}]
        built = [
            colsnap.build(tmp_path / str(n), make, [40, 0, 3, 3], shard_size=200, **way)
            for n, way in enumerate(ways)
        ]
    assert built[1][:]["n"].tolist() == [*range(40, 80), 3, 4, 5, 3, 4, 5]
    assert len({repr(ds) for ds in built}) == 1 and not stray_files(tmp_path / "1")


ROWS = st.lists(st.integers(0, 9), max_size=2).map(lambda row: np.array(row, "int32"))


@settings(max_examples=40)
@given(st.lists(st.lists(st.tuples(ROWS, st.none() | st.just("a")), max_size=3), max_size=4))
def test_a_build_is_what_a_writer_makes_of_the_splits_in_order(splits):
    with tempfile.TemporaryDirectory() as folder:
        built = colsnap.build(f"{folder}/a", iter, splits, workers=0)
        written = colsnap.write(f"{folder}/b", [element for split in splits for element in split])
        np.testing.assert_equal(list(built), list(written))
        assert built.spec == written.spec
        merged = colsnap.cache(folder, workers=0, compression="zstd", inputs=[])(
            lambda some: some[0]
        )(splits)
        np.testing.assert_equal(list(merged), list(written))
        assert merged.spec == written.spec and len(source_of(merged).manifest.shard_names) <= 1
        if len(written):
            for ours, theirs in zip(built.spec, written.spec, strict=True):
                assert ours.to_json() == theirs.to_json()  # with the elements that widened it


def test_the_options_of_a_writer_apply(tmp_path):
    options = {"spec": "float32", "metadata": {"a": 1}, "compression": "zstd"}
    ds = colsnap.build(
        tmp_path, lambda n: [np.ones(n, "f4")], [1, 2], batched=True, **HERE, **options
    )
    assert list(ds) == [1, 1, 1] and ds.metadata == {"a": 1}
    with pytest.raises(colsnap.ExistsError):
        colsnap.build(tmp_path, iter, [[1]], **HERE)
    ds = colsnap.build(tmp_path, iter, [[2], [3, None]], mode="append", **HERE)
    assert list(ds) == [1, 1, 1, 2, 3, None] and ds.spec.optional_since == 5
    assert list(colsnap.build(tmp_path, iter, ["ab"], mode="overwrite", **HERE)) == ["a", "b"]


def test_splits_that_do_not_fit_are_both_named_at_once(tmp_path):
    made = []
    with pytest.raises(
        colsnap.SpecError, match=r"split 2 \(0.5\) does not fit split 1 \(1\).*int64"
    ):
        colsnap.build(tmp_path, lambda n: made.append(n) or [n], [None, 1, 0.5, 2], **HERE)
    assert made == [None, 1, 0.5] and not (tmp_path / "versions").exists()


def test_splits_of_namedtuples_with_other_names_do_not_fit(tmp_path):
    rows = [[namedtuple("Row", name)(1)] for name in "ab"]
    with pytest.raises(colsnap.SpecError, match=r"split 1.*does not fit split 0"):
        colsnap.build(tmp_path, iter, rows, key="1", **HERE)


@pytest.mark.parametrize(
    ("make", "splits", "options", "cause"),
    [
        (1, [1], {}, "make must"),
        (range, 4, {}, "splits must"),
        (range, {1, 2}, {}, "in order"),
        (range, [1], {"workers": 1.5}, "workers must"),
        (range, [1], {"executor": "dask"}, "executor must"),
        (range, [1], {"executor": "ray", "workers": 2}, "not both"),
        (lambda n: {"a": n}, [1], {"workers": 0}, "split 0.*returned a dict"),
        (iter, [(n for n in "a")], {}, "cannot be sent"),
    ],
)
def test_bad_calls_are_refused(tmp_path, make, splits, options, cause):
    with pytest.raises(colsnap.UsageError, match=cause):
        colsnap.build(tmp_path / "data", make, splits, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scale", "splits", "options", "made"),
    [
        (1, [0, 1, 2, 3], {}, [2, 3]),
        (1, [5, 1, 1], {}, [5, 1]),
        (2, [0, 1, 2], {}, [0, 1, 2]),
        (1, [0, 1], {"spec": "int8"}, [0, 1]),
        (1, [0, 1], {"compression": "zstd"}, [0, 1]),
    ],
)
def test_only_receipts_of_the_same_work_are_reused(tmp_path, scale, splits, options, made):
    stopped(tmp_path)
    with pytest.raises(colsnap.NotFoundError):
        colsnap.open(tmp_path)
    ds = colsnap.build(tmp_path, make := Flaky(scale=scale), splits, **HERE, **options)
    assert list(ds) == [n for split in splits for n in Flaky(scale=scale)(split)]
    assert make.calls == made


@pytest.mark.parametrize("lost", ["shards/*-1.shard", "builds/*.receipt"])
def test_a_split_whose_shard_or_receipt_is_damaged_is_made_again(tmp_path, lost):
    stopped(tmp_path)
    next(tmp_path.glob(lost)).write_bytes(b"{")
    assert list(colsnap.build(tmp_path, make := Flaky(), range(4), **HERE)) == list(range(40))
    assert len(make.calls) == 3


def test_a_split_is_made_again_if_a_file_that_it_read_has_changed(in_a_folder):
    calls = []

    def make(split):
        calls.append(split)
        yield int(Path(f"p{split}").read_text())

    for split, text in enumerate("12x"):
        Path(f"p{split}").write_text(text)
    with pytest.raises(colsnap.SplitError):
        colsnap.build("data", make, range(3), **HERE)
    Path("p1").write_text("20")
    Path("p2").write_text("30")
    assert list(colsnap.build("data", make, range(3), **HERE)) == [1, 20, 30]
    assert calls == [0, 1, 2, 1, 2]


@pytest.mark.parametrize("key", [None, "1"])
@pytest.mark.parametrize(
    ("suffix", "inputs", "again"),
    [(".parquet", [], "bc"), ("", lambda name: f"{name}.parquet", "bc"), ("", "*.parquet", "abc")],
)
def test_a_resumed_build_counts_its_inputs_and_splits(in_a_folder, suffix, inputs, again, key):
    calls = []

    def make(name):
        calls.append(name[0])
        return [6 // n for n in pq.read_table(f"{name[0]}.parquet")["n"].to_pylist()]

    def build(**tables):
        for name, values in tables.items():
            pq.write_table(pa.table({"n": values}), f"{name}.parquet")
        splits = [name + suffix for name in "abc"]
        return colsnap.build("data", make, splits, inputs=inputs, key=key, **HERE)

    with pytest.raises(colsnap.SplitError):
        build(a=[1], b=[2], c=[0])
    assert list(build(b=[3, 3], c=[6])) == [6, 2, 2, 1] and calls == [*"abc", *again]


def test_without_a_fingerprint_a_build_resumes_only_with_a_key(tmp_path, caplog):
    hidden, calls = (n for n in "a"), []

    def make(split):
        calls.append(split)
        return [1 // split] if hidden else []

    for key in None, None, "1", "1":
        with pytest.raises(colsnap.SplitError):
            colsnap.build(tmp_path, make, [1, 0], key=key, **HERE)
    assert calls == [1, 0, 1, 0, 1, 0, 0] and "cannot be resumed without key=" in caplog.text


def test_a_task_that_runs_twice_at_once_does_no_harm(tmp_path):
    both = threading.Barrier(2, timeout=60)

    class Twice(ThreadPoolExecutor):
        def submit(self, *call):
            super().submit(*call)
            return super().submit(*call)

    def make(split):
        both.wait()
        return range(10 * split, 10 * split + 10)

    with Twice(2) as pool:
        ds = colsnap.build(tmp_path, make, range(4), executor=pool, shard_size=32, key="1")
    assert list(ds) == list(range(40)) and not stray_files(tmp_path) - {"builds"}


@pytest.mark.parametrize("mode", ["create", "append"])
@pytest.mark.parametrize("deleted", [0, 2, 4])
def test_a_driver_that_dies_after_its_commit_adds_nothing_more(
    tmp_path, monkeypatch, mode, deleted
):
    delete, left = Location.delete, iter(range(deleted))

    def dying(self):
        if self.name.endswith(".receipt") and next(left, None) is None:
            raise KeyboardInterrupt
        delete(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "delete", dying)
        colsnap.build(tmp_path, Flaky(), range(4), mode=mode, **HERE)
    ds = colsnap.build(tmp_path, make := Flaky(), range(4), mode=mode, **HERE)
    assert list(ds) == list(range(40)) and not make.calls and not stray_files(tmp_path)


@pytest.mark.parametrize("earlier", [[], [-1]])
def test_clean_spares_a_running_build_and_removes_an_abandoned_one(tmp_path, earlier):
    if earlier:
        colsnap.write(tmp_path, earlier)
    stopped(tmp_path, mode="append")
    assert colsnap.clean(tmp_path).files == 0
    assert colsnap.clean(tmp_path, grace=0, dry_run=True).files == 8
    (tmp_path / "builds/notes.txt").touch()
    assert colsnap.clean(tmp_path, grace=0).files == 8 and not builds.files(Location(str(tmp_path)))

    def make(split):
        colsnap.clean(tmp_path, grace=0)
        return Flaky()(split)

    ds = colsnap.build(tmp_path, make, range(4), mode="append", **HERE)
    assert list(ds) == [*earlier, *range(40)] and stray_files(tmp_path) == {"builds", "notes.txt"}


DRIVER = """
    def make(split):
        with open("started", "a") as log:
            print(f"{split}:{os.getpid()}", file=log)
        for number in range(100 * split, 100 * split + 100):
            time.sleep(0.0003)
            yield number

    ds = colsnap.build("data", make, range(24), workers=2, shard_size=200, mode="append")
    print(list(ds) == list(range(2400)))
"""


def has_ended(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except ProcessLookupError:
        return True
    except FileNotFoundError:
        return False


def test_drivers_and_workers_that_are_killed_lose_no_finished_split(tmp_path):
    save(tmp_path, "driver.py", DRIVER)
    log, rng = tmp_path / "started", random.Random(0)
    for victim in "driver", "worker", "driver", "worker":
        log.write_text("")
        driver = start(tmp_path, "driver.py")
        wait_for(lambda: len(lines(log)) >= 3)
        time.sleep(rng.uniform(0, 0.03))
        workers = {int(line.partition(":")[2]) for line in lines(log)}
        os.kill(driver.pid if victim == "driver" else min(workers), signal.SIGKILL)
        _, err = driver.communicate(timeout=60)
        assert victim == "driver" or "SplitError: a worker died" in err
        wait_for(lambda workers=workers: all(map(has_ended, workers)))
        assert not (tmp_path / "data/versions").exists()
    finished = len(list(tmp_path.glob("data/builds/*.receipt")))
    log.write_text("")
    assert finish(start(tmp_path, "driver.py")) == "True"
    assert finished >= 4 and len(lines(log)) == 24 - finished
    colsnap.clean(tmp_path / "data", grace=0)
    assert not stray_files(tmp_path / "data") - {"builds"}


def test_workers_see_a_module_as_the_caller_does_or_refuse(tmp_path):
    save(tmp_path, "tools.py", "SCALE = 1\ndef scaled(n): return n * SCALE")
    program = """
        import tools
        tools.SCALE = 10
        print(*colsnap.build("a", lambda n: [tools.scaled(n)], [1, 2], workers=1))

        def make(n):
            from tools import scaled
            yield scaled(n)

        try:
            colsnap.build("b", make, [1, 2], workers=1)
        except colsnap.UsageError as error:
            print("another SCALE" in str(error))
        tools.SCALE = 1
        print(*colsnap.build("b", make, [1, 2], workers=1))
    """
    save(tmp_path, "main.py", program)
    assert run(tmp_path, "main.py").split() == ["10", "20", "True", "1", "2"]


@pytest.mark.parametrize("batch_size", [None, 7])
def test_columns_are_added_by_workers(tmp_path, batch_size):
    colsnap.write(tmp_path, ({"n": n} for n in range(100)))
    options = {"workers": 2, "batch_size": batch_size}
    ds = colsnap.add_columns(tmp_path, lambda e: {"twice": 2 * e["n"]}, **options)
    assert ds[:]["twice"].tolist() == list(range(0, 200, 2)) and not stray_files(tmp_path)
    assert len(list(tmp_path.glob("shards/*"))) == 2  # the splits were small, and became one


def test_adding_columns_resumes_and_checks_each_range(tmp_path):
    class Twice(Flaky):
        def __call__(self, element):
            self.calls.append(element["n"])
            return {"twice": 2 * int(element["n"]) // (int(element["n"]) != self.fails_at)}

    colsnap.write(tmp_path, ({"n": n} for n in range(10)))
    with pytest.raises(colsnap.SplitError, match="split 6"):
        colsnap.add_columns(tmp_path, Twice(6), workers=0)
    assert colsnap.add_columns(tmp_path, twice := Twice(), workers=0)[9] == {"n": 9, "twice": 18}
    assert twice.calls == [6, 7, 8, 9]
    with pytest.raises(colsnap.ExistsError, match="twice"):
        colsnap.add_columns(tmp_path, Twice(), workers=0)
    with pytest.raises(colsnap.SpecError, match="1 rows for 2"):
        colsnap.add_columns(tmp_path, lambda b: {"x": b["n"][:1]}, batch_size=2, workers=0)


def test_the_cache_computes_on_workers_and_resumes(tmp_path):
    flaky = Flaky(25)

    def numbers(splits, add):
        return (n + add for split in splits for n in flaky(split))

    cached = colsnap.cache(tmp_path, workers=0, inputs=[])(numbers)
    with pytest.raises(colsnap.SplitError):
        cached(range(4), 1)
    assert [entry.state for entry in colsnap.list_cache(tmp_path)] == ["abandoned"]
    flaky.fails_at, flaky.calls = None, []
    assert list(cached(range(4), 1)) == list(range(1, 41)) and flaky.calls == [2, 3]
    assert list(cached.stream([0, 1], add=0)) == list(cached([0, 1], 0)) == list(range(20))
    doubled = colsnap.cache(tmp_path, workers=2, inputs=[])(lambda ds: (2 * n for n in ds))
    assert list(doubled(cached([0, 1], 0))) == list(range(0, 40, 2))
    with pytest.raises(colsnap.UsageError, match="list or a dataset"):
        doubled("books/")


def test_builds_and_caches_work_in_a_bucket(bucket):
    remote = {"storage_options": bucket.options}
    stopped(f"{bucket.url}/a", **remote)
    assert not colsnap.clean(f"{bucket.url}/a", **remote).files
    ds = colsnap.build(f"{bucket.url}/a", make := Flaky(), range(4), **HERE, **remote)
    assert list(ds) == list(range(40)) and make.calls == [2, 3]
    assert len(colsnap.build(f"{bucket.url}/b", range, [1, 2], workers=1, **remote)) == 3

    colsnap.write(f"{bucket.url}/c", [{"n": 1}, {"n": 2}], **remote)
    ds = colsnap.add_columns(f"{bucket.url}/c", lambda e: {"m": -e["n"]}, workers=0, **remote)
    assert ds[:]["m"].tolist() == [-1, -2]

    root, calls = f"{bucket.url}/cache", []
    cached = colsnap.cache(root, inputs=[], **remote)(
        lambda source: calls.append(1) or [len(source)]
    )
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: len(cached(f"{bucket.url}/b")), range(3))) == [1, 1, 1]
    assert calls == [1]
    colsnap.write(f"{bucket.url}/b", [1], mode="append", **remote)
    assert len(list(cached.stream(f"{bucket.url}/b"))) == 1 and calls == [1, 1]
    assert len(colsnap.remove_cache(root, colsnap.list_cache(root, **remote), **remote)) == 2
    assert not colsnap.list_cache(root, **remote)


def test_splits_without_a_fingerprint_are_not_blamed_on_a_missing_key(tmp_path, caplog):
    colsnap.build(tmp_path / "d", list, [(n for n in range(2))], workers=0, key="v1")
    assert "cannot be resumed with these splits" in caplog.text
