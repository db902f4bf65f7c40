"""`Dataset.map` writes a new dataset from any view, and resumes only work that still holds."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.compute as pc
import pytest

import colsnap
from colsnap import Column
from colsnap.jobs.parallel import job

pytestmark = pytest.mark.usefixtures("in_a_folder")


class Calls:
    """What a function was given. It is no part of the function's fingerprint."""

    def __init__(self):
        self.seen, self.fails_at = [], None

    def __colsnap_key__(self):
        return "calls"

    def note(self, number):
        if number == self.fails_at:
            raise OSError("interrupted")
        self.seen.append(int(number))


@pytest.fixture
def ds():
    return colsnap.write("in", ({"n": n, "text": "ab " * (n % 4)} for n in range(12)))


def test_each_element_becomes_one(ds):
    made = ds.map(lambda e: {"size": len(e["text"]), "odd": e["n"] if e["n"] % 2 else None}, "out")
    assert list(made) == [{"size": n % 4 * 3, "odd": n if n % 2 else None} for n in range(12)]
    assert list(colsnap.open("out")) == list(made)
    assert len(list(Path("out/shards").iterdir())) == 1


def test_any_view_is_mapped_in_its_order(ds):
    view = colsnap.concat([ds.filter(pc.field("n") > 8), ds.sort("n", True).select([0, 5, 5])])
    assert view.map(lambda e: e["n"], "out")[:].tolist() == [9, 10, 11, 11, 6, 6]
    tape = colsnap.write("tape", [np.arange(5), np.arange(5, 8)]).windows(None, 4)
    assert tape.map(np.sum, "sums")[:].tolist() == [6, 22]


@pytest.mark.parametrize("batch_size", [1, 5, 100])
def test_a_batch_may_give_more_or_fewer_elements(ds, batch_size):
    def words(batch):
        pairs = [(n, w) for n, text in zip(*batch.values(), strict=True) for w in text.split()]
        return {"n": [n for n, _ in pairs], "word": [word for _, word in pairs]}

    made = ds.map(words, "out", batch_size=batch_size)
    assert list(made) == [{"n": n, "word": "ab"} for n in range(12) for _ in range(n % 4)]
    assert made.spec == {"n": Column("int64"), "word": Column(str)}


def test_only_the_last_batch_is_short():
    ds = colsnap.write("many", range(1000))
    assert ds.map(lambda b: [len(b)], "out", batch_size=7)[:].tolist() == [7] * 142 + [6]


def test_nothing_in_or_nothing_out_is_an_empty_dataset(ds):
    assert len(ds.select([]).map(lambda e: e, "none")) == 0
    made = ds.map(lambda b: {"n": b["n"][:0]}, "out", batch_size=5)
    assert (len(made), made.spec) == (0, {"n": Column("int64")})


def test_workers_give_the_same(ds):
    view, expected = ds.select([7, 3, 9, 1]), [49, 9, 81, 1]
    assert view.map(lambda e: e["n"] ** 2, "a", workers=2)[:].tolist() == expected
    with ThreadPoolExecutor(2) as pool:
        assert view.map(lambda e: e["n"] ** 2, "b", executor=pool)[:].tolist() == expected


def test_the_options_of_a_writer_apply(ds):
    spec = {"label": Column("int64", classes=["even", "odd"])}
    options = {"spec": spec, "metadata": {"a": 1}, "compression": "zstd"}
    made = ds.map(lambda e: {"label": e["n"] % 2}, "out", **options)
    assert (made.spec, made.metadata) == (spec, {"a": 1})
    with pytest.raises(colsnap.ExistsError):
        ds.map(lambda e: e, "in")
    assert ds.map(lambda e: -e["n"], "in", mode="overwrite")[:3].tolist() == [0, -1, -2]


def scaled(calls, factor):
    def scale(element):
        calls.note(element["n"])
        return element["n"] * factor

    return scale


@pytest.fixture(autouse=True)
def runs_of_three_splits(monkeypatch):
    """A run is out of time at its third look at the clock."""
    clock = SimpleNamespace(monotonic=count(0, job._RUN_SECONDS / 2.5).__next__)
    monkeypatch.setattr(job, "time", clock)


def interrupted(ds, **options):
    calls = Calls()
    calls.fails_at = 8
    with pytest.raises(colsnap.SplitError, match=r"elements \d+ to \d+.*interrupted"):
        ds.map(scaled(calls, 2), "out", **options)
    with pytest.raises(colsnap.NotFoundError):
        colsnap.open("out")
    return Calls()


def test_the_same_call_goes_on_from_a_failure(ds):
    calls = interrupted(ds)
    assert colsnap.open("in").map(scaled(calls, 2), "out")[:].tolist() == list(range(0, 24, 2))
    assert calls.seen == [6, 7, 8, 9, 10, 11]
    assert not Path("out/builds").exists()


def test_workers_go_on_from_the_runs_of_the_calling_process(ds):
    calls = interrupted(ds)
    with ThreadPoolExecutor(1) as pool:
        assert ds.map(scaled(calls, 2), "out", executor=pool)[:].tolist() == list(range(0, 24, 2))
    assert calls.seen == [6, 7, 8, 9, 10, 11]


def test_a_run_ends_where_a_worker_has_finished_a_split(ds):
    class Waiting(ThreadPoolExecutor):  # so that every split has ended before the failure is seen
        def submit(self, *call):
            wait([future := super().submit(*call)])
            return future

    calls = Calls()
    calls.fails_at = 1
    with pytest.raises(colsnap.SplitError), Waiting() as pool:
        ds.map(scaled(calls, 2), "out", executor=pool)
    before, calls.seen, calls.fails_at = calls.seen, [], None
    assert ds.map(scaled(calls, 2), "out")[:].tolist() == list(range(0, 24, 2))
    assert sorted(before + calls.seen) == list(range(12))


def test_another_function_starts_over(ds):
    calls = interrupted(ds)
    assert ds.map(scaled(calls, 3), "out")[:].tolist() == list(range(0, 36, 3))


@pytest.mark.parametrize("key", [None, "v1"])
@pytest.mark.parametrize("change", ["order", "updated", "deleted", "overwritten", "made again"])
def test_work_on_other_elements_is_not_used(ds, change, key):
    calls, others = interrupted(ds, key=key), [e | {"n": e["n"] + 100} for e in ds]
    if change == "order":
        ds = ds.sort("n", descending=True)
    elif change == "updated":
        ds = colsnap.update(ds, [1], {"n": [100]})
    elif change == "deleted":
        ds = colsnap.delete(ds, [0])
    elif change == "overwritten":
        ds = colsnap.write("in", others, mode="overwrite")
    else:
        Path("in").rename("old")
        ds = colsnap.write("in", others)
    assert ds.map(scaled(calls, 2), "out", key=key)[:].tolist() == (ds[:]["n"] * 2).tolist()


def test_another_batch_size_starts_over_under_a_key():
    ds, calls = colsnap.write("many", range(256)), Calls()

    def size(batch):
        calls.note(batch[0])
        return [len(batch)]

    calls.fails_at = 16
    with pytest.raises(colsnap.SplitError):
        ds.map(size, "out", batch_size=2, key="v1")
    calls.fails_at = None
    assert ds.map(size, "out", batch_size=4, key="v1")[:].tolist() == [4] * 64


def test_a_stop_iteration_in_the_function_loses_no_elements(ds):
    with pytest.raises(colsnap.SplitError, match="StopIteration"):
        ds.map(lambda e: next(iter(e["text"])), "out")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("out", len), {}, colsnap.UsageError, "a function and then a path"),
        ((len, "out"), {"batch_size": 0}, colsnap.UsageError, "batch_size"),
        ((len, "out"), {"workers": -1}, colsnap.UsageError, "workers"),
        ((lambda b: b | {"x": [1]}, "out"), {"batch_size": 4}, colsnap.SpecError, "elements 0 to"),
        ((lambda e: e["text"] or 1, "out"), {}, colsnap.SpecError, "elements 1 to 1"),
    ],
)
def test_a_mistake_is_named_and_publishes_nothing(ds, arguments, options, error, message):
    with pytest.raises(error, match=message):
        ds.map(*arguments, **options)
    with pytest.raises(colsnap.NotFoundError):
        colsnap.open("out")
