"""Reads that were begun when they were announced, and wait for whoever asks for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, Literal, TypeAlias, TypeVar

from colsnap.codecs.tensors import Array

T = TypeVar("T")

Need: TypeAlias = Literal["next", "later", "now", "hold", "drop"]
"""When announced elements are wanted.

    next    These very elements will be taken together, in this order, by this process.
    later   They are a block, all of which will be taken a few at a time, by any process.
    now     That block's turn has come, so wait for the disk to finish it.
    hold    The same, and this process will take them, so keep them at hand.
    drop    It is done with a block that it held.
"""

_MAX_WAITING = 4  # an iterator has two at most, and one that is dropped leaves its last behind


class Ahead(Generic[T]):
    """Threads may share it. A read that is lost here is merely made again."""

    def __init__(self) -> None:
        self._waiting: dict[bytes, Callable[[], T]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def keep(self, asked: Array, finish: Callable[[], T]) -> None:
        """Hold on to what finishes the read of `asked`."""
        for key in list(self._waiting)[: 1 - _MAX_WAITING]:
            with suppress(KeyError):
                del self._waiting[key]
        self._waiting[asked.tobytes()] = finish

    def claim(self, asked: Array) -> Callable[[], T] | None:
        """What finishes the read of `asked`, if one was begun."""
        return self._waiting.pop(asked.tobytes(), None) if self._waiting else None


def in_turn(begun: Iterator[Callable[[], T]]) -> Callable[[], list[T]]:
    """Begin the first of some reads. Returns what finishes all, with two under way at a time."""
    first = [next(begun)]

    def finish() -> list[T]:
        found, current = [], first.pop()
        for following in begun:
            found.append(current())
            current = following
        return [*found, current()]

    return finish
