"""One stream of positions, and the steps in which ranks share it.

Position `p` is offset `p % count` of epoch `p // count`. What a step takes depends only on how
many positions the epoch has left, so a position is all that there is to save.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.errors import UsageError
from colsnap.index.keys import whole

_UNEVEN = ("error", "drop", "repeat", "allow")


@dataclass(slots=True)
class Run:
    """One rank's share of consecutive steps that are alike, all in one epoch."""

    position: int  # of the stream, before the first step
    stride: int  # how far each step moves the stream
    steps: int
    epoch: int
    offset: int  # in the epoch, of the rank's first element
    size: int  # how many elements the rank takes in each step
    dropped: int = field(default=0, kw_only=True)  # positions of a last step that no rank takes

    @property
    def end(self) -> int:
        """The position after the last step."""
        return self.position + self.steps * self.stride

    def ends(self) -> Sequence[int]:
        """The position after each step."""
        return range(self.position + self.stride, self.end + 1, self.stride)

    def firsts(self) -> Sequence[int]:
        """The offset of the rank's first element in each step."""
        return range(self.offset, self.offset + self.steps * self.stride, self.stride)

    def bounds(self) -> Sequence[int]:
        """Where each step starts among the rank's elements of all the steps, and the end."""
        return range(0, self.steps * self.size + 1, self.size)

    def part(self, first: int, most: int) -> Run:
        """Up to `most` of the steps, from the one numbered `first`."""
        moved, steps = first * self.stride, min(most, self.steps - first)
        position, offset = self.position + moved, self.offset + moved
        return Run(
            position, self.stride, steps, self.epoch, offset, self.size, dropped=self.dropped
        )

    def rows(self, first: int, most: int) -> slice:
        """Where the elements of that `part` are among the rank's elements of all the steps."""
        return slice(first * self.size, (first + most) * self.size)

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

    def _odd(self, position: int) -> int:
        """How many ranks have something in the epoch's last step, if not all of them can."""
        left = self._left(position)
        if self.drop_last or (self.batch_size > 1 and left >= self.world_size):
            return 0
        return left % self.world_size

    def _used(self, position: int) -> int:
        """How many of the positions that the epoch has left are not dropped."""
        left = self._left(position)
        if self.drop_last:
            return left - left % (self.batch_size * self.world_size)
        return left - self._odd(position) if self.uneven == "drop" else left

    def _steps(self, position: int) -> int:
        """How many steps the epoch has left."""
        return -(-self._used(position) // (self.batch_size * self.world_size))

    def _own_steps(self, position: int) -> int:
        """As `_steps`, less a last step that has no element for this rank."""
        lacks_last = self.uneven == "allow" and 0 < self._odd(position) <= self.rank
        return self._steps(position) - lacks_last

    def _batching(self) -> str:
        return f"batches of {self.batch_size}"

    def check(self, position: int) -> None:
        """Raise, on all ranks alike, unless every epoch from `position` on can be run."""
        if self.stop is None and not self._steps(0):
            raise UsageError(
                f"{self.count} elements are too few for one step of {self.world_size} ranks in "
                f"{self._batching()}, so endless epochs would yield nothing"
            )
        if self.uneven != "error" or (self.stop is not None and position >= self.stop):
            return
        for start in (position,) if position + self._left(position) == self.stop else (position, 0):
            if self._odd(start):
                left = self._left(start)
                raise UsageError(
                    f"{self.world_size} ranks cannot take equally many steps over the {left} "
                    f"elements left in an epoch, in {self._batching()}: "
                    "pass uneven='drop', 'repeat' or 'allow'"
                )

    def steps_from(self, position: int) -> int | None:
        """How many steps this rank has left. None if there is no end."""
        self.check(position)
        if self.stop is None:
            return None
        if position >= self.stop:
            return 0
        later_epochs = (self.stop - position - self._left(position)) // self.count
        return self._own_steps(position) + later_epochs * self._own_steps(0)

    def after(self, position: int, steps: int) -> int:
        """Where the stream stands once this rank has taken some steps, or all that it has."""
        self.check(position)
        while steps and (run := self.run(position, steps)):
            position, steps = run.end, steps - run.steps
            if not position % self.count and (each := self._own_steps(0)):
                epochs = max(0, steps - 1) // each
                position, steps = position + epochs * self.count, steps - epochs * each
        return position if self.stop is None or not steps else self.stop

    def run(self, position: int, most: int) -> Run | None:
        """This rank's next steps, `most` at the most. None if it has no more."""
        if not self._own_steps(position):
            position += self._left(position)
        if not self._own_steps(position) or (self.stop is not None and position >= self.stop):
            return None
        return self._run(position, most)

    def _run(self, position: int, most: int) -> Run:
        """`run`, where this rank has a step left in the epoch."""
        (epoch, offset), left = divmod(position, self.count), self._left(position)
        size, ranks = self.batch_size, self.world_size
        used, steps, full = self._used(position), self._steps(position), size * ranks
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
        stride = taken if borrows else left
        return Run(position, stride, 1, epoch, offset, size, dropped=stride - taken)
