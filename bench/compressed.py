"""zstd: size, random reads and writes, against the peers that compress each record."""

from __future__ import annotations

from collections.abc import Iterator

from bench import read, system, write
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores import BATCH

# The targets for size and for a random batch.
TARGETS = {
    "tokens": ([within(0.8, "peer")], [faster(2)]),
    "small": ([within(1, "bagz")], [faster(1, "bagz")]),
    "images": ([within(1, "bagz")], [faster(1, "bagz")]),
}


def run(bench: Bench) -> Iterator[Row]:
    for data in bench.workloads():
        ahead = [faster(1, "bagz")]
        yield Row("zstd write, each element", data.name, write.each(bench, data, zstd=True), ahead)
        yield Row("zstd write_batch", data.name, write.batches(bench, data, zstd=True), ahead)

        stores = bench.stores(data, zstd=True)
        smaller, quicker = TARGETS.get(data.name, ([], []))
        sizes = {store.name: float(system.size(bench.built(store, data))) for store in stores}
        yield Row("zstd size", data.name, sizes, smaller, unit="B")
        figures = read.random_batches(bench, {store.name: (store, data) for store in stores})
        yield Row(f"zstd, {BATCH} random elements", data.name, figures, quicker)
