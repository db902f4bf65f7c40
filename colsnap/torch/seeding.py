"""The random numbers that a user's `collate` and `transform` find, given a batch's label."""

from __future__ import annotations

import random
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from xxhash import xxh3_128_digest, xxh3_128_intdigest

from colsnap.errors import UsageError
from colsnap.index.seeds import making_batch

Seeded: TypeAlias = Callable[[str], AbstractContextManager[None]]


def _without_globals(label: str) -> AbstractContextManager[None]:
    return making_batch(xxh3_128_intdigest(label.encode()))


@contextmanager
def with_globals(label: str) -> Iterator[None]:
    """Seed the global generators for a while. The model then finds them as it left them."""
    generator = torch.default_generator  # torch.manual_seed would reseed the GPUs too
    saved = random.getstate(), np.random.get_state(), generator.get_state()
    seeds = struct.unpack("<IIQ", xxh3_128_digest(label.encode()))
    generator.manual_seed(seeds[0])
    np.random.seed(seeds[1])
    random.seed(seeds[2])
    try:
        with _without_globals(label):
            yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        generator.set_state(saved[2])


def for_a_thread() -> Seeded:
    """For batches that are made while the model draws from the global generators.

    The first is made while it waits. Only then can a draw be told from the model's own.
    """
    first = iter([_refusing_globals])
    return lambda label: next(first, _without_globals)(label)


@contextmanager
def _refusing_globals(label: str) -> Iterator[None]:
    with with_globals(label):
        before = _global_states()
        yield
        drawn = [name for name, state in _global_states().items() if state != before[name]]
    if drawn:
        raise UsageError(
            f"collate or transform drew from the global generator of {' and '.join(drawn)}, which "
            "a thread shares with the model, so a resume could not repeat it: draw from "
            "colsnap.torch.batch_rng(), or pass num_workers= in place of prefetch="
        )


def _global_states() -> dict[str, Any]:
    _, keys, *rest = np.random.get_state()
    return {
        "random": random.getstate(),
        "NumPy": (np.asarray(keys).tobytes(), rest),
        "torch": torch.default_generator.get_state().numpy().tobytes(),
    }
