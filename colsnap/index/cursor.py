"""One stream of positions, the steps in which ranks share it, and a place in it that can be saved.

Position `p` is offset `p % count` of epoch `p // count`. What a step takes depends only on how
many positions the epoch has left, so a position is all that there is to save.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.errors import UsageError
from colsnap.forks import mend_after_fork

TRAINER_KEY = "trainer"
"""The key under which a state holds a trainer's own count. It has no bearing on the order."""

_UNEVEN = ("error", "drop", "repeat", "allow")


def whole(name: str, value: Any, least: int = 0) -> int:
    """An argument that must be an integer of at least `least`."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name} must be an integer of at least {least}, found {value!r:.80}")


class Run(NamedTuple):
    """One rank's share of consecutive steps that are alike, all in one epoch."""

    position: int  # of the stream, before the first step
    stride: int  # how far each step moves the stream
    steps: int
    epoch: int
    offset: int  # in the epoch, of the rank's first element
    size: int  # how many elements the rank takes in each step

    @property
    def end(self) -> int:
        """The position after the last step."""
        return self.position + self.steps * self.stride

    def part(self, first: int, most: int) -> Run:
        """Up to `most` of the steps, from the one numbered `first`."""
        position, stride, steps, epoch, offset, size = self
        moved = first * stride
        return Run(position + moved, stride, min(most, steps - first), epoch, offset + moved, size)

    def offsets(self) -> Array:
        """The offsets of the rank's elements, step after step."""
        if self.steps == 1 or self.stride == self.size:
            return np.arange(self.offset, self.offset + self.steps * self.size)
        firsts = self.offset + self.stride * np.arange(self.steps)
        return (firsts[:, None] + np.arange(self.size)).ravel()


@dataclass(frozen=True)
class Schedule:
    """Cuts epochs of `count` positions into steps, up to the position `stop` or for ever."""

    count: int
    stop: int | None
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    uneven: str = "error"

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("rank", 0), ("world_size", 1)):
            vars(self)[name] = whole(name, getattr(self, name), least)
        if self.rank >= self.world_size:
            raise UsageError(f"rank must be below world_size {self.world_size}, found {self.rank}")
        if self.uneven not in _UNEVEN:
            raise UsageError(f"uneven must be one of {_UNEVEN}, found {self.uneven!r}")

    def epoch_of(self, position: int) -> int:
        """The epoch that a position is in."""
        return position // max(1, self.count)

    def _left(self, position: int) -> int:
        """How many positions there are from this one to the end of its epoch."""
        return self.count and self.count - position % self.count

    def _odd(self, left: int) -> int:
        """How many of an epoch's last `left` positions cannot be shared among all ranks."""
        if self.drop_last or (self.batch_size > 1 and left >= self.world_size):
            return 0
        return left % self.world_size

    def _used(self, left: int) -> int:
        """How many of an epoch's last `left` positions are not dropped."""
        if self.drop_last:
            return left - left % (self.batch_size * self.world_size)
        return left - self._odd(left) if self.uneven == "drop" else left

    def _steps(self, left: int) -> int:
        """How many steps an epoch's last `left` positions make."""
        return -(-self._used(left) // (self.batch_size * self.world_size))

    def _own_steps(self, left: int) -> int:
        """As `_steps`, less a last step that has no element for this rank."""
        return self._steps(left) - (self.uneven == "allow" and 0 < self._odd(left) <= self.rank)

    def check(self, position: int) -> None:
        """Raise, on all ranks alike, unless every epoch from `position` on can be run."""
        if self.stop is None and not self._steps(self.count):
            raise UsageError(
                f"{self.count} elements are too few for one step of {self.world_size} x "
                f"{self.batch_size}, so endless epochs would yield nothing"
            )
        if self.uneven != "error" or (self.stop is not None and position >= self.stop):
            return
        first = self._left(position)
        for left in (first,) if position + first == self.stop else (first, self.count):
            if self._odd(left):
                raise UsageError(
                    f"{self.world_size} ranks cannot take equally many steps over the {left} "
                    f"elements left in an epoch, in batches of {self.batch_size}: "
                    "pass uneven='drop', 'repeat' or 'allow'"
                )

    def steps_from(self, position: int) -> int | None:
        """How many steps this rank has left. None if there is no end."""
        self.check(position)
        if self.stop is None:
            return None
        if position >= self.stop:
            return 0
        left = self._left(position)
        later_epochs = (self.stop - position - left) // self.count
        return self._own_steps(left) + later_epochs * self._own_steps(self.count)

    def after(self, position: int, steps: int) -> int:
        """Where the stream stands once this rank has taken some steps, or all that it has."""
        self.check(position)
        while steps and (run := self.run(position, steps)):
            position, steps = run.end, steps - run.steps
            if not position % self.count and (each := self._own_steps(self.count)):
                epochs = max(0, steps - 1) // each
                position, steps = position + epochs * self.count, steps - epochs * each
        return position if self.stop is None or not steps else self.stop

    def run(self, position: int, most: int) -> Run | None:
        """This rank's next steps, `most` at the most. None if it has no more."""
        left = self._left(position)
        if not self._own_steps(left):
            position, left = position + left, self.count
        if not self._own_steps(left) or (self.stop is not None and position >= self.stop):
            return None
        epoch, offset = divmod(position, self.count)
        size, ranks = self.batch_size, self.world_size
        used, steps, full = self._used(left), self._steps(left), size * ranks
        # If the last step would leave a rank with nothing, the last two share their elements.
        borrows = size > 1 and steps > 1 and 0 < used % full < ranks
        if plain := steps - borrows - (left % full > 0):
            return Run(position, full, min(most, plain), epoch, offset + self.rank * size, size)
        taken = -(-used // 2) if borrows else used
        size, extra = divmod(taken, ranks)
        if size or self.rank < extra:
            offset += self.rank * size + min(self.rank, extra)
            size += self.rank < extra
        else:  # uneven="repeat" starts on the epoch again
            offset, size = (offset + self.rank) % self.count, 1
        # The last step also passes over whatever is dropped.
        return Run(position, taken if borrows else left, 1, epoch, offset, size)


class Cursor:
    """A position in a stream. `identity` says which data, in which order.

    The position is the only truth, and changes in one assignment. Whatever else a subclass keeps
    must be a cache that it checks against the position, since a Ctrl-C or a fork can come between
    any two lines. The lock only makes threads take turns.
    """

    def __init__(self, schedule: Schedule, identity: dict[str, Any], position: int = 0) -> None:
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
        return {**self._identity, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, whatever batch size and world size it was saved under."""
        if not isinstance(state, Mapping) or not {"data", "position"} <= state.keys():
            raise UsageError(f"expected a dict from state_dict(), found {state!r:.200}")
        # Keys that only the state has must agree too: a mix or a later release wrote them.
        for key in {**self._identity, **state}:
            if key in ("position", TRAINER_KEY):
                continue
            if (saved := state.get(key)) != (mine := self._identity.get(key)):
                what = "other data" if key == "data" else "another order"
                raise UsageError(
                    f"the state was saved for {what}: its {key} is {saved!r}, and here it is "
                    f"{mine!r}"
                )
        position = whole("a state's position", state["position"])
        if position != self._clamped(position):
            raise UsageError(
                f"the state is in epoch {self._schedule.epoch_of(position)}, past the end of this "
                "iterator: pass the epoch and epochs of the run that saved it"
            )
        with self._lock:
            self._move(position)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._renew_lock()
        mend_after_fork(self)


class Splits(Cursor):
    """Ranges of element numbers, each handed out once, from `Dataset.splits`."""

    def __init__(self, schedule: Schedule, identity: dict[str, Any]) -> None:
        if schedule.world_size > 1:  # ranks move at their own pace, so each has its own state
            ranks = {"rank": schedule.rank, "world_size": schedule.world_size}
            identity = {**identity, **ranks, "size": schedule.batch_size}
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
