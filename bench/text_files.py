"""Converting JSON Lines and CSV, against `datasets.load_dataset`, on one file and on many."""

from __future__ import annotations

import csv
import io
import json
import os
import random
import shutil
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import colsnap
from bench import system, timing
from bench.harness import QUICK_DIVISOR, Bench
from bench.report import Row, faster

FILES = 16
PIECE_BYTES = 2_000_000  # of distinct rows, which are repeated to fill the files
Make = Callable[[random.Random, int], dict[str, Any]]


@cache
def _vocabulary() -> tuple[list[str], list[float]]:
    """Words and their cumulative weights, with prose's share of accents, quotes and line ends."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(20_000)]
    words[20:26] = ["so,", "end.\n\n", '"said"', "café", "it\u2019s", "well."]
    return words, list(accumulate(1 / rank for rank in range(1, len(words) + 1)))


def _words(rng: random.Random, least: int, most: int) -> str:
    words, weights = _vocabulary()
    return " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(least, most)))


def _document(rng: random.Random, number: int) -> dict[str, Any]:
    url = f"https://example.com/{rng.getrandbits(48):x}"
    return {"id": number, "text": _words(rng, 50, 900), "url": url, "score": rng.random()}


def _chat(rng: random.Random, number: int) -> dict[str, Any]:
    roles = ["user", "assistant"] * rng.randint(1, 4)
    return {"id": number, "messages": [{"role": r, "content": _words(rng, 5, 150)} for r in roles]}


def _tool_chat(rng: random.Random, number: int) -> dict[str, Any]:
    row = _chat(rng, number)
    if rng.random() < 0.3:
        call = {"name": "search", "arguments": {"query": _words(rng, 2, 6), "limit": 5}}
        row["messages"][-1] |= {"content": None, "tool_calls": [call]}
    return row


def _tokens(rng: random.Random, number: int) -> dict[str, Any]:
    return {"id": number, "input_ids": rng.choices(range(50_000), k=rng.randint(50, 1000))}


def _table(rng: random.Random, number: int) -> dict[str, Any]:
    return {
        "id": number,
        "day": f"20{rng.randint(10, 24)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "city": rng.choice(["Lisbon", "Osaka", "Quito", "São Paulo", "Washington, D.C."]),
        "count": rng.randrange(1000),
        "price": round(rng.uniform(0, 500), 2),
        "rating": round(rng.uniform(1, 5), 1) if rng.random() < 0.9 else None,
        "x": rng.gauss(0, 1),
        "y": rng.gauss(0, 1),
    }


# The format, the rows, and the megabytes of all the files together.
CASES: dict[str, tuple[str, Make, int]] = {
    "documents": ("json", _document, 512),
    "chat": ("json", _chat, 256),
    "tool chat": ("json", _tool_chat, 128),
    "tokens": ("json", _tokens, 128),
    "table": ("json", _table, 128),
    "documents CSV": ("csv", _document, 256),
    "table CSV": ("csv", _table, 128),
}


def _piece(format: str, make: Make, size: int) -> tuple[bytes, bytes, int]:
    """A header, about `size` bytes of rows, and how many rows those are."""
    rng, text, count = random.Random(0), io.StringIO(), 0
    writer = csv.writer(text, lineterminator="\n")
    while text.tell() < size:
        row, count = make(rng, count), count + 1
        if format == "csv":
            writer.writerow(row.values())
        else:
            text.write(json.dumps(row, ensure_ascii=False) + "\n")
    return (",".join(row) + "\n").encode() * (format == "csv"), text.getvalue().encode(), count


def _write(folder: Path, format: str, files: int, header: bytes, rows: bytes, times: int) -> None:
    folder.mkdir()
    for at in range(files):
        with open(folder / f"{at:02}.{format.replace('json', 'jsonl')}", "wb") as file:
            file.writelines([header, *[rows] * (times // files)])
    system.sync(folder)


def _timed(bench: Bench, work: Callable[[Path], int], count: int, syncs: bool) -> float:
    """Times a conversion to a new folder. One that does not sync is charged for that too."""
    folder = bench.scratch()
    folder.mkdir()
    counts = []
    system.warm_memory(0 if bench.quick else 3 << 29)  # for any side's copies and files
    taken = timing.seconds(lambda: counts.append(work(folder / "out")))
    if not syncs:
        taken += timing.seconds(system.sync, folder)
    shutil.rmtree(folder)
    assert counts == [count]
    return taken


def _convert(source: Path, path: Path) -> int:
    return len(colsnap.convert(source, path, progress=False))


def _load(source: Path, format: str, processes: int | None, path: Path) -> int:
    import datasets

    files = sorted(map(str, source.iterdir()))
    options = {"cache_dir": str(path), "num_proc": processes}
    return len(datasets.load_dataset(format, data_files=files, split="train", **options))


def run(bench: Bench) -> Iterator[Row]:
    if not find_spec("datasets"):
        raise system.Unavailable("datasets is not installed")
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    cores, loaded = len(os.sched_getaffinity(0)), set()
    for name, (format, make, megabytes) in CASES.items():
        size = PIECE_BYTES // QUICK_DIVISOR if bench.quick else PIECE_BYTES
        header, rows, count = _piece(format, make, size)
        times = FILES if bench.quick else megabytes * 1_000_000 // PIECE_BYTES
        if format not in loaded:  # so that no timed run pays for an import
            loaded.add(format)
            _write(source := bench.scratch(), format, 1, header, rows, 1)
            _convert(source, bench.scratch())
            _load(source, format, None, bench.scratch())
        for files, factor in ((1, 1.5), (FILES, 2)):
            _write(source := bench.scratch(), format, files, header, rows, times)
            works = {"colsnap": partial(_convert, source)}
            works["datasets"] = partial(_load, source, format, None)
            if files > 1 and cores > 1:
                works["datasets, num_proc"] = partial(_load, source, format, min(cores, files))
            samplers = {
                who: partial(_timed, bench, work, count * times, who == "colsnap")
                for who, work in works.items()
            }
            what = "convert one file" if files == 1 else f"convert {files} files"
            yield Row(what, name, bench.race(samplers, rounds=3, budget=2), [faster(factor)])
            shutil.rmtree(source)
