"""What the loader and the sampler share: a position that moves an epoch at a time.

Each `for` loop takes an epoch of its own, from the beginning. Only a position that has just been
put somewhere, as by `load_state_dict`, starts a loop in the middle. A loop begins with its first
draw and not with `iter`, because trainers make iterators early and throw some away.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed

from colsnap.dataset import Dataset
from colsnap.errors import UsageError
from colsnap.index.identity import TRAINER_KEY
from colsnap.index.keys import whole
from colsnap.mixture import Mix
from colsnap.torch.tally import Resume, Tally
from colsnap.views.iterator import rest_of
from colsnap.views.restoring import StreamCursor
from colsnap.views.stream import Stream


class Epochs(StreamCursor):
    """A cursor that each `for` loop takes through one epoch."""

    def __init__(
        self,
        data: Dataset | Mix,
        batch_size: int | None,
        rank: int | None,
        world_size: int | None,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(data, Dataset | Mix):
            raise UsageError(f"expected a colsnap dataset or mix, found a {type(data).__name__}")
        if "prefetch" in options:
            raise UsageError("there is no prefetch= here: a DataLoader's num_workers= reads ahead")
        if "epochs" in options:
            raise UsageError("each for loop runs one epoch, so there is no epochs= here")
        if (rank is None) != (world_size is None):
            raise UsageError("pass both rank and world_size, or neither")
        self._rank_given = rank is not None
        if rank is None:
            rank, world_size = distributed_place()
        options.update(epochs=None, rank=rank, world_size=world_size)
        self._stream = rest_of(data.iterate(batch_size, **options))
        super().__init__(self._stream.schedule, self._stream.identity, self._stream.first)
        self._endless = isinstance(data, Mix)
        self._placed = True  # whether the next loop starts at the position
        self._restored = bool(options.get("start"))  # and no loop has begun since
        self._chosen: int | None = None  # the epoch that `set_epoch` named for the next loop
        self._emptied: int | None = None  # an epoch whose loop found nothing left of it
        self._began = self._position  # where the latest loop started
        self._running: Stream | None = None  # what that loop yields
        self._spent = False  # whether it was drawn from until it ended
        self._tally = Tally(self._schedule.count, self._endless)

    def _check_rank(self) -> None:
        """Raise if the rank was not given and may be wrong."""
        raise NotImplementedError

    def _move(self, position: int) -> None:
        self._position = self._began = position
        self._placed, self._running = True, None

    def _next_start(self) -> int:
        if self._placed or self._endless:
            return self._position
        return self._end_of(self._began)

    def _end_of(self, position: int) -> int:
        return (self._schedule.epoch_of(position) + 1) * self._schedule.count

    def _epoch_from(self, start: int) -> Stream:
        """The stream from `start` to the end of its epoch."""
        self._check_rank()
        self._schedule.check(start)
        schedule = replace(self._schedule, stop=self._end_of(start))
        return replace(self._stream, schedule=schedule, first=start)

    def _steps_left(self, start: int, position: int) -> int:
        """How many steps a loop from `start` still has when it stands at `position`."""
        return self._epoch_from(start).schedule.steps_from(position) or 0

    def _steps_taken(self, start: int, position: int) -> int:
        if self._endless:
            return (position - start) // (self._schedule.batch_size * self._schedule.world_size)
        return self._steps_left(start, start) - self._steps_left(start, position)

    def _begin(self) -> Stream:
        """Start a loop, and say what it yields."""
        start = self._next_start()
        stream = self._epoch_from(start)
        if self._chosen is not None and start == (self._chosen + 1) * self._schedule.count:
            # The state was saved after the chosen epoch's last step, so nothing is left of it.
            stream = replace(stream, schedule=replace(stream.schedule, stop=start))
            self._emptied = self._chosen
        else:
            self._tally.loop_begins(start, cycled=self._spent and not self._placed)
            self._placed = self._restored = False
        self._position = self._began = start
        self._running, self._chosen, self._spent = stream, None, False
        return stream

    def __len__(self) -> int:
        """How many steps a whole epoch has, wherever the next loop starts."""
        if self._endless:
            raise TypeError("a mix never ends, so it has no length")
        return self._steps_left(0, 0)

    def __bool__(self) -> bool:
        return True  # without asking for a length, which a mix lacks

    def _state_after(self, steps: int) -> dict[str, Any]:
        """The state after some steps of the latest loop."""
        return self._state_at(self._epoch_from(self._began).schedule.after(self._began, steps))

    def _with_tally(self, state: dict[str, Any], start: int) -> dict[str, Any]:
        """A state in a loop from `start`, with the count of the trainer that runs the loop."""
        if self._tally.epoch is not None and not self._endless:
            taken = self._steps_taken(start, state["position"])
            state[TRAINER_KEY] = self._tally.record(taken)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, whatever batch size, world size and workers it was saved under."""
        super().load_state_dict(state)
        self._restored, self._emptied = True, None
        self._tally.restored(Resume.of(self._position, state.get(TRAINER_KEY)))

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop run this epoch, or the rest of it if that has just been restored."""
        if self._endless:
            return
        first = whole("epoch", epoch) * self._schedule.count
        with self._lock:
            if not self._restored or self._position < first:
                self._restored = False
                self._aim(first)
            elif self._position > first + self._schedule.count or epoch == self._emptied:
                raise UsageError(
                    f"set_epoch({epoch}) would discard a state restored in epoch {self.epoch}, and "
                    "repeat what came before it: count the epochs from this object's .epoch, and "
                    "pass that to set_epoch of a DataLoader that Accelerate has prepared"
                )
            self._chosen = epoch

    def _aim(self, start: int) -> None:
        """Have the next loop start somewhere, because an epoch was named."""
        self._move(start)

    def _in_use(self) -> bool:
        """Whether the running loop is known to be the one that a trainer will go on with."""
        return False

    def _follow_trainer(self, epoch: int) -> None:
        """Take in the number of the epoch that a trainer is about to run."""
        tally, epoch = self._tally, whole("epoch", epoch)
        taken = self._steps_taken(self._began, self._position)
        # Lightning draws a batch before it names its first epoch, if some loader has no length.
        early = tally.epoch is None and self._in_use()
        if tally.epoch is None and not self._spent:
            tally.held = taken if early else 0
        if self._endless:
            tally.mix_epoch_begins(epoch)
            return
        if resume := tally.resume:
            tally.check_room(epoch, self._steps_left(resume.position, resume.position), len(self))
        with self._lock:
            start, over = tally.epoch_begins(epoch, self._position, taken)
            if early and start == self._began:
                tally.loop_begins(start)
            elif over:
                self._move(start)
                self._chosen = self._schedule.epoch_of(start) - 1
            else:
                self._aim(start)
                self._chosen = None

    @property
    def sampler(self) -> TrainerHook:
        """Where trainers look for `set_epoch`, as in a `DataLoader` or a `BatchSampler`."""
        return TrainerHook(self)


class TrainerHook:
    """What a trainer finds as the `sampler` of a loader or a batch sampler."""

    def __init__(self, owner: Epochs) -> None:
        self._owner = owner

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop run this epoch, unless a restored position overrules it."""
        self._owner._follow_trainer(epoch)

    # The rest is for adapters, which see more of a trainer than its epoch numbers.

    @property
    def tally(self) -> Tally:
        """The trainer's count."""
        return self._owner._tally

    @property
    def endless(self) -> bool:
        """Whether the data is a mix."""
        return self._owner._endless

    def steps_left(self) -> int:
        """How many steps the position's epoch still has. At its beginning, all of them."""
        return self._owner._steps_left(self._owner.position, self._owner.position)

    def recounted(self, closed: int | None) -> None:
        """Trust the trainer's count after a resume, and yield nothing in the `closed` epoch."""
        self.tally.adapted, self.tally.closed = True, closed

    def go_on_from(self, state: Mapping[str, Any] | None) -> None:
        """If the loader is new to the adapter, follow on from the last epoch's `state`."""
        owner, tally = self._owner, self.tally
        new, tally.adapted = not tally.adapted, True
        if not new or state is None or tally.resume or tally.epoch is None:
            return
        # Other data begins at the trainer's epoch, but a mix has no such place.
        if owner._endless or owner._identity.fits(state):
            owner.load_state_dict(state)
            owner._follow_trainer(tally.epoch)

    def start_over(self) -> None:
        """Have the next loop be like the first, unless the trainer has begun it already."""
        owner = self._owner
        if not owner._in_use():
            owner._move(owner._stream.first)
            owner._chosen, self.tally.state_lost = None, False


def distributed_place() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
