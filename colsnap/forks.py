"""Lets an object mend its copy in a forked child, where every other thread has vanished."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class Mendable(Protocol):
    """What holds a lock or a thread that a fork may leave unusable."""

    def _after_fork(self) -> None: ...


_living: set[weakref.ref[Mendable]] = set()


def mend_after_fork(thing: Mendable) -> None:
    """Have each child call `thing._after_fork()` first. This does not keep `thing` alive."""
    # Not a WeakSet, whose callback is Python code: a Ctrl-C that lands in a callback is lost.
    _living.add(weakref.ref(thing, _living.discard))


def _mend_all() -> None:
    for reference in _living.copy():
        if (thing := reference()) is not None:
            thing._after_fork()


os.register_at_fork(after_in_child=_mend_all)
