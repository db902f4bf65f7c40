"""The threads that share a batch's images. The decoder and the resizer let go of the GIL."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

_MOST_BY_DEFAULT = 8  # about a tenth of a small image's time is spent holding the GIL
_MOST = 256


@cache
def _pool() -> ThreadPoolExecutor:
    """Its threads start as they are needed, and stay: new ones would slow a batch by a tenth."""
    return ThreadPoolExecutor(_MOST, "colsnap-images")


os.register_at_fork(after_in_child=_pool.cache_clear)


def default_threads() -> int:
    """One for each core that this process may use. A `DataLoader`'s workers share those."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
    return max(1, min(_MOST_BY_DEFAULT, cores // (worker.num_workers if worker else 1)))


def call_each(work: Callable[[int], None], count: int, threads: int) -> None:
    """Call `work` with each number, on this thread and others. The lowest that fails raises."""
    waiting, failures = deque(range(count)), dict[int, Exception]()

    def take_turns() -> None:
        with suppress(IndexError):  # none is left
            while True:
                number = waiting.popleft()
                try:
                    work(number)
                except Exception as error:
                    waiting.clear()
                    failures[number] = error

    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # the pool takes no work once the main thread has ended
            helpers.extend(_pool().submit(take_turns) for _ in range(min(threads, count) - 1))
        take_turns()
    finally:
        waiting.clear()  # after a Ctrl-C
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    if failures:
        raise failures.pop(min(failures))
