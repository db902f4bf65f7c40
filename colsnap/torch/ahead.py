"""A loader's thread, which makes batches and pins them while the model trains."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from colsnap.torch.batches import pinned
from colsnap.views.prefetch import Prefetcher


class Steps(NamedTuple):
    """Consecutive steps: the position after each, and what makes their values one by one."""

    ends: Sequence[int]
    values: Iterator[Any]
    seeds_globals: bool = False  # if so, only the model's own thread may make them

    def pinned(self) -> Steps:
        """The same steps, in page-locked memory."""
        return self._replace(values=map(pinned, self.values))


class Ahead:
    """Has about `depth` steps ready, from the first draw until `stop`.

    The first step is made by the caller, who has to wait for it anyway. So that is where workers
    are forked, and where a transform is watched.
    """

    def __init__(self, steps: Iterator[Steps], depth: int, pin: bool, singly: bool) -> None:
        made = _made(steps, singly)
        made = chain(list(islice(made, 1)), made)
        made = _with_grad_mode(made, torch.is_grad_enabled())
        if pin:
            made = _pinned(made, torch.cuda.current_device())
        self._thread: list[int] = []  # its identity, once it runs
        self.steps = Prefetcher(_noting_thread(made, self._thread), _count, depth)
        # This also runs at exit, before the interpreter would end the thread inside a library.
        self.stop: Callable[[], object] = weakref.finalize(self, _stop, self.steps, self._thread)
        self.steps.start()


def _count(steps: Steps) -> int:
    return len(steps.ends)


def _now(steps: Steps) -> Steps:
    """The steps with their values made, if this thread may make them."""
    return steps if steps.seeds_globals else steps._replace(values=iter(list(steps.values)))


def _made(all_steps: Iterator[Steps], singly: bool) -> Iterator[Steps]:
    for steps in all_steps:
        if singly and not steps.seeds_globals:
            for end, value in zip(steps.ends, steps.values, strict=True):
                yield Steps([end], iter([value]))
        else:
            yield _now(steps)


def _with_grad_mode(all_steps: Iterator[Steps], enabled: bool) -> Iterator[Steps]:
    torch.set_grad_enabled(enabled)  # a new thread would not know of the caller's `no_grad`
    yield from all_steps


def _pinned(all_steps: Iterator[Steps], device: int) -> Iterator[Steps]:
    torch.cuda.set_device(device)  # a new thread would take memory on the first GPU
    for steps in all_steps:
        yield _now(steps.pinned())


def _noting_thread(steps: Iterator[Steps], thread: list[int]) -> Iterator[Steps]:
    thread.append(threading.get_ident())
    yield from steps


def _stop(prefetcher: Prefetcher[Steps], thread: list[int]) -> None:
    prefetcher.stop()
    if threading.get_ident() not in thread:  # a collection of garbage may bring it here itself
        prefetcher.join()
