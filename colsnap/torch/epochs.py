"""What the loader and the sampler share: a position that moves an epoch at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed

from colsnap.dataset import Dataset
from colsnap.engine.stream import Stream
from colsnap.errors import UsageError
from colsnap.index.cursor import Cursor, whole
from colsnap.mixture import Mix


class Epochs(Cursor):
    """A cursor that each `for` loop takes to the end of one epoch."""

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
            raise UsageError("there is no prefetch= here: num_workers= reads ahead")
        if "epochs" in options:
            raise UsageError("each for loop runs one epoch, so there is no epochs= here")
        if (rank is None) != (world_size is None):
            raise UsageError("pass both rank and world_size, or neither")
        self._found = rank is None
        rank, world_size = _place() if self._found else (rank, world_size)
        options.update(epochs=None, rank=rank, world_size=world_size)
        self._stream = data.iterate(batch_size, **options).rest
        super().__init__(self._stream.schedule, self._stream.identity, self._stream.first)
        self._endless = isinstance(data, Mix)
        self._chosen: int | None = None  # the epoch that `set_epoch` named
        self._restored = bool(options.get("start"))  # and not yet run
        self._running: Stream | None = None  # what the latest loop yields

    def _move(self, position: int) -> None:
        # A loop that has yielded nothing outlives a move to where it stands.
        if not (self._running and self._running.first == position == self._position):
            self._running = None
        self._position = position

    def _epoch_from(self, start: int) -> Stream:
        """The stream from `start` to the end of its epoch."""
        schedule = self._schedule
        if self._found and _place() != (schedule.rank, schedule.world_size):
            raise UsageError(
                f"this was made as rank {schedule.rank} of {schedule.world_size}, and "
                "torch.distributed now says otherwise: make it after init_process_group"
            )
        schedule.check(start)
        stop = (schedule.epoch_of(start) + 1) * schedule.count
        if self._chosen is not None and start == (self._chosen + 1) * schedule.count:
            stop = start  # saved after the chosen epoch's last step, so that epoch is done
        return replace(self._stream, schedule=replace(schedule, stop=stop), first=start)

    def _steps_from(self, start: int) -> int:
        if self._endless:
            raise TypeError("a mix never ends, so it has no length")
        return self._epoch_from(start).schedule.steps_from(start) or 0

    def __bool__(self) -> bool:
        return True  # without asking for a length, which a mix lacks

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, whatever batch size, world size and workers it was saved under."""
        super().load_state_dict(state)
        self._restored = True

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop run this epoch, or the rest of it if that has just been restored."""
        if self._endless:
            return
        first = whole("epoch", epoch) * self._schedule.count
        with self._lock:
            if not self._restored or self._position < first:
                self._move(first)
            elif self._position > first + self._schedule.count:
                raise UsageError(
                    f"set_epoch({epoch}) would discard a state restored in epoch {self.epoch}, and "
                    "repeat what came before it: count the epochs from this object's .epoch"
                )
            self._chosen = epoch


def _place() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
