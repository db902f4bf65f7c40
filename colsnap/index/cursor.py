"""A place in a stream of positions, which can be saved."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, Self

from colsnap.errors import UsageError
from colsnap.forks import mend_after_fork
from colsnap.index.identity import Identity
from colsnap.index.keys import whole
from colsnap.index.schedule import Schedule


def as_state(state: object) -> Mapping[str, Any]:
    """What a user gave as a saved state, if it looks like one."""
    if not isinstance(state, Mapping) or not {"data", "position"} <= state.keys():
        raise UsageError(f"expected a dict from state_dict(), found {state!r:.200}")
    return state


class Cursor:
    """A position in a stream. `identity` says which data, in which order.

    The position is the only truth, and changes in one assignment. Whatever else a subclass keeps
    must be a cache that it checks against the position, since a Ctrl-C or a fork can come between
    any two lines. The lock only makes threads take turns.
    """

    def __init__(self, schedule: Schedule, identity: Identity, position: int = 0) -> None:
        self._schedule, self._identity = schedule, identity
        self._position = self._clamped(position)
        self._renew_lock()
        mend_after_fork(self)

    def _renew_lock(self) -> None:
        # Reentrant, because a signal handler may use the cursor while its own thread is inside it.
        self._lock = threading.RLock()

    def _after_fork(self) -> None:
        self._renew_lock()  # a thread that held the old one is not there to release it

    @property
    def position(self) -> int:
        """How many elements all ranks together have passed, since the start of epoch 0."""
        return self._position

    @property
    def epoch(self) -> int:
        """The epoch that the next element belongs to."""
        return self._schedule.epoch_of(self._position)

    def _clamped(self, position: int) -> int:
        return position if self._schedule.stop is None else min(position, self._schedule.stop)

    def _move(self, position: int) -> None:
        """Jump to a position. The caller holds the lock."""
        self._position = position

    def _undo_step(self, start: int, end: int | None) -> None:
        """Take back a step whose value never reached the caller. `end` is None if none was made.

        Python raises a pending Ctrl-C just after it releases the lock, which is after the step.
        """
        if end is not None:
            with self._lock:
                if self._position == end:  # or another thread has gone on, and must not repeat
                    self._position = start

    def skip(self, count: int) -> Self:
        """Pass over `count` elements, counted over all ranks, without reading them."""
        count = whole("the count to skip", count)
        with self._lock:
            self._move(self._clamped(self._position + count))
        return self

    def skip_steps(self, steps: int) -> Self:
        """Pass over as many batches as this rank would yield, without reading them."""
        steps = whole("steps", steps)
        with self._lock:
            self._move(self._schedule.after(self._position, steps))
        return self

    def state_dict(self) -> dict[str, Any]:
        """The position and what it is a position in, as a small dict that JSON can hold."""
        # No lock, so that saving never waits for a thread that is inside a slow `next`.
        return self._state_at(self._position)

    def _state_at(self, position: int) -> dict[str, Any]:
        return {**self._identity, "position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, whatever batch size and world size it was saved under."""
        position = self._position_in(as_state(state), self._identity)
        with self._lock:
            self._move(position)

    def _position_in(self, state: Mapping[str, Any], identity: Identity) -> int:
        """A state's position, if a cursor with this identity can go on from it."""
        identity.check(state)
        position = whole("a state's position", state["position"])
        if position != self._clamped(position):
            raise UsageError(
                f"the state is in epoch {self._schedule.epoch_of(position)}, past the end of this "
                "iterator: pass the epoch and epochs of the run that saved it"
            )
        return position

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._renew_lock()
        mend_after_fork(self)


class Splits(Cursor):
    """Ranges of element numbers, each handed out once, from `Dataset.splits`."""

    def __init__(self, schedule: Schedule, identity: Identity) -> None:
        if schedule.world_size > 1:  # ranks move at their own pace, so each has its own state
            ranks = {"rank": schedule.rank, "world_size": schedule.world_size}
            identity = identity.plus({**ranks, "size": schedule.batch_size})
        super().__init__(schedule, identity)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> range:
        start, end = 0, None
        try:
            with self._lock:
                start = self._position
                if (run := self._schedule.run(start, 1)) is None:
                    self._position = self._schedule.count
                    raise StopIteration
                split = range(run.offset, run.offset + run.size)
                self._position = end = run.end
                return split
        except BaseException:
            self._undo_step(start, end)
            raise

    def reset(self) -> None:
        """Start again from the first range."""
        with self._lock:
            self._move(0)
