"""The thread behind `iterate(prefetch=...)`.

A Ctrl-C can land between any two lines of the caller's thread, and leaves the locks of a
`Condition` or an `Event` held if it lands inside them. So the two threads share only two
`SimpleQueue`s, whose operations either happen whole or not at all:

    caller  <-- ready:  items, and last the exception that ends them --  thread
            --- taken:  the size of each item taken, or else "stop" -->
"""

from __future__ import annotations

import _thread
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Draws `items` on a thread, until the sizes of those that wait add up to `depth`.

    The thread ends with the items, at `stop`, or when this object is dropped. Once `next` has
    raised, for whatever reason, the object is spent.
    """

    def __init__(self, items: Iterator[T], size: Callable[[T], int], depth: int) -> None:
        self._size = size
        self._ready: SimpleQueue[T | BaseException] = SimpleQueue()
        self._taken: SimpleQueue[object] = SimpleQueue()
        self._thread = threading.Thread(
            target=_fill,
            args=(items, size, depth, self._ready, self._taken, weakref.ref(self, self._taken.put)),
            name="colsnap-prefetch",
            daemon=True,
        )

    def start(self) -> None:
        """Start the thread."""
        # `Thread.start` uses an `Event`, so it runs on a bare thread, which no signal interrupts.
        _thread.start_new_thread(_launch, (self._thread, self._ready))

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            try:
                raise item
            finally:
                del item  # its traceback holds this frame, which would make a cycle
        self._taken.put(self._size(item))
        return item

    def stop(self) -> None:
        """Have the thread end after the item that it is drawing, and wake a caller that waits."""
        self._taken.put(None)
        self._ready.put(StopIteration())

    def join(self) -> None:
        """Wait for the thread to end."""
        if self._thread.is_alive():
            self._thread.join()


def _launch(thread: threading.Thread, ready: SimpleQueue[T | BaseException]) -> None:
    try:
        thread.start()
    except RuntimeError as error:  # the process may have no more threads
        ready.put(error.with_traceback(None))


def _fill(
    items: Iterator[T],
    size: Callable[[T], int],
    room: int,
    ready: SimpleQueue[T | BaseException],
    taken: SimpleQueue[object],
    _owner: object,  # a weak reference, which has to stay alive for its callback to say "stop"
) -> None:
    try:
        while True:
            while room <= 0 or not taken.empty():
                if not isinstance(freed := taken.get(), int):
                    return
                room += freed
            item = next(items)
            room -= size(item)
            ready.put(item)
            del item  # the caller may be done with it long before there is room for another
    except BaseException as ending:  # StopIteration too: the caller gets it in its turn
        ready.put(ending)
        del ready  # the traceback holds this frame, which would make a cycle
