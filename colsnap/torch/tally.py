"""A trainer's own count of epochs and steps, kept beside the position.

A trainer numbers each epoch, and ends it after `len` steps. Its count goes wrong after some
resumes: Accelerate starts again from 0, and Lightning keeps a number of steps that meant more or
fewer elements on other ranks. So a restored position overrules the count, and later epochs follow
on from it. Where the count would cut an epoch short, the resume is refused.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from colsnap.errors import UsageError
from colsnap.index.keys import whole

ADVICE = "train on a colsnap.torch.Loader with the callback colsnap.torch.lightning.ExactResume()"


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

    def ends_loop(self, length: int) -> bool:
        """Whether it was saved after the last step of a loop over `length` elements."""
        return self.steps > 0 and not self.position % length


@dataclass
class Tally:
    """Follows a trainer through epochs of `length` elements.

    Attributes:
        epoch: the trainer's number for the present epoch. None if no trainer has named one.
        resume: what was restored, until a loop of the trainer's goes on from it.
        held: how many batches the trainer draws ahead of the one that it trains on.
        adapted: whether an adapter keeps the trainer's count true, so that it needs no check.
        closed: a trainer's epoch that had all its steps before the resume, if an adapter can tell.
        state_lost: whether a mix joined the trainer after its first epoch, and with no state.
    """

    length: int
    endless: bool
    epoch: int | None = None
    resume: Resume | None = None
    held: int = 0
    adapted: bool = False
    closed: int | None = None
    state_lost: bool = False
    _checked: bool = False  # whether the trainer's count of steps fits the restored position
    _after_end: bool = False  # whether this epoch follows one whose end was restored
    _shift: int = 0  # from the trainer's numbers to ours
    _steps_before: int = 0  # that the trainer had counted when the loop began

    def record(self, taken: int) -> list[int]:
        """The trainer's epoch and steps for a state, once the loop has taken some steps."""
        return [self.epoch or 0, self._steps_before + taken]

    def restored(self, resume: Resume) -> None:
        """Take in a state that was loaded."""
        self.resume, self.state_lost, self._checked = resume, False, False

    def trainer_ends(self) -> None:
        """Forget the trainer's numbers, since another run may have the same ones."""
        self.epoch, self.closed, self.adapted, self._shift = None, None, False, 0

    def loop_begins(self, start: int, cycled: bool = False) -> None:
        """Take in the first draw of a loop. A `cycled` one follows another in the same epoch."""
        if self.state_lost:
            raise UsageError(
                f"the trainer is in epoch {self.epoch}, but gave this mix no state, so it would "
                f"repeat its first elements: {ADVICE}"
            )
        if self.epoch is not None and self.length:
            if self.resume or cycled:
                self._shift = start // self.length - self.epoch
            if not start % self.length:
                self._steps_before = 0
            self.resume = None

    def mix_epoch_begins(self, epoch: int) -> None:
        """Take in the trainer's next epoch of a mix."""
        if self.epoch is None:
            self.state_lost = epoch > 0 and not self.resume
        self.epoch = epoch

    def check_room(self, epoch: int, left: int, steps_in_epoch: int) -> None:
        """Raise if the resumed trainer will end its epoch before the steps that are `left`."""
        assert self.resume
        position, saved_epoch, steps = self.resume
        if self.adapted or self._checked or saved_epoch is None:
            return
        if position % self.length and epoch > saved_epoch:
            raise UsageError(
                f"the trainer has gone on to epoch {epoch}, and would pass over the last {left} "
                f"steps of epoch {saved_epoch}, in which this state was saved: {ADVICE}"
            )
        if position % self.length:
            cut_short = epoch == saved_epoch and steps + left > steps_in_epoch
        else:
            cut_short = epoch > saved_epoch and 0 < steps < steps_in_epoch
        if cut_short:
            raise UsageError(
                f"the trainer counts {steps} steps of an epoch that now has {steps_in_epoch}, and "
                f"would pass over elements; to resume on other ranks or batch sizes, {ADVICE}"
            )
        self._checked = True

    def epoch_begins(self, epoch: int, position: int, taken: int) -> tuple[int, bool]:
        """Where the loop for the trainer's epoch starts, and whether that epoch is already over.

        The loop before it has `taken` some steps, and stands at `position`.
        """
        after_end, self._after_end = self._after_end, False
        self.epoch, self._steps_before = epoch, 0
        if not self.resume:
            if after_end and taken == 1:
                # Lightning kept the count of the restored epoch, and so ended the next after one
                # step. The rest of that comes now.
                self._shift = position // self.length - epoch
                return position, False
            return max(0, epoch + self._shift) * self.length, False
        start, saved_epoch, steps = self.resume
        over = False
        if saved_epoch is not None and epoch > saved_epoch:  # it ended that one, early or not
            start += -start % self.length
            self._after_end = not self.adapted
        elif saved_epoch == epoch:
            over, self._steps_before = self.resume.ends_loop(self.length), steps
        return start, over
