"""Parts of large elements: their time beside stores that can read parts, and their bytes."""

from __future__ import annotations

import gc
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench import system
from bench.harness import QUICK_DIVISOR, Bench
from bench.report import Row, within
from bench.timing import seconds, seconds_each
from bench.workloads import expect

Read = Callable[[int, int], np.ndarray]  # from a start to a stop along the value's first dimension
Open = Callable[[], Read]

VALUE_BYTES = 200_000_000
SLACK = 256_000
# For each value: the shape and dtype of a step, and the steps of a part.
VALUES = {
    "audio": ((2,), np.int16, "2 s", 2 * 48_000),
    "episode": ((224, 224, 3), np.uint8, "16 frames", 16),
    "file": ((), np.uint8, "4 KB", 4096),
}


def run(bench: Bench) -> Iterator[Row]:
    rng, size = np.random.default_rng(0), VALUE_BYTES // (QUICK_DIVISOR if bench.quick else 1)
    for name, (shape, dtype, part, steps) in VALUES.items():
        value = rng.integers(0, 16, (size // np.empty(shape, dtype).nbytes, *shape), dtype)
        starts = rng.integers(0, len(value) - steps, 50).tolist()
        folder = bench.scratch()
        folder.mkdir()
        kinds = {"colsnap": _colsnap, "floor": _floor}
        kinds |= {"h5py": _h5py} if find_spec("h5py") else {}
        kinds |= {"lance": _lance} if "lance" in bench.store_names else {}
        stores = {store: make(folder / store, value) for store, make in kinds.items()}
        compressed = _colsnap(folder / "zstd", value, "zstd")
        system.sync(folder)
        for store, open_ in (*stores.items(), ("zstd", compressed)):
            expect(open_()(starts[0], starts[0] + steps), value[starts[0] :][:steps], store)

        def warm(open_: Open, starts: list[int] = starts, steps: int = steps) -> float:
            read = open_()
            times = [seconds_each(lambda at: read(at, at + steps), starts, 0.2) for _ in range(2)]
            return times[1]

        def cold(open_: Open, at: int = starts[0], steps: int = steps, root: Path = folder) -> Any:
            gc.collect()
            system.evict(root)
            before = system.bytes_read()
            return seconds(lambda: open_()(at, at + steps)), system.bytes_read() - before

        figures = bench.race({store: partial(warm, open_) for store, open_ in stores.items()})
        yield Row(f"{part}, warm", name, figures)
        yield Row(f"{part}, warm, zstd", name, bench.race({"colsnap": partial(warm, compressed)}))
        samplers = {store: lambda open_=open_: cold(open_)[0] for store, open_ in stores.items()}
        yield Row(f"open and read {part}, cold", name, bench.race(samplers, budget=0.7))
        bound, target = {"the bound": 2 * value[:steps].nbytes + SLACK}, [within(1, "the bound")]
        figures = {store: cold(open_)[1] for store, open_ in stores.items()}
        yield Row(f"{part}, from the disk", name, figures, target, bound, "B")
        figures = {"colsnap": cold(compressed)[1]}
        yield Row(f"{part}, from the disk, zstd", name, figures, target, bound, "B")
        shutil.rmtree(folder)
    yield from _lengths(bench)


def _colsnap(path: Path, value: np.ndarray, compression: str | None = None) -> Open:
    is_file = value.ndim == 1
    spec = (
        colsnap.Column(bytes) if is_file else colsnap.Column(value.dtype, (None, *value.shape[1:]))
    )
    stored = value.tobytes() if is_file else value
    colsnap.write(path, [{"x": stored}], spec={"x": spec}, compression=compression)

    def open_() -> Read:
        ds = colsnap.open(path)
        if is_file:
            return _through(ds.open_file(0, "x"), value)
        return lambda start, stop: ds.read(0, "x", slice(start, stop))

    return open_


def _through(file: Any, value: np.ndarray) -> Read:
    """Reads from a file of the value's bytes."""
    step, dtype, shape = value[0].nbytes, value.dtype, value.shape[1:]

    def read(start: int, stop: int) -> np.ndarray:
        file.seek(start * step)
        file.readinto(found := np.empty((stop - start, *shape), dtype))
        return found

    return read


def _floor(path: Path, value: np.ndarray) -> Open:
    """A copy from a mapped file, with nothing checked."""
    value.tofile(path)

    def open_() -> Read:
        mapped = np.asarray(np.memmap(path, value.dtype, "r", shape=value.shape))
        return lambda start, stop: mapped[start:stop].copy()

    return open_


def _h5py(path: Path, value: np.ndarray) -> Open:
    """A contiguous dataset for each element, which is its quickest layout, and checks nothing."""
    h5py = import_module("h5py")
    with h5py.File(path, "w") as file:
        file["0/x"] = value

    def open_() -> Read:
        stored = h5py.File(path)["0/x"]
        return lambda start, stop: stored[start:stop]

    return open_


def _lance(path: Path, value: np.ndarray) -> Open:
    """A blob, read with no buffer."""
    lance, pa = import_module("lance"), import_module("pyarrow")
    table = pa.table([lance.blob_array([value.tobytes()])], pa.schema([lance.blob_field("x")]))
    lance.write_dataset(table, path, data_storage_version="2.2")
    take = lambda: lance.dataset(path).take_blobs("x", indices=[0], buffer_size=0)  # noqa: E731
    return lambda: _through(take()[0], value)


def _lengths(bench: Bench) -> Iterator[Row]:
    """Against the same rows in Arrow's own file, mapped, whose offsets are not checked."""
    pa, compute = import_module("pyarrow"), import_module("pyarrow.compute")
    for data in bench.workloads("tokens"):
        path, arrow = bench.scratch(), bench.scratch()
        with colsnap.Writer(path) as writer:
            for batch in data.batches():
                writer.write_batch(data.workload.nest(batch))
        table = colsnap.open(path).to_arrow()
        with pa.ipc.new_file(str(arrow), table.schema) as file:
            file.write_table(table)

        def from_arrow(arrow: Path = arrow) -> np.ndarray:
            column = pa.ipc.open_file(pa.memory_map(str(arrow))).read_all()["tokens"]
            return compute.list_value_length(column).to_numpy().astype(np.int64, copy=False)

        def from_colsnap(path: Path = path) -> np.ndarray:
            return colsnap.open(path).lengths("tokens")

        expect(from_colsnap(), from_arrow(), "lengths")
        samplers = {
            "colsnap": partial(seconds, from_colsnap),
            "floor": partial(seconds, from_arrow),
        }
        yield Row(f"open, lengths of {data.count:,} rows", data.name, bench.race(samplers))
        del table
        gc.collect()
        system.evict(path)
        before = system.bytes_read()
        from_colsnap()
        figures, bound = system.bytes_read() - before, {"the bound": 16 * data.count + SLACK}
        target = [within(1, "the bound")]
        yield Row("lengths, from the disk", data.name, {"colsnap": figures}, target, bound, "B")
        shutil.rmtree(path)
        arrow.unlink()
