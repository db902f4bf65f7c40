"""Two tables to curate, a million documents and ten million small rows, in each store."""

from __future__ import annotations

import sysconfig
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

import colsnap
from bench.harness import QUICK_DIVISOR

LABELS = 1000
_BATCH = 1 << 16


def documents(quick: bool) -> pa.Table:
    """Passages of Python's standard library, of about 500 bytes. A tenth repeat an earlier one."""
    count, random = 1_000_000 // (QUICK_DIVISOR if quick else 1), np.random.default_rng(0)
    text = pa.array(passages(random, count, 6, 8000), pa.large_string(), size=count)
    return _with_numbers(random, count).append_column("text", text)


def passages(random: np.random.Generator, count: int, log_size: float, most: int) -> Iterator[str]:
    """Stretches of the standard library, of about `exp(log_size)` characters. A tenth repeat."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = b"".join(file.read_bytes() for file in files).decode("ascii", "ignore")
    sizes = random.lognormal(log_size, 0.7, count).clip(40, most).astype(int)
    starts = random.integers(0, len(corpus) - most, count)
    own = np.arange(count)
    own = np.where(random.random(count) < 0.1, random.integers(0, own + 1), own)
    spans = zip(starts[own].tolist(), (starts + sizes)[own].tolist(), strict=True)
    return (corpus[start:stop] for start, stop in spans)


def small_rows(quick: bool) -> pa.Table:
    """Rows of 30 bytes or so, with a `user` that comes ten times on average."""
    count, random = 10_000_000 // (QUICK_DIVISOR if quick else 1), np.random.default_rng(0)
    users = pa.array(random.integers(0, count // 10, count)).cast(pa.string())
    named = compute.binary_join_element_wise("user", users, "-")
    return _with_numbers(random, count).append_column("user", named)


def _with_numbers(random: np.random.Generator, count: int) -> pa.Table:
    ids, labels = random.permutation(count), random.integers(0, LABELS, count, np.int32)
    return pa.table({"id": ids, "label": labels, "score": random.random(count, np.float32)})


TABLES: dict[str, Callable[[bool], pa.Table]] = {"docs": documents, "rows": small_rows}


def write(store: str, table: pa.Table, path: Path) -> Path:
    """Stores a table in "colsnap", "lance" or "datasets", or for "floor" in an Arrow file."""
    batches = pa.Table.from_batches(table.to_batches(_BATCH))
    if store == "colsnap":
        colsnap.convert(batches, path, progress=False)
    elif store == "lance":
        import_module("lance").write_dataset(batches, path)
    elif store == "datasets":
        datasets = import_module("datasets")
        datasets.disable_progress_bars()
        datasets.Dataset(batches, fingerprint="corpus").save_to_disk(path)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    return path
