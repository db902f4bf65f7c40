"""Peers that keep Arrow tables: Arrow IPC, Vortex, Lance and Hugging Face datasets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bench.stores.base import BATCH, Access, Reader, Store, as_list, spans, to_buffers
from bench.workloads import Columns, Leaf, sparse


def _sparse_fields(leaf: Leaf) -> tuple[Leaf, ...]:
    return Leaf("ragged", "int64", (2,)), Leaf("ragged", leaf.dtype), Leaf("ragged", "int64")


class TableStore(Store):
    """Arrays are kept as binary values, which Arrow gathers faster than lists of numbers.

    What `take` gathers is new and writable memory, so that is not copied again.
    """

    fixed_size_binary = True

    def _to_arrow(self, leaf: Leaf, column: Any) -> pa.Array:
        if leaf.kind == "fixed" and not leaf.shape:
            return pa.array(column)
        if leaf.kind == "optional":
            return pa.array(column, leaf.dtype)
        if leaf.kind == "strings":
            return pa.array(column, pa.list_(pa.string()))
        if leaf.kind == "sparse":
            fields = zip(*((x.indices, x.values, x.dense_shape) for x in column), strict=True)
            arrays = map(self._to_arrow, _sparse_fields(leaf), fields)
            return pa.StructArray.from_arrays(list(arrays), ["indices", "values", "dense_shape"])
        if leaf.kind != "fixed":
            values, offsets = to_buffers(leaf, column)
        elif self.fixed_size_binary:
            buffers = [None, pa.py_buffer(column)]
            return pa.Array.from_buffers(pa.binary(leaf.width), len(column), buffers)
        else:
            values, offsets = column, np.arange(len(column) + 1) * leaf.width
        kind = pa.large_string() if leaf.kind == "str" else pa.large_binary()
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
        return pa.Array.from_buffers(kind, len(column), buffers)

    def record_batches(self, batches: Iterable[Columns]) -> Iterator[pa.RecordBatch]:
        leaves = self.workload.leaves
        for columns in batches:
            arrays = [self._to_arrow(*pair) for pair in zip(leaves, columns, strict=True)]
            yield pa.record_batch(arrays, names=[f"c{i}" for i in range(len(leaves))])

    def _to_numpy(self, leaf: Leaf, array: Any) -> Any:
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if leaf.kind in ("bytes", "str", "strings"):
            return array.to_numpy(zero_copy_only=False).tolist()
        if leaf.kind == "optional":
            found = np.frombuffer(array.buffers()[1], leaf.dtype, len(array), 8 * array.offset)
            valid = array.is_valid().to_numpy(zero_copy_only=False).tolist()
            return [x if present else None for x, present in zip(found, valid, strict=True)]
        if leaf.kind == "sparse":
            return list(map(sparse, *map(self._to_numpy, _sparse_fields(leaf), array.flatten())))
        if leaf.kind == "fixed" and not leaf.shape:
            return self.owned(array.to_numpy(zero_copy_only=False))
        buffers, count = array.buffers(), len(array)
        if leaf.kind == "fixed" and self.fixed_size_binary:
            start = array.offset * leaf.width
            return self.owned(np.ndarray((count, *leaf.shape), leaf.dtype, buffers[1], start))
        offsets = np.frombuffer(buffers[1], np.int64, count + 1, 8 * array.offset)
        if leaf.kind == "fixed":
            return self.owned(np.ndarray((count, *leaf.shape), leaf.dtype, buffers[2], offsets[0]))
        ends = ((offsets - offsets[0]) // leaf.width).tolist()
        values = self.owned(np.ndarray((ends[-1], *leaf.shape), leaf.dtype, buffers[2], offsets[0]))
        return [values[a:b] for a, b in pairwise(ends)]

    def many(self, table: Any) -> Any:
        return self.workload.nest(list(map(self._to_numpy, self.workload.leaves, table.columns)))

    def one(self, table: Any) -> Any:
        columns = map(self._to_numpy, self.workload.leaves, table.columns)
        return self.workload.nest([column[0] for column in columns])

    def reader(self, table: Any) -> Reader:
        return Reader(
            lambda i: self.one(table.slice(i, 1)),
            lambda rows: self.many(table.take(rows)),
            lambda: (self.many(table.slice(a, b - a)) for a, b in spans(len(table))),
        )


class ArrowIpc(TableStore):
    """A mapped file with a single record batch, so that a random batch is one `take`."""

    name, module = "arrow", "pyarrow"

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        table = pa.Table.from_batches(self.record_batches(batches)).combine_chunks()
        with pa.ipc.new_file(str(path / "data"), table.schema) as writer:
            writer.write_table(table)

    def open(self, path: Path, access: Access) -> Reader:
        return self.reader(pa.ipc.open_file(pa.memory_map(str(path / "data"))).get_batch(0))


class ArrowBatches(TableStore):
    """A mapped file with a record batch for each that was written, as a streaming writer makes."""

    name, module = "arrow-many", "pyarrow"

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        rest = self.record_batches(batches)
        first = next(rest)
        with pa.ipc.new_file(str(path / "data"), first.schema) as writer:
            for batch in chain([first], rest):
                writer.write_batch(batch)

    def open(self, path: Path, access: Access) -> Reader:
        return self.reader(pa.ipc.open_file(pa.memory_map(str(path / "data"))).read_all())


class Vortex(TableStore):
    """Its default encodings, mapped. It takes only sorted rows, so a batch is put back in order."""

    name = module = "vortex"
    fixed_size_binary = False

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        import vortex

        vortex.io.write(pa.Table.from_batches(self.record_batches(batches)), str(path / "data"))

    def open(self, path: Path, access: Access) -> Reader:
        import vortex

        file = vortex.open(str(path / "data"), memory_map=access != "cold")
        repeated = file.to_repeated_scan()
        one_row = [column[:1] for column in self.workload.generate(np.random.default_rng(0), 2)]
        schema = next(self.record_batches([one_row])).schema

        def table(arrays: Any) -> pa.Table:
            return arrays.to_arrow().read_all().cast(schema)

        def take(rows: np.ndarray) -> Any:
            wanted, places = np.unique(np.asarray(rows, np.uint64), return_inverse=True)
            return self.many(table(file.scan(indices=vortex.array(pa.array(wanted)))).take(places))

        def scan() -> Iterator[Any]:
            for start in range(0, len(file), step := 64 * BATCH):
                some = table(repeated.execute(row_range=(start, min(len(file), start + step))))
                yield from (self.many(some.slice(a, b - a)) for a, b in spans(len(some)))

        return Reader(lambda i: self.one(table(repeated.execute(row_range=(i, i + 1)))), take, scan)


class Lance(TableStore):
    """Its newest stable format, with `take` for random rows and its scanner for the rest."""

    name = module = "lance"

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        import lance

        rest = self.record_batches(batches)
        first = next(rest)
        lance.write_dataset(chain([first], rest), path, first.schema)

    def open(self, path: Path, access: Access) -> Reader:
        import lance

        ds = lance.dataset(path)

        def scan() -> Iterator[Any]:  # slicing large batches is quicker than asking for small ones
            for table in ds.to_batches(batch_size=16 * BATCH):
                yield from (self.many(table.slice(a, b - a)) for a, b in spans(len(table)))

        return Reader(
            lambda i: self.one(ds.take([i])), lambda rows: self.many(ds.take(pa.array(rows))), scan
        )


class HuggingFace(TableStore):
    """A mapped dataset in the "arrow" format, which skips its conversion to Python objects."""

    name = module = "datasets"
    fixed_size_binary = False  # it has no such feature type

    @staticmethod
    def _library() -> Any:
        os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
        import datasets.arrow_writer

        return datasets

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        with self._library().arrow_writer.ArrowWriter(path=str(path / "data")) as writer:
            for batch in self.record_batches(batches):
                writer.write_table(pa.table(batch))
            writer.finalize()

    def open(self, path: Path, access: Access) -> Reader:
        ds = self._library().Dataset.from_file(str(path / "data")).with_format("arrow")
        return Reader(
            lambda i: self.one(ds[i]),
            lambda rows: self.many(ds[as_list(rows)]),
            lambda: map(self.many, ds.iter(BATCH)),
        )
