"""litdata and MosaicML streaming, reading packed records from the S3 server."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from bench import training
from bench.remote import Far
from bench.stores import BATCH
from bench.stores.records import Mosaic, Packing
from bench.workloads import Data


class Streamer:
    """One peer's copy of some data in the bucket."""

    def __init__(self, far: Far, data: Data) -> None:
        self.far, self.data, self.url = far, data, far.upload(self.write(far, data))

    def write(self, far: Far, data: Data) -> Path:
        raise NotImplementedError

    def records(self, start: int) -> Iterator[bytes]:
        """A shuffled epoch with nothing cached, resumed after `start` elements."""
        raise NotImplementedError

    def batches(self, start: int = 0) -> Iterator[Any]:
        records, unpack = self.records(start), Packing(self.data.workload).many
        while some := list(islice(records, BATCH)):
            yield unpack(some)


class Litdata(Streamer):
    def write(self, far: Far, data: Data) -> Path:
        return Path(training.litdata_dataset(far.bench, data).args[0])

    def records(self, start: int) -> Iterator[bytes]:
        from litdata import StreamingDataset

        # Its client refuses a plain http:// endpoint, and takes no option for that.
        import_module("litdata.streaming.downloader")._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        cache = self.far.bench.scratch()  # the last one's threads may still be writing to theirs
        ds = StreamingDataset(self.url, str(cache), shuffle=True)
        if start:
            ds.load_state_dict(ds.state_dict(start, 1, BATCH))
        yield from iter(iter(ds).__next__, None)  # a second `iter` would start it again


class Mosaicml(Streamer):
    def write(self, far: Far, data: Data) -> Path:
        return far.bench.built(Mosaic(data.workload), data)

    def records(self, start: int) -> Iterator[bytes]:
        from streaming import StreamingDataset
        from streaming.base.util import clean_stale_shared_memory

        clean_stale_shared_memory()
        cache = self.far.bench.scratch()  # it refuses a folder that it has seen before
        with mock.patch.dict(os.environ, S3_ENDPOINT_URL=self.far.options["endpoint"]):
            ds = StreamingDataset(remote=self.url, local=str(cache), shuffle=True, batch_size=BATCH)
            if start:
                ds.load_state_dict(ds.state_dict(start, from_beginning=True))
            for sample in ds:
                yield sample["r"]


def installed(far: Far, data: Data) -> dict[str, Streamer]:
    kinds = {"litdata": ("litdata", Litdata), "mosaic": ("streaming", Mosaicml)}
    return {name: kind(far, data) for name, (module, kind) in kinds.items() if find_spec(module)}
