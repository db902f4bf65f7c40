"""A tf.data snapshot, which can only be read from its start."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.stores.base import BATCH, Access, Reader, Store
from bench.workloads import WORKLOADS, Columns, Workload


def tensorflow() -> Any:
    """TensorFlow, without its start-up chatter."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow

    return tensorflow


class TfData(Store):
    """An uncompressed snapshot, batched inside TensorFlow and prefetched.

    A ragged row is saved with its length, since `padded_batch` is quicker than `ragged_batch`.
    """

    name, module = "tf.data", "tensorflow"
    random_access = False

    @classmethod
    def holds(cls, workload: Workload) -> bool:
        return workload.name in WORKLOADS

    @property
    def _ragged(self) -> bool:
        return self.workload.leaves[-1].kind == "ragged"

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        tf = tensorflow()
        specs = [
            tf.TensorSpec([None], tf.string)
            if leaf.kind in ("bytes", "str")
            else tf.TensorSpec(
                [None, *(leaf.shape if leaf.kind == "fixed" else [None])], leaf.dtype
            )
            for leaf in self.workload.leaves
        ]

        def dense() -> Iterator[tuple[Any, ...]]:
            for columns in batches:
                if self._ragged:
                    *head, rows = columns
                    sizes = np.array([len(row) for row in rows])
                    padded = np.zeros((len(rows), sizes.max()), rows[0].dtype)
                    padded[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(rows)
                    yield (*head, padded, sizes)
                else:
                    yield tuple(c if hasattr(c, "dtype") else np.array(c, object) for c in columns)

        signature = (*specs, tf.TensorSpec([None], tf.int64)) if self._ragged else tuple(specs)
        ds = tf.data.Dataset.from_generator(dense, output_signature=signature).unbatch()
        if self._ragged:
            ds = ds.map(lambda *row: (*row[:-2], row[-2][: row[-1]], row[-1]))
        ds.save(str(path))

    def load(self, path: Path) -> Any:
        return tensorflow().data.Dataset.load(str(path))

    def one(self, tensors: Any) -> Any:
        pairs = zip(self.workload.leaves, tensors, strict=False)  # drops a ragged row's length
        return self.workload.nest(
            [x.numpy().decode() if leaf.kind == "str" else x.numpy() for leaf, x in pairs]
        )

    def _many(self, arrays: Any) -> Any:
        columns = []
        for leaf, array in zip(self.workload.leaves, arrays, strict=False):
            if leaf.kind in ("fixed", "ragged"):
                array = self.owned(array)
            if leaf.kind == "ragged":
                array = [row[:size] for row, size in zip(array, arrays[-1].tolist(), strict=True)]
            elif leaf.kind != "fixed":
                array = [row.decode() for row in array] if leaf.kind == "str" else array.tolist()
            columns.append(array)
        return self.workload.nest(columns)

    def open(self, path: Path, access: Access) -> Reader:
        ds = self.load(path)
        batches = (ds.padded_batch(BATCH) if self._ragged else ds.batch(BATCH)).prefetch(2)

        def get(index: int) -> Any:
            return self.one(next(iter(ds.skip(index))))

        def take(rows: np.ndarray) -> Any:
            raise NotImplementedError("a snapshot has no random access")

        return Reader(get, take, lambda: map(self._many, batches.as_numpy_iterator()))
