"""Peers that keep one string of bytes for each element: LMDB, Bagz and ArrayRecord."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from bench.stores.base import BATCH, Access, Reader, Store, as_list, spans
from bench.workloads import Columns, Leaf, Workload, sparse


class Packing:
    """The cheapest record that we know: the leaves' raw bytes in a row, with no tags or checks.

    Fixed leaves come first. A batch of them is decoded as one structured array, whose fields are
    handed out as they are, strided, to spare the peer a second copy. Without `views`, a record
    with arrays is copied once, whole, and its arrays share that copy.
    """

    def __init__(self, workload: Workload, views: bool = False) -> None:
        leaves = workload.leaves
        head = [(str(i), x.dtype, x.shape) for i, x in enumerate(leaves) if x.kind == "fixed"]
        self.head = np.dtype(head)
        self.names = [name for name, _, _ in head]
        self.scalars = [(int(i), np.dtype(dtype).type) for i, dtype, shape in head if not shape]
        self.first = self.head[0]
        self._fields = self._lone_field if len(head) == 1 else self._all_fields
        self.nest, self.flatten = workload.nest, workload.flatten
        tail = [leaf.kind for leaf in leaves[len(head) :]]
        self.pack: Callable[[Any], bytes] = b"".join
        self.one, self.many = self._one_fixed, self._many_fixed
        if tail == ["ragged"]:
            self.item = np.dtype(leaves[-1].dtype)
            self.one, self.many = self._one_ragged, self._many_ragged
        elif tail == ["bytes", "str"]:
            self.pack, self.one, self.many = self._pack_text, self._one_text, self._many_text
        elif tail:
            self.pack, self.unpack = _last_leaf(leaves[-1], self.head.itemsize)
            self.one, self.many = self._one_other, self._many_other
        if views:
            return
        one, many = self.one, self.many
        if tail in (["ragged"], ["sparse"]) or len(self.scalars) < len(head):
            self.one = lambda record: one(bytearray(record))
        if tail == ["ragged"]:
            self.many = self._many_ragged_copies
        elif tail == ["sparse"]:
            self.many = lambda records: many(list(map(bytearray, records)))

    def pack_elements(self, elements: Iterable[Any]) -> Iterator[bytes]:
        return map(self.pack, map(self.flatten, elements))

    def pack_batches(self, batches: Iterable[Columns]) -> Iterator[bytes]:
        for columns in batches:
            if len(columns) > len(self.names):
                yield from map(self.pack, zip(*columns, strict=True))
            else:
                rows = np.empty(len(columns[0]), self.head)
                for name, column in zip(self.names, columns, strict=True):
                    rows[name] = column
                yield from np.frombuffer(rows, f"V{self.head.itemsize}").tolist()

    def _lone_field(self, record: Any) -> list[Any]:
        return [np.frombuffer(record, self.first, 1)[0]]

    def _all_fields(self, record: Any) -> list[Any]:
        values = [*np.frombuffer(record, self.head, 1).item()]  # quicker than field by field
        for i, scalar in self.scalars:
            values[i] = scalar(values[i])
        return values

    def _columns(self, heads: Sequence[Any]) -> list[Any]:
        rows = np.frombuffer(bytearray().join(heads), self.head)
        return [rows[name] for name in self.names]

    def _one_fixed(self, record: Any) -> Any:
        return self.nest(self._fields(record))

    def _many_fixed(self, records: Sequence[Any]) -> Any:
        return self.nest(self._columns(records))

    def _one_ragged(self, record: Any) -> Any:
        tail = np.frombuffer(record, self.item, -1, self.head.itemsize)
        return self.nest([*self._fields(record), tail])

    def _many_ragged(self, records: Sequence[Any]) -> Any:
        size, item, view = self.head.itemsize, self.item, np.frombuffer
        tails = [view(record, item, -1, size) for record in records]
        return self.nest([*self._columns([record[:size] for record in records]), tails])

    def _many_ragged_copies(self, records: Sequence[Any]) -> Any:
        size, width = self.head.itemsize, self.item.itemsize
        items, skip = np.frombuffer(bytearray().join(records), self.item), size // width
        ends = accumulate([len(record) // width for record in records], initial=0)
        tails = [items[start + skip : end] for start, end in pairwise(ends)]
        return self.nest([*self._columns([record[:size] for record in records]), tails])

    def _one_other(self, record: Any) -> Any:
        return self.nest([*self._fields(record), self.unpack(record)])

    def _many_other(self, records: Sequence[Any]) -> Any:
        size = self.head.itemsize
        heads = self._columns([record[:size] for record in records])
        return self.nest([*heads, list(map(self.unpack, records))])

    def _pack_text(self, leaves: Any) -> bytes:
        *head, blob, text = leaves
        encoded = text.encode()
        return b"".join((*head, blob, encoded, len(encoded).to_bytes(4)))

    def _blob_and_text(self, record: Any) -> tuple[bytes, str]:
        cut = -4 - int.from_bytes(record[-4:])
        return bytes(record[self.head.itemsize : cut]), str(record[cut:-4], "utf-8")

    def _one_text(self, record: Any) -> Any:
        return self.nest([*self._fields(record), *self._blob_and_text(record)])

    def _many_text(self, records: Sequence[Any]) -> Any:
        heads = self._columns([record[: self.head.itemsize] for record in records])
        tails = zip(*map(self._blob_and_text, records), strict=True)
        return self.nest([*heads, *map(list, tails)])


def _last_leaf(leaf: Leaf, start: int) -> tuple[Callable[[Any], bytes], Callable[[Any], Any]]:
    """How to pack an id and one more leaf, and how to unpack that leaf from byte `start`."""
    view, dtype, index = np.frombuffer, np.dtype(leaf.dtype), np.dtype(np.int64)
    number = struct.Struct(dtype.char).unpack_from

    def pack(leaves: Any) -> bytes:
        head, value = leaves
        if leaf.kind == "sparse":
            return b"".join((head, value.dense_shape, value.indices, value.values))
        if leaf.kind == "optional":
            return b"".join((head, b"" if value is None else value))
        return b"".join((head, (value if leaf.kind == "str" else "\0".join(value)).encode()))

    def unpack_sparse(record: Any) -> Any:
        count = (len(record) - start - 16) // (16 + dtype.itemsize)
        return sparse(
            np.ndarray((count, 2), index, record, start + 16),
            view(record, dtype, count, start + 16 + 16 * count),
            view(record, index, 2, start),
        )

    return pack, {
        "str": lambda record: str(record[start:], "utf-8"),
        "strings": lambda record: np.array(str(record[start:], "utf-8").split("\0"), object),
        "optional": lambda r: dtype.type(number(r, start)[0]) if len(r) > start else None,
        "sparse": unpack_sparse,
    }[leaf.kind]


class RecordStore(Store):
    @cached_property
    def packing(self) -> Packing:
        return Packing(self.workload, self.views)

    def write_records(self, path: Path, records: Iterator[bytes]) -> None:
        raise NotImplementedError

    def write_batches(self, path: Path, batches: Iterable[Columns]) -> None:
        self.write_records(path, self.packing.pack_batches(batches))

    def write_elements(self, path: Path, elements: Iterable[Any]) -> None:
        self.write_records(path, self.packing.pack_elements(elements))


class Lmdb(RecordStore):
    """One appending transaction. Reads take no lock or copy, and read ahead only in order."""

    name = module = "lmdb"

    def write_records(self, path: Path, records: Iterator[bytes]) -> None:
        import lmdb

        key = struct.Struct(">Q").pack
        with (
            lmdb.open(str(path), map_size=1 << 36, lock=False, meminit=False, sync=False) as env,
            env.begin(write=True) as txn,
        ):
            pairs = zip(map(key, range(1 << 62)), records, strict=False)
            txn.cursor().putmulti(pairs, append=True)

    def open(self, path: Path, access: Access) -> Reader:
        import lmdb

        env = lmdb.open(str(path), readonly=True, lock=False, readahead=access == "sequential")
        txn = env.begin(buffers=True)
        one, many, get, key = self.packing.one, self.packing.many, txn.get, struct.Struct(">Q").pack

        def scan() -> Iterator[Any]:
            records = txn.cursor().iternext(keys=False)
            while some := list(islice(records, BATCH)):
                yield many(some)

        return Reader(
            lambda i: one(get(key(i))),
            lambda rows: many(list(map(get, np.asarray(rows, ">u8").view("V8").tolist()))),
            scan,
            env.close,
        )


class Bagz(RecordStore):
    """Limits in memory and batch reads. Its threads pay only when it waits for the disk."""

    name = module = "bagz"
    compresses = True

    def _file(self, path: Path) -> str:
        return str(path / ("data.bagz" if self.zstd else "data.bag"))  # the suffix picks the codec

    def write_records(self, path: Path, records: Iterator[bytes]) -> None:
        import bagz

        with bagz.Writer(self._file(path)) as writer:
            write = writer.write
            for record in records:
                write(record)

    def open(self, path: Path, access: Access) -> Reader:
        import bagz

        options = bagz.Reader.Options(
            limits_storage=bagz.LimitsStorage.IN_MEMORY,
            max_parallelism=32 if access == "cold" else 1,
        )
        reader = bagz.Reader(self._file(path), options)
        one, many = self.packing.one, self.packing.many
        return Reader(
            lambda i: one(reader[i]),
            lambda rows: many(reader.read_indices(rows)),
            lambda: (many(reader.read_range(a, b - a)) for a, b in spans(len(reader))),
        )


class Mosaic(RecordStore):
    """MDS shards of one column of bytes, through the dataset class for files that are local."""

    name, module = "mosaic", "streaming"

    def write_records(self, path: Path, records: Iterator[bytes]) -> None:
        from streaming import MDSWriter

        with MDSWriter(out=str(path), columns={"r": "bytes"}) as writer:
            for record in records:
                writer.write({"r": record})

    def open(self, path: Path, access: Access) -> Reader:
        from streaming import LocalDataset

        ds, one, many = LocalDataset(str(path)), self.packing.one, self.packing.many

        def take(rows: Iterable[int]) -> Any:
            return many([ds.get_item(row)["r"] for row in rows])

        return Reader(
            lambda i: one(ds.get_item(i)["r"]),
            lambda rows: take(as_list(rows)),
            lambda: (take(range(*span)) for span in spans(len(ds))),
        )


class ArrayRecord(RecordStore):
    """Groups of one record, and for random reads no readahead, as its documentation advises."""

    name, module = "arrayrecord", "array_record"
    compresses = True

    def write_records(self, path: Path, records: Iterator[bytes]) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        codec = "zstd:3" if self.zstd else "uncompressed"
        writer = ArrayRecordWriter(str(path / "data"), f"group_size:1,{codec}")
        for record in records:
            writer.write(record)
        writer.close()

    def open(self, path: Path, access: Access) -> Reader:
        from array_record.python.array_record_module import ArrayRecordReader

        if access == "sequential":
            reader = ArrayRecordReader(str(path / "data"))
        else:
            options = "readahead_buffer_size:0,max_parallelism:0"
            reader = ArrayRecordReader(str(path / "data"), options, file_reader_buffer_size=4096)
        one, many = self.packing.one, self.packing.many
        return Reader(
            lambda i: one(reader.read([i])[0]),
            lambda rows: many(reader.read(as_list(rows))),
            lambda: (many(reader.read(a, b)) for a, b in spans(reader.num_records())),
            reader.close,
        )
