"""Reads stay right through a Ctrl-C, a fork or another thread's import at any moment."""

import itertools
import random
from functools import partial

import numpy as np
import programs
import pytest
import samples
from mishaps import assert_forks_pass, at_call, may_fork, may_interrupt, signalled
from samples import exact

import colsnap

pytestmark = [may_fork, may_interrupt]
COUNT = 120
KINDS = ["scalar", "fixed", "tokens", "text", "bytes", "ragged", "records"]
PICKS = np.random.default_rng(0).integers(0, COUNT, 40)
READS = {
    "element": lambda ds: [ds[i] for i in (3, 4, 77, 119)],
    "slice": lambda ds: ds[30:90],
    "gather": lambda ds: ds[PICKS],
    "select": lambda ds: ds.select(PICKS)[5:25],
    "concat": lambda ds: ds[PICKS + COUNT],
    "windows": lambda ds: ds[PICKS],
}
VIEWS = {
    "concat": lambda ds: colsnap.concat([ds, ds]),
    "windows": lambda ds: ds.windows("tokens", 64),
}


@pytest.fixture(scope="module", params=["mapped", "zstd", "unmapped"])
def opened(request, tmp_path_factory):
    """Gives a dataset that has read nothing yet, since first reads have the most to get wrong."""
    path = tmp_path_factory.mktemp("mishaps") / "d"
    columns = {kind: samples.rows(kind, COUNT, optional=kind == "bytes") for kind in KINDS}
    elements = [dict(zip(KINDS, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    compression = "zstd" if request.param == "zstd" else None
    colsnap.write(path, elements, shard_size=50_000, compression=compression)
    return partial(colsnap.open, path, mmap=request.param != "unmapped")


@pytest.fixture(params=READS)
def case(request, opened):
    """A maker of unread datasets, a read, and what that must give."""
    view, read = VIEWS.get(request.param, lambda ds: ds), READS[request.param]
    return lambda: view(opened()), read, exact(read(view(opened())))


def test_a_read_is_right_after_an_interrupt_at_a_random_call(case):
    fresh, read, expected = case
    rng, number = random.Random(0), 0
    while at_call(number, partial(read, ds := fresh())):
        assert exact(read(ds)) == expected
        number += rng.randint(1, 4 + number // 12)
    assert number > 20


def test_a_read_is_right_after_interrupts_at_random_times(case):
    fresh, read, expected = case
    rng, interrupts = random.Random(0), 0
    while interrupts < 30:
        ds = fresh()
        for attempt in itertools.count(1):
            if not signalled(partial(read, ds), rng.uniform(0, 2e-4 * attempt)):
                break
            interrupts += 1
        assert exact(read(ds)) == expected


def test_a_child_reads_what_another_thread_was_reading(case):
    fresh, read, expected = case
    shared = [fresh()]

    def background():
        shared[0] = fresh()
        read(shared[0])

    def check():
        assert exact(read(shared[0])) == exact(read(fresh())) == expected

    assert_forks_pass(background, check, forks=4)


DURING_IMPORTS = """
import importlib, pickle, random, threading
from mishaps import passes_in_a_child

path, module, rng = sys.argv[1], sys.argv[2], random.Random(int(sys.argv[3]))
sys.setswitchinterval(1e-5)

def read():
    ds = colsnap.open(path)
    joined, windows = colsnap.concat([ds, ds]), ds.windows("tokens", 64)
    batch = next(ds.iterate(8, True, prefetch=1))
    return repr([ds[5], ds[3:9], joined[[1, 200]], windows[[7, 2]], batch])

results = []
others = [threading.Timer(rng.uniform(0, 0.01), lambda: results.append(read()))]
if module != "nothing":
    others.append(threading.Timer(rng.uniform(0, 0.01), importlib.import_module, [module]))
for thread in others:
    thread.start()
while any(thread.is_alive() for thread in others):
    if module == "nothing":
        time.sleep(rng.uniform(0, 0.01))
        assert passes_in_a_child(read)
    else:
        results.append(read())
assert set(results) == {read()}
"""


@pytest.mark.parametrize("module", ["pyarrow", "ml_dtypes", "google.protobuf.message", "nothing"])
def test_a_first_read_is_right_while_other_threads_import(opened, tmp_path, module):
    """With "nothing", the imports are those of another thread's first read, and children read."""
    programs.save(tmp_path, "read.py", DURING_IMPORTS)
    path = f"{programs.ROOT}:{programs.ROOT / 'tests/support'}"
    programs.run(tmp_path, "read.py", opened.args[0], module, len(module), PYTHONPATH=path)
