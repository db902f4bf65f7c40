"""Timing on a noisy machine: stores take turns, and the median counts."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any

Sampler = Callable[[], float]  # does its own set-up, and returns one measurement


def race(samplers: Mapping[str, Sampler], rounds: int, budget: float) -> dict[str, float]:
    """Each sampler's median over the rounds. One that has used `budget` seconds sits out."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    spent = dict.fromkeys(samplers, 0.0)
    names = list(samplers)
    gc.freeze()  # or a store's collections would walk the harness's data and TensorFlow's modules
    for turn in range(rounds):
        for name in names if turn % 2 else reversed(names):  # nobody always follows the same store
            if not samples[name] or spent[name] < budget:
                start = perf_counter()
                samples[name].append(samplers[name]())
                spent[name] += perf_counter() - start
    gc.unfreeze()
    return {name: statistics.median(values) for name, values in samples.items()}


def seconds(work: Callable[..., Any], *args: Any) -> float:
    start = perf_counter()
    work(*args)
    return perf_counter() - start


def seconds_each(work: Callable[[Any], Any], items: Iterable[Any], limit: float) -> float:
    """The mean time of `work` on an item, stopping early once `limit` seconds have passed."""
    count, start = 0, perf_counter()
    for item in items:
        work(item)
        count += 1
        if perf_counter() - start > limit:
            break
    return (perf_counter() - start) / count
