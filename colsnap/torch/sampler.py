"""The sampler: a stream's indices for a `DataLoader`, and a position that follows deliveries."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch.utils.data

from colsnap.dataset import Dataset
from colsnap.engine.stream import Stream
from colsnap.errors import UsageError
from colsnap.index.cursor import whole
from colsnap.index.picks import as_array
from colsnap.mixture import Mix
from colsnap.torch.epochs import Epochs

_FRAMES = 8  # from a sampler up to a DataLoader's iterator, with a few wrappers between


class Sampler(Epochs, torch.utils.data.Sampler[Any]):
    """Indices for a `DataLoader`: lists for its `batch_sampler`, given a `batch_size`.

    A loop that runs to its end moves on to the next epoch, unless `set_epoch` is in use. Any other
    loop starts over. The arguments are `Loader`'s.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(data, Mix):
            raise UsageError("a mix has no indices to sample; use colsnap.torch.Loader")
        super().__init__(data, batch_size, rank, world_size, options)
        self._blind = False  # whether deliveries are hidden from the latest loop
        self._move(self._position)

    def _move(self, position: int) -> None:
        super()._move(position)
        self._began = self._next = position  # of the latest loop, and of the next one
        self._blind = self._blind and self._running is not None

    def __len__(self) -> int:
        return self._steps_from(self._next)

    def __iter__(self) -> Iterator[Any]:
        return _Draws(self)

    def _begin(self) -> Stream:
        self._running = None
        self._move(self._next)
        self._running = self._epoch_from(self._next)
        return self._running

    def _finish(self, stream: Stream) -> None:
        self._position = stop = stream.schedule.stop or self._position
        self._running = None
        if self._chosen is None:
            self._next, self._restored = stop, False
        elif stop > stream.first:
            self._next, self._restored = self._chosen * self._schedule.count, False

    def state_dict(self, steps: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """The state after the batches delivered so far, or after `steps` of the latest loop.

        With `steps`, a sampler that has no `batch_size` of its own needs the `DataLoader`'s.
        """
        if steps is None:
            if self._blind:
                raise UsageError(
                    "this DataLoader's workers draw ahead, and only its batch_sampler can tell how "
                    "far: pass Sampler(data, batch_size) as that, or call state_dict(steps, "
                    "batch_size) with the number of batches received in this loop"
                )
            return super().state_dict()
        steps = whole("steps", steps)
        if not self._stream.batched:
            steps *= whole("the DataLoader's batch_size", batch_size, 1)
        position = self._epoch_from(self._began).schedule.after(self._began, steps)
        return {**super().state_dict(), "position": position}


class _Draws:
    """One loop over a sampler, which it moves as batches are delivered, not as they are drawn.

    A `DataLoader` with workers fills their queues as it starts. From then on it draws once for
    each batch that it delivers, even past the end, unless a `BatchSampler` stands between.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._saved = sampler, False
        self._start()

    def _start(self) -> None:
        self._stream = stream = self._sampler._begin()
        self._steps, self._drawn = _steps_of(stream), stream.first
        self._undelivered = deque[int]()
        self._filling, self._wrapped = True, False

    def _look_at_caller(self) -> None:
        """Find out whether this draw only fills a worker's queue.

        A sampler gets the same bare `next` for that as for a delivery, and is never shown its
        `DataLoader`, so only the stack can tell. This ends with the first delivery.
        """
        frame: Any = sys._getframe(2)
        names: list[str] = []
        while frame and len(names) < _FRAMES:
            names.append(frame.f_code.co_name)
            frame = frame.f_back
        self._filling = "_try_put_index" in names and "_process_data" not in names
        if self._filling and names[0] != "_next_index":
            self._wrapped, self._sampler._blind = True, not self._saved

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._filling:
            self._look_at_caller()
        sampler, undelivered = self._sampler, self._undelivered
        self._drawn, step = next(self._steps, (self._drawn, None))
        if sampler._running is self._stream:
            if step is not None:
                undelivered.append(self._drawn)
            if undelivered and not self._filling:
                sampler._position = undelivered.popleft()
            # Behind a wrapper the last delivery cannot be seen, so the last draw stands for it.
            last = not undelivered or sampler._blind or (self._wrapped and not self._filling)
            if step is None and last:
                sampler._finish(self._stream)
        if step is None:
            raise StopIteration
        return step

    def state_dict(self) -> dict[str, Any]:
        """For `StatefulDataLoader`, which saves at each draw and keeps that with the batch."""
        self._saved = True
        return {**self._stream.identity, "position": self._drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = True
        self._sampler.load_state_dict(state)
        self._start()


def _steps_of(stream: Stream) -> Iterator[tuple[int, Any]]:
    """The position after each step, and its index or indices."""
    for run, picks in stream.plan(stream.first):
        indices = as_array(picks).reshape(-1, run.size) if stream.batched else as_array(picks)
        ends = range(run.position + run.stride, run.end + 1, run.stride)
        yield from zip(ends, indices.tolist(), strict=True)
