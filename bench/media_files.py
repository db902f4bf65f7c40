"""Converting a folder of images and tars, against `datasets` and litdata's `optimize`."""

from __future__ import annotations

import io
import os
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench import system, timing
from bench.harness import QUICK_DIVISOR, Bench
from bench.report import Row, faster
from bench.workloads import WrongValue

COUNT, CLASSES, TARS = 10_000, 50, 4
SIZES = 5_000, 45_000  # of an image, in bytes. No side decodes them

Converter = Callable[[Path, Path], int]  # from a source to a new folder; gives the count


def run(bench: Bench) -> Iterator[Row]:
    os.environ.update(HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1")
    count = COUNT // (QUICK_DIVISOR if bench.quick else 1)
    for kind, save in (("imagefolder", _save_folder), ("webdataset", _save_tars)):
        sides: dict[str, Converter] = {"colsnap": _colsnap}
        if find_spec("datasets"):
            sides["datasets"] = partial(_datasets, kind, None)
            sides["datasets, 2 procs"] = partial(_datasets, kind, 2)
        save(warm_up := bench.scratch(), 2 * CLASSES)
        for convert in sides.values():  # so that no timed run pays for an import
            _seconds(bench, convert, warm_up, 2 * CLASSES)
        if find_spec("litdata"):
            sides["litdata"] = partial(_litdata, kind)
        save(source := bench.scratch(), count)
        system.sync(source)
        _check(source, bench.scratch(), count)
        samplers = {
            name: partial(_seconds, bench, side, source, count) for name, side in sides.items()
        }
        name = "images" if kind == "imagefolder" else "tars"
        yield Row("convert", name, bench.race(samplers, 5, 6), [faster(2)])
        shutil.rmtree(source)


def _images(count: int) -> Iterator[tuple[int, bytes]]:
    """Each image's class and bytes, in the order of the classes."""
    rng = np.random.default_rng(0)
    for number in range(count):
        yield number * CLASSES // count, b"\xff\xd8\xff" + rng.bytes(rng.integers(*SIZES))


def _save_folder(folder: Path, count: int) -> None:
    for number, (label, data) in enumerate(_images(count)):
        (folder / f"{label:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"{label:03}/{number:06}.jpg").write_bytes(data)


def _save_tars(folder: Path, count: int) -> None:
    folder.mkdir()
    images = enumerate(_images(count))
    for shard in range(TARS):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for _, (number, (label, data)) in zip(range(count // TARS), images, strict=False):
                for suffix, contents in (("jpg", data), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{number:06}.{suffix}")
                    member.size = len(contents)
                    tar.addfile(member, io.BytesIO(contents))


def _check(source: Path, path: Path, count: int) -> None:
    ds = colsnap.convert(source, path, progress=False)
    for element, expected in zip(ds, _images(count), strict=True):
        keys = ("label", "image") if "image" in element else ("cls", "jpg")
        if (int(element[keys[0]]), element[keys[1]]) != expected:
            raise WrongValue(f"{source} was converted wrongly")
    shutil.rmtree(path)


def _seconds(bench: Bench, convert: Converter, source: Path, count: int) -> float:
    """A peer is also charged for the sync of its result, which colsnap does itself."""
    (folder := bench.scratch()).mkdir()
    system.warm_memory(min(count * SIZES[1], 512 << 20))
    found: list[int] = []
    taken = timing.seconds(lambda: found.append(convert(source, folder)))
    if convert is not _colsnap:
        taken += timing.seconds(system.sync, folder / "out")
    if found != [count]:
        raise WrongValue(f"{convert} gave {found} elements, and not {count}")
    shutil.rmtree(folder)
    return taken


def _colsnap(source: Path, folder: Path) -> int:
    return len(colsnap.convert(source, folder / "out", progress=False))


def _datasets(kind: str, processes: int | None, source: Path, folder: Path) -> int:
    """Its cache of a folder holds only paths, so that is saved. Its cache of tars is a copy."""
    import datasets

    datasets.disable_progress_bars()
    cache = folder / ("cache" if kind == "imagefolder" else "out")
    options = {"cache_dir": str(cache), "num_proc": processes, "split": "train"}
    loaded = datasets.load_dataset(kind, data_dir=str(source), **options)
    if kind == "imagefolder":
        loaded.save_to_disk(folder / "out", num_proc=processes)
    return len(loaded)


def _litdata(kind: str, source: Path, folder: Path) -> int:
    import litdata

    for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
        os.environ[name] = str(folder / name)
    make = _image if kind == "imagefolder" else _samples
    with _silenced():
        litdata.optimize(
            make,
            sorted(map(str, source.rglob("*.*"))),
            output_dir=str(folder / "out"),
            chunk_bytes="64MB",
            num_workers=os.cpu_count(),
            start_method="fork",  # spares each worker seconds of imports
            verbose=False,
        )
    return len(litdata.StreamingDataset(str(folder / "out")))


def _image(path: str) -> dict[str, Any]:
    return {"image": Path(path).read_bytes(), "path": path, "label": int(Path(path).parent.name)}


def _samples(path: str) -> Iterator[dict[str, Any]]:
    with tarfile.open(path) as tar:
        members = iter(tar)
        for pair in zip(members, members, strict=True):
            jpg, cls = (tar.extractfile(member).read() for member in pair)
            yield {"key": pair[0].name, "jpg": jpg, "cls": cls}


@contextmanager
def _silenced() -> Iterator[None]:
    """Keeps what litdata's workers print out of the table."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
