"""The pipeline cache against plain opens and writes, and a late append against the first."""

from __future__ import annotations

import os
import shutil
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench import system, timing
from bench.harness import Bench
from bench.report import Row, within
from bench.workloads import WrongValue

MAX_ELEMENTS = 400_000
VOCABULARY = {"a": 1, "b": 2}


def run(bench: Bench) -> Iterator[Row]:
    yield from _hits(bench)
    for data in bench.workloads():
        elements = list(data.resized(min(data.count, MAX_ELEMENTS)).elements())
        yield from _misses(bench, data.name, elements, data.nbytes)
    yield _checked_stream(bench)
    yield _appends(bench)


def _encode(text: str) -> Any:
    return np.array([VOCABULARY[word] for word in text.split()])


def _tokenized(source: Path, repeats: int) -> Iterator[Any]:
    for file in sorted(source.iterdir()):
        yield from [{"tokens": _encode(file.read_text())}] * repeats


def _hits(bench: Bench) -> Iterator[Row]:
    for files in 1, 1000:
        (source := bench.scratch()).mkdir()
        for number in range(files):
            (source / f"{number}.txt").write_text("a b a")
        yield _hit(bench, source, files)


def _hit(bench: Bench, source: Path, files: int) -> Row:
    root = bench.scratch()
    cached = colsnap.cache(root, inputs=[])(_tokenized)
    cached(source, 10)
    (entry,) = root.iterdir()

    def open_and_look() -> None:  # no key that covers the files can cost less
        colsnap.open(entry)
        for file in os.scandir(source):
            file.stat()

    def sampler(work: Callable[[], Any]) -> timing.Sampler:
        return lambda: timing.seconds_each(lambda _: work(), range(200), 0.1)

    works = {"colsnap": lambda: cached(source, 10), "open and stat": open_and_look}
    times = bench.race({name: sampler(work) for name, work in works.items()})
    if len(colsnap.list_cache(root)) != 1:
        raise WrongValue("a call that should have been a hit was computed again")
    figures, work = {"colsnap": times.pop("colsnap")}, f"cache hit, {files} input files"
    return Row(work, "", figures, [within(2, "open and stat")], times)


class _Elements:
    """A function whose elements are not hashed for its key, as if it read them from a file."""

    def __init__(self, elements: list[Any]) -> None:
        self._elements = elements

    def __call__(self) -> list[Any]:
        return self._elements

    def __colsnap_key__(self) -> int:
        return len(self._elements)


def _checked_stream(bench: Bench) -> Row:
    """Without a key, a first pass looks at the random generators around each element."""

    def sampler(**options: Any) -> timing.Sampler:
        def first_pass(path: Path) -> None:
            deque(colsnap.cache(path, **options)(_Elements(list(range(1000)))).stream(), 0)

        return lambda: timing.seconds(first_pass, bench.scratch())

    times = bench.race({"colsnap": sampler(inputs=[]), "with a key": sampler(key="bench")})
    figures = {"colsnap": times.pop("colsnap")}
    return Row("cache stream without a key, 1000 numbers", "", figures, [], times)


def _misses(bench: Bench, name: str, elements: list[Any], nbytes: int) -> Iterator[Row]:
    def cached(path: Path, **options: Any) -> Any:
        return colsnap.cache(path, **options)(_Elements(elements))

    def sampler(work: Callable[[Path], Any]) -> timing.Sampler:
        def sample() -> float:
            system.warm_memory(min(2 * nbytes, 512 << 20))
            taken = timing.seconds(work, path := bench.scratch())
            shutil.rmtree(path)
            return taken

        return sample

    works: dict[str, Callable[[Path], Any]] = {
        "write": lambda path: colsnap.write(path, elements),
        "cache miss": lambda path: cached(path, inputs=[])(),
        "cache stream with a key": lambda path: deque(cached(path, key="bench").stream(), 0),
    }
    times = bench.race({work: sampler(call) for work, call in works.items()}, 7, 4)
    plain = {"write": times.pop("write")}
    for work, taken in times.items():
        yield Row(work, name, {"colsnap": taken}, [within(1.1, "write")], plain)


def _appends(bench: Bench) -> Row:
    def append(path: Path) -> float:
        elements = [{"id": number, "tokens": np.arange(number)} for number in range(100)]
        return timing.seconds(lambda: colsnap.write(path, elements, mode="append"))

    long, count = bench.scratch(), 20 if bench.quick else 1000
    for _ in range(count):
        append(long)
    first, late = [], []
    for _ in range(15):
        append(fresh := bench.scratch())
        first.append(append(fresh))
        late.append(append(long))
    figures, baselines = (
        {"colsnap": statistics.median(late)},
        {"the first": statistics.median(first)},
    )
    return Row(f"append number {count}", "", figures, [within(3, "the first")], baselines)
