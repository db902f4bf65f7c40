"""A trainer's own count of epochs and steps, kept beside the position.

A trainer numbers each epoch, and ends it after `len` steps. Its count goes wrong after some
resumes: Accelerate starts again from 0, and Lightning keeps a number of steps that meant more or
fewer elements on other ranks. So a restored position overrules the count, and later epochs follow
on from it. Where the count would cut an epoch short, the resume is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from colsnap.errors import UsageError
from colsnap.index.cursor import whole

_ADVICE = "train on a colsnap.torch.Loader with the callback colsnap.torch.lightning.ExactResume()"


class Resume(NamedTuple):
    """A restored position, with the trainer's count when it was saved, if a trainer saved it."""

    position: int
    epoch: int | None = None
    steps: int = 0

    @classmethod
    def of(cls, position: int, record: Any) -> Resume:
        """From what `Tally.record` gave, or None."""
        if record is None:
            return cls(position)
        if not isinstance(record, list | tuple) or len(record) != 2:
            raise UsageError(f"expected an epoch and steps in the state, found {record!r:.80}")
        return cls(position, *(whole("a trainer's count", number) for number in record))


@dataclass
class Tally:
    """Follows a trainer through epochs of `length` elements.

    Attributes:
        epoch: the trainer's number for the present epoch. None if no trainer has named one.
        resume: what was restored, until a loop of the trainer's goes on from it.
        held: how many batches the trainer draws ahead of the one that it trains on.
        unfinished: how many more it has drawn and not finished, if an adapter can tell.
        state_lost: whether a mix joined the trainer after its first epoch, and with no state.
    """

    length: int
    endless: bool
    epoch: int | None = None
    resume: Resume | None = None
    held: int = 0
    unfinished: Callable[[], int] = int
    state_lost: bool = False
    _checked: bool = False  # whether the trainer's count of steps fits the restored position
    _shift: int = 0  # from the trainer's numbers to ours
    _steps_before: int = 0  # that the trainer had counted when the loop began

    def record(self, taken: int) -> list[int]:
        """The trainer's epoch and steps for a state, once the loop has taken some steps."""
        return [self.epoch or 0, self._steps_before + taken]

    def restored(self, resume: Resume) -> None:
        """Take in a state that was loaded."""
        self.resume, self.state_lost, self._checked = resume, False, False

    def recount(self, steps: int) -> None:
        """Take in that an adapter has set the trainer's count of steps to fit the position."""
        assert self.resume
        self.resume, self._checked = self.resume._replace(steps=steps), True

    def loop_begins(self, start: int) -> None:
        """Take in the first draw of a loop."""
        if self.state_lost:
            raise UsageError(
                f"the trainer is in epoch {self.epoch}, but gave this mix no state, so it would "
                f"repeat its first elements: {_ADVICE}"
            )
        if self.epoch is not None:
            if self.resume:
                self._shift = start // self.length - self.epoch
            self.resume = None

    def mix_epoch_begins(self, epoch: int, drawn: int) -> None:
        """Take in the trainer's next epoch of a mix, whose running loop has `drawn` batches."""
        if self.epoch is None:
            self.held = drawn  # before its first epoch it has trained on nothing
            self.state_lost = epoch > 0 and not self.resume
        self.epoch = epoch

    def check_room(self, epoch: int, left: int, steps_in_epoch: int) -> None:
        """Raise if the resumed trainer will end its epoch before the steps that are `left`."""
        assert self.resume
        position, saved_epoch, steps = self.resume
        if self._checked or saved_epoch is None:
            return
        if position % self.length:
            cut_short = epoch == saved_epoch and steps + left > steps_in_epoch
        else:
            cut_short = epoch > saved_epoch and 0 < steps < steps_in_epoch
        if cut_short:
            raise UsageError(
                f"the trainer counts {steps} steps of an epoch that now has {steps_in_epoch}, and "
                f"would pass over elements; to resume on other ranks or batch sizes, {_ADVICE}"
            )
        self._checked = True

    def epoch_begins(self, epoch: int) -> tuple[int, bool]:
        """Where the loop for the trainer's epoch starts, and whether that epoch is already over."""
        self.epoch, self._steps_before = epoch, 0
        if not self.resume:
            return max(0, epoch + self._shift) * self.length, False
        start, saved_epoch, steps = self.resume
        over = False
        if saved_epoch is not None and epoch > saved_epoch:  # it ended that one, early or not
            start += -start % self.length
        elif saved_epoch == epoch:
            over, self._steps_before = steps > 0 and not start % self.length, steps
        return start, over
