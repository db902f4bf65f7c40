"""`map` with a tokenizer on two workers, beside `datasets` and the tokenizer alone."""

from __future__ import annotations

import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow as pa

import colsnap
from bench import corpora, system
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.system import Unavailable
from bench.timing import seconds
from bench.workloads import expect

WORKERS, MAP_BATCH = 2, 1000
DOCUMENTS = 500_000  # over 20 s for each store; fewer would mostly time the start of the workers


def run(bench: Bench) -> Iterator[Row]:
    if not find_spec("tokenizers"):
        raise Unavailable("tokenizers is not installed")
    figures = _tokenizing(bench, corpora.documents(bench.quick)[:DOCUMENTS])
    yield Row("map a tokenizer", "docs", figures, [faster(1)])
    yield Row("map a tokenizer, against no storing", "docs", figures, [within(1.1)])


def _tokenizing(bench: Bench, table: pa.Table) -> dict[str, float]:
    tokenizer, folder = import_module("tokenizers").ByteLevelBPETokenizer(), bench.scratch()
    texts = table["text"].to_pylist()
    batches = [texts[at : at + MAP_BATCH] for at in range(0, len(texts), MAP_BATCH)]
    tokenizer.train_from_iterator(texts[:20_000], 16_000, show_progress=False)
    encoder = import_module("tokenizers").Tokenizer.from_str(tokenizer.to_str())
    expected = encoder.encode(texts[-1]).ids
    folder.mkdir()

    def tokens(batch: Any) -> dict[str, Any]:
        return {"tokens": [one.ids for one in encoder.encode_batch_fast(batch["text"])]}

    def with_colsnap(source: Path, out: Path) -> None:
        ds = colsnap.open(source, "text")
        made = ds.map(tokens, out, batch_size=MAP_BATCH, workers=WORKERS, progress=False)
        expect((len(made), made[-1]["tokens"].tolist()), (len(texts), expected), "colsnap")

    def with_datasets(source: Path, out: Path) -> None:
        ds = import_module("datasets").load_from_disk(source).select_columns("text")
        out.mkdir()
        options = {"batched": True, "batch_size": MAP_BATCH, "num_proc": WORKERS}
        made = ds.map(tokens, remove_columns="text", cache_file_name=f"{out}/a.arrow", **options)
        system.sync(out)  # as colsnap has
        expect((len(made), made[-1]["tokens"]), (len(texts), expected), "datasets")

    def timed(work: Callable[[Path, Path], None], source: Path) -> float:
        taken = seconds(work, source, folder / "out")
        shutil.rmtree(folder / "out")
        return taken

    def alone() -> None:
        """Forked processes that have the texts already, and store nothing."""

        def share(first: int) -> None:
            for batch in batches[first::WORKERS]:
                tokens({"text": batch})

        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=share, args=(first,)) for first in range(WORKERS)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            expect(worker.exitcode, 0, "the tokenizer alone")

    samplers = {"floor": partial(seconds, alone)}
    for store, work in ("colsnap", with_colsnap), ("datasets", with_datasets):
        if store in bench.store_names:
            samplers[store] = partial(timed, work, corpora.write(store, table, folder / store))
    with patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):  # a worker has one core
        figures = bench.race(samplers, 3, 15)
    shutil.rmtree(folder)
    return figures
