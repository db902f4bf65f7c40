"""The random generator of the batch that a loader is making.

It belongs to the thread that makes the batch. The global generators cannot serve there, since the
model draws from them at the same time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np

_current: ContextVar[Callable[[], np.random.Generator] | None] = ContextVar("rng", default=None)


@contextmanager
def making_batch(seed: int) -> Iterator[None]:
    """Have `batch_rng` give one generator with this seed, for a while."""
    token = _current.set(cache(lambda: np.random.default_rng(seed)))
    try:
        yield
    finally:
        _current.reset(token)


def batch_rng() -> np.random.Generator:
    """In a loader's `collate` or `transform`, a generator seeded from the batch's place.

    Anywhere else it is a new one, seeded by a draw from NumPy's global generator.
    """
    if current := _current.get():
        return current()
    return np.random.default_rng(np.random.randint(1 << 32, size=4, dtype=np.uint32))
