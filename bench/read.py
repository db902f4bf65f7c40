"""Reading from the page cache: at random, on the first pass, and in order.

colsnap's default, which gives copies, meets peers that give copies. `copy=False` meets the same
peers without any copy that they do not make by themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice
from time import perf_counter

import numpy as np

from bench.harness import Bench, shuffled
from bench.report import Row, Target, faster, within
from bench.stores import BATCH, Access, Colsnap, Reader, Store
from bench.timing import Sampler, seconds_each
from bench.workloads import Data

SCAN_BATCHES = 200
SCAN_TARGETS = {"small": [faster(20, "tf.data")], "images": [faster(3, "tf.data")]}
VIEW_TARGETS = [faster(2), within(1.25)]
LARGE_ROWS = ("images", "encoded")  # where checking a row for the first time costs the most

Pass = Callable[[Store, Reader], float]  # goes over the data, and gives the time for a batch


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads():
        one = [faster(2 if data.name == "small" else 1)]
        many = [faster(2 if data.name == "tokens" else 1)]
        yield from _random(bench, data, one, many, views=False)
        yield from _random(bench, data, VIEW_TARGETS, VIEW_TARGETS, views=True)
        yield _many_shards(bench, data)
        yield from _passes(bench, data)


def _random(
    bench: Bench, data: Data, one: list[Target], many: list[Target], views: bool
) -> Iterator[Row]:
    stores, suffix = bench.stores(data, random=True, views=views), ", views" * views
    with ExitStack() as stack:
        readers = {s.name: stack.enter_context(bench.warm(s, data)) for s in stores}
        gets = {name: singles(bench, reader, data) for name, reader in readers.items()}
        yield Row(f"one random element{suffix}", data.name, bench.race(gets, 15), one)
        takes = {name: _takes(bench, reader, data) for name, reader in readers.items()}
        yield Row(f"{BATCH} random elements{suffix}", data.name, bench.race(takes, 15), many)


def _many_shards(bench: Bench, data: Data) -> Row:
    many = min(1000, data.count // 8) if bench.quick else 1000
    cases = {"colsnap": (sharded(data, many), data), "1 shard": (sharded(data, 1), data)}
    figures = random_batches(bench, cases)
    one = {"1 shard": figures.pop("1 shard")}
    work = f"{BATCH} random, {shard_count(bench, *cases['colsnap']):,} shards"
    return Row(work, data.name, figures, [within(1.5, "1 shard")], one)


def sharded(data: Data, shards: int) -> Colsnap:
    """colsnap, cutting the data into about that many shards."""
    return Colsnap(
        data.workload, shard_size=data.nbytes // shards if shards > 1 else 2 * data.nbytes
    )


def shard_count(bench: Bench, store: Colsnap, data: Data) -> int:
    return len(list(bench.built(store, data).glob("shards/*")))


def random_batches(bench: Bench, cases: Mapping[str, tuple[Store, Data]]) -> dict[str, float]:
    """The time for a warm random batch in each case."""
    with ExitStack() as stack:
        samplers = {
            name: _takes(bench, stack.enter_context(bench.warm(store, data, limit=5)), data)
            for name, (store, data) in cases.items()
        }
        return bench.race(samplers, 15)


def singles(bench: Bench, reader: Reader, data: Data) -> Sampler:
    # The clock is read once for a run of elements, as it costs a good part of what one does.
    get, run = reader.get, 32
    runs = cycle(np.random.default_rng(0).integers(0, data.count, (4096, run)).tolist())

    def read(indices: list[int]) -> None:
        for index in indices:
            get(index)

    return lambda: seconds_each(read, runs, bench.limit(0.02)) / run


def _takes(bench: Bench, reader: Reader, data: Data) -> Sampler:
    batches = cycle(shuffled(data.count))  # goes on between rounds, to stay out of the CPU's cache
    return lambda: seconds_each(reader.take, batches, bench.limit(0.03))


def _shuffled_pass(bench: Bench, epoch: list[np.ndarray], store: Store, reader: Reader) -> float:
    return seconds_each(store.use, map(reader.take, epoch), bench.limit(1.5))


def scan(data: Data, store: Store, reader: Reader) -> float:
    begun = perf_counter()
    for batch in islice(reader.scan(), SCAN_BATCHES):
        store.use(batch)
    return (perf_counter() - begun) / min(SCAN_BATCHES, data.count / BATCH)


def _passes(bench: Bench, data: Data) -> Iterator[Row]:
    at_random, in_order = partial(_shuffled_pass, bench, shuffled(data.count)), partial(scan, data)

    def first(store: Store, access: Access, work: Pass) -> Sampler:
        path = bench.cached(store, data)

        def sample() -> float:
            with closing(store.open(path, access)) as reader:
                return work(store, reader)

        return sample

    passes = {s.name: first(s, "random", at_random) for s in bench.stores(data, random=True)}
    yield Row("first shuffled pass, a batch", data.name, bench.race(passes, 5), [faster(1)])

    stores, targets = bench.stores(data), SCAN_TARGETS.get(data.name, [])
    passes = {s.name: first(s, "sequential", in_order) for s in stores}
    yield Row("sequential batch, first pass", data.name, bench.race(passes, 5, 0.7), targets)
    for views in (False, True):
        with ExitStack() as stack:
            passes = {
                s.name: partial(in_order, s, stack.enter_context(bench.warm(s, data, "sequential")))
                for s in bench.stores(data, views=views)
            }
            work = "sequential batch, later pass" + ", views" * views
            yield Row(work, data.name, bench.race(passes, 5, 0.7), targets)

    if data.name not in LARGE_ROWS:
        return
    ours = Colsnap(data.workload)
    for access, work in (("random", at_random), ("sequential", in_order)):
        with bench.warm(ours, data, access, limit=5) as reader:
            passes = {"colsnap": first(ours, access, work), "later": partial(work, ours, reader)}
            times = bench.race(passes, 9)
        later, targets = {"later": times.pop("later")}, [within(1.3, "later")]
        yield Row(f"first {access} pass, against later", data.name, times, targets, later)
