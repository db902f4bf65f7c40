"""Batches by a token budget beside other samplers by length, and draws beside a plain shuffle."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench import documents
from bench.harness import QUICK_DIVISOR, Bench
from bench.report import Row, faster, within
from bench.timing import seconds
from bench.workloads import expect

Epoch = Callable[[], Iterable[Any]]  # sets up anew, and gives an epoch's batches

COUNT, LONGEST, BATCH = 100_000, 2048, 256
BUDGET = {"budget": 16_384, "by": "input_ids", "shuffle": True}
LHOTSE_MOST = 100_000  # it takes seconds for these, and its time grows in proportion


def run(bench: Bench) -> Iterator[Row]:
    for scale in (1, 10):
        count = COUNT * scale // (QUICK_DIVISOR if bench.quick else 1)
        rows, path = documents.documents(count, bench.quick, LONGEST), bench.scratch()
        documents.write(path, rows)
        yield from _budgets(bench, path, rows)
        yield from _draws(bench, path, count)
        shutil.rmtree(path)


def _time(bench: Bench, epochs: dict[str, Epoch]) -> dict[str, float]:
    def drain(epoch: Epoch) -> None:
        for _ in epoch():
            pass

    return bench.race(
        {name: partial(seconds, drain, epoch) for name, epoch in epochs.items()}, 7, 4
    )


def _budgets(bench: Bench, path: Path, rows: list[np.ndarray]) -> Iterator[Row]:
    torch, name = import_module("colsnap.torch"), f"{len(rows):,}"
    lengths = colsnap.open(path).lengths("input_ids")
    samplers: dict[str, Epoch] = {"colsnap": lambda: torch.Sampler(colsnap.open(path), **BUDGET)}
    epochs: dict[str, Epoch] = {"colsnap": lambda: colsnap.open(path).iterate(**BUDGET, pad=True)}
    ours = list(samplers["colsnap"]())
    padded = next(iter(epochs["colsnap"]()))["input_ids"]
    expect(padded.values, _padded([rows[at] for at in ours[0]]), "colsnap")
    if find_spec("transformers") and find_spec("datasets"):
        made = _transformers(bench.scratch(), rows, len(rows) // len(ours))
        samplers["transformers"], epochs["transformers"] = made
    if find_spec("lhotse") and len(rows) <= LHOTSE_MOST:
        samplers["lhotse"], epochs["lhotse"] = _lhotse(rows)

    padding = {}
    for store, sampler in samplers.items():
        batches = list(sampler())
        expect(np.sort(np.concatenate(batches)), np.arange(len(rows)), store)
        held = sum(len(batch) * lengths[batch].max() for batch in batches)
        padding[store] = round(float(100 - 100 * lengths.sum() / held), 2)
    yield Row("budget: padding, %", name, padding, [within(1, "the bound")], {"the bound": 3}, "")
    yield Row("budget: an epoch's indices", name, _time(bench, samplers), [faster(2)])
    yield Row("budget: an epoch, padded", name, _time(bench, epochs), [faster(2)])
    loader = lambda: torch.Loader(colsnap.open(path), **BUDGET, pad=True)  # noqa: E731
    yield Row("budget: an epoch, padded, from a Loader", name, _time(bench, {"colsnap": loader}))

    state = colsnap.open(path).iterate(**BUDGET).skip_steps(len(ours) - 1).state_dict()

    def restored() -> Iterable[Any]:
        (steps := colsnap.open(path).iterate(**BUDGET, pad=True)).load_state_dict(state)
        return steps

    yield Row("budget: open, restore, one batch", name, _time(bench, {"colsnap": restored}))


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """The peers' collator. Quicker than their own, which go through lists or tensors."""
    padded = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded


def _transformers(path: Path, rows: list[np.ndarray], size: int) -> tuple[Epoch, Epoch]:
    """Batches of colsnap's mean size. The lengths are at hand, and the rows mapped from Arrow."""
    datasets, pa = import_module("datasets"), import_module("pyarrow")
    grouped = import_module("transformers.trainer_pt_utils").LengthGroupedSampler
    table, lengths = pa.table({"input_ids": pa.array(rows)}), list(map(len, rows))
    with pa.ipc.new_stream(str(path), table.schema) as file:
        file.write_table(table)

    def sampler() -> Iterator[list[int]]:
        order = list(grouped(size, lengths=lengths))
        return (order[at : at + size] for at in range(0, len(order), size))

    def epoch() -> Iterator[np.ndarray]:
        stored = datasets.Dataset.from_file(str(path)).with_format("numpy")
        return (_padded(stored[batch]["input_ids"]) for batch in sampler())

    return sampler, epoch


def _lhotse(rows: list[np.ndarray]) -> tuple[Epoch, Epoch]:
    """Thirty buckets, as its recipes use, over examples that are already in memory."""
    sampling, text = import_module("lhotse.dataset.sampling"), import_module("lhotse.cut.text")
    examples = [text.TextExample("", row, {"id": at}) for at, row in enumerate(rows)]

    def batches() -> Any:
        limit = sampling.base.TokenConstraint(max_tokens=BUDGET["budget"])
        return sampling.DynamicBucketingSampler(
            examples, constraint=limit, num_buckets=30, shuffle=True
        )

    return (
        lambda: ([one.id for one in batch] for batch in batches()),
        lambda: (_padded([one.tokens for one in batch]) for batch in batches()),
    )


def _draws(bench: Bench, path: Path, count: int) -> Iterator[Row]:
    """Weights that have nothing to do with the lengths, so that an epoch has as many bytes."""
    ds, rng = colsnap.open(path), np.random.default_rng(0)
    labels = rng.zipf(1.5, count).clip(max=1000)
    kinds = {"classes balanced": 1 / np.bincount(labels)[labels], "random": rng.random(count)}
    for kind, weights in kinds.items():
        epochs = {
            "colsnap": partial(ds.iterate, BATCH, weights=weights),
            "a shuffle": partial(ds.iterate, BATCH, shuffle=True),
        }
        figures = _time(bench, epochs)
        ours, target = {"colsnap": figures.pop("colsnap")}, [within(1.3, "a shuffle")]
        yield Row(f"weights: {kind}", f"{count:,}", ours, target, figures)
