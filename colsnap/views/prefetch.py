"""Reading ahead on a thread."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Draws `items` on a thread, until the sizes of those that wait add up to `depth`."""

    def __init__(self, items: Iterator[T], size: Callable[[T], int], depth: int) -> None:
        self._size, self._room = size, depth
        self._waiting: deque[T] = deque()
        self._ending: BaseException | None = None
        self._changed = threading.Condition()
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._fill, args=(items,), name="colsnap-prefetch", daemon=True
        )
        self._thread.start()

    @property
    def inherited(self) -> bool:
        """Whether this came through a fork, which leaves the thread behind."""
        return self._process != os.getpid()

    def _fill(self, items: Iterator[T]) -> None:
        try:
            while self._ending is None:
                item = next(items)
                with self._changed:
                    if self._ending is None:
                        self._waiting.append(item)
                        self._room -= self._size(item)
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: self._room > 0 or self._ending is not None)
        except BaseException as ending:  # StopIteration too: the caller gets it in its turn
            with self._changed:
                self._ending = self._ending or ending
                self._changed.notify_all()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            while not self._waiting:
                if self._ending is not None:
                    raise self._ending
                self._changed.wait()
            item = self._waiting.popleft()
            self._room += self._size(item)
            self._changed.notify_all()
            return item

    def stop(self, *, wait: bool = False) -> None:
        """End the items now, for a caller that is waiting too. `wait` outlasts the last read."""
        if self.inherited:
            return
        with self._changed:
            self._ending = StopIteration()
            self._waiting.clear()
            self._changed.notify_all()
        if wait:
            self._thread.join()
