"""PyTorch: a loader, and a sampler for those who keep their own `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed
import torch.utils.data

from colsnap.dataset import Dataset
from colsnap.engine.mix import Mix
from colsnap.engine.stream import Read, Stream
from colsnap.errors import UsageError
from colsnap.index.cursor import Cursor, Run, whole
from colsnap.index.shuffle import as_array
from colsnap.torch_batches import Batches
from colsnap.torch_transfer import Receiver

_TASK_BYTES = 1 << 21  # enough to drown the cost of a message between processes
_PADDING_GROWTH = 4


class _Epochs(Cursor):
    """A cursor that each `for` loop takes to the end of one epoch."""

    def __init__(
        self,
        data: Dataset | Mix,
        batch_size: int | None,
        rank: int | None,
        world_size: int | None,
        options: dict[str, Any],
    ) -> None:
        if "epochs" in options:
            raise UsageError("each for loop runs one epoch, so there is no epochs= here")
        if (rank is None) != (world_size is None):
            raise UsageError("pass both rank and world_size, or neither")
        self._found = rank is None
        rank, world_size = _place() if self._found else (rank, world_size)
        options.update(epochs=None, rank=rank, world_size=world_size)
        if isinstance(data, Mix):
            self._stream = data.stream(batch_size, **options)
        elif isinstance(data, Dataset):
            self._stream = Stream.of(data.source, batch_size, **options)
        else:
            raise UsageError(f"expected a colsnap dataset or mix, found a {type(data).__name__}")
        super().__init__(self._stream.schedule, self._stream.identity, self._stream.first)
        self._endless = isinstance(data, Mix)
        self._chosen: int | None = None  # the epoch that `set_epoch` named
        self._restored = bool(options.get("start"))  # and not yet run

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
            if not (self._restored and first <= self._position <= first + self._schedule.count):
                self._move(first)
            self._chosen = epoch


def _place() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class Loader(_Epochs):
    """Batches of writable tensors. A `for` loop goes on from the last batch to the epoch's end.

    Args:
        data: a dataset, a view or a mix.
        batch_size: elements in each of this rank's batches. None yields single elements.
        transform: applied to each batch, with the global generators of `random`, NumPy and torch
            seeded from the seed and the batch's place in the stream.
        num_workers: processes that read and transform. They last until `close`.
        multiprocessing_context: how those start, as for `DataLoader`.
        rank: with `world_size`, by default what `torch.distributed` says.
        options: `Dataset.iterate`'s, except `epochs` and `prefetch`.
    """

    def __init__(
        self,
        data: Dataset | Mix,
        batch_size: int | None,
        *,
        transform: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        multiprocessing_context: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(data, batch_size, rank, world_size, options)
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be callable, found {transform!r:.80}")
        self._batches = Batches(self._stream, transform, int(options.get("seed", 0)))
        self._workers, self._context = whole("num_workers", num_workers), multiprocessing_context
        # A transform's cost and output are unknown, so workers then take one step at a time.
        self._task_bytes = _TASK_BYTES if transform is None else 0
        if self._stream.padders:
            self._task_bytes //= _PADDING_GROWTH
        self._pool: Any = None
        self._receiver = Receiver()
        self._running: Stream | None = None

    def __len__(self) -> int:
        """How many batches the running loop yields in all, or else the next one."""
        return self._steps_from(self._running.first if self._running else self._position)

    def _move(self, position: int) -> None:
        self._position, self._running = position, None

    def __iter__(self) -> Iterator[Any]:
        self._running = stream = self._epoch_from(self._position)
        self._restored, self._chosen = False, None
        return self._run(stream)

    def _run(self, stream: Stream) -> Iterator[Any]:
        try:
            self._check_running(stream)
            if self._workers:
                steps = self._from_workers(stream)
            else:
                steps = self._here(stream.reads(stream.first))
            for run, values in steps:
                position = run.position
                for value in values:
                    self._position = position = position + run.stride
                    yield value
                    if self._running is not stream:
                        self._check_running(stream)
            self._position = stream.schedule.stop or self._position
        finally:
            if self._running is stream:
                self._running = None

    def _check_running(self, stream: Stream) -> None:
        if self._running is not stream:
            raise UsageError("the loader was moved, closed or started again since this loop began")

    def _here(self, reads: Iterator[Read]) -> Iterator[tuple[Run, Iterator[Any]]]:
        return ((read.run, self._batches.values(read)) for read in reads)

    def _from_workers(self, stream: Stream) -> Iterator[tuple[Run, Iterator[Any]]]:
        if self._pool is None:
            self._pool = torch.utils.data.DataLoader(
                self._batches,  # type: ignore[arg-type]
                batch_size=None,
                sampler=_Tasks(),
                collate_fn=tuple,
                num_workers=self._workers,
                persistent_workers=True,
                multiprocessing_context=self._context,
                generator=torch.Generator(),  # or each loop would draw from the model's
            )
        self._pool.sampler.plan = stream.announced(stream.plan(stream.first, self._task_bytes))
        receiver = self._receiver
        for task, message in self._pool:
            if message is None:  # reading it here fails at the right step, with the error's type
                yield from self._here(stream.reads_of(*task))
            else:
                yield task, self._batches.received(task, receiver.open(message))

    def close(self) -> None:
        """End the running loop and the workers. A later loop starts new ones."""
        pool, self._pool, self._running = self._pool, None, None
        self._receiver = Receiver()
        if pool is not None and pool._iterator is not None:
            pool._iterator._shutdown_workers()  # DataLoader has no public way

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pool": None, "_running": None, "_receiver": Receiver()}


class _Tasks:
    """The sampler of a loader's workers, which outlive the plan for one epoch."""

    plan: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plan)


class Sampler(_Epochs, torch.utils.data.Sampler[Any]):
    """Indices for a `DataLoader`: lists for its `batch_sampler`, given a `batch_size`.

    A loop that runs to its end moves on to the next epoch, unless `set_epoch` is in use. Any other
    loop starts over, because a `DataLoader` draws indices that it may never deliver.
    The arguments are `Loader`'s.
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
        self._move(self._position)

    def _move(self, position: int) -> None:
        # Where the last index ended, where the latest loop began, and where the next one will.
        self._position = self._began = self._next = position

    def __len__(self) -> int:
        return self._steps_from(self._next)

    def __iter__(self) -> Iterator[Any]:
        self._move(self._next)
        return self._run(self._epoch_from(self._next))

    def _run(self, stream: Stream) -> Iterator[Any]:
        for run, picks in stream.plan(stream.first):
            indices, position = as_array(picks), run.position
            for step in (indices.reshape(-1, run.size) if stream.batched else indices).tolist():
                self._position = position = position + run.stride
                yield step
        self._position = stop = stream.schedule.stop or self._position
        if self._chosen is None:
            self._next, self._restored = stop, False
        elif stop > stream.first:
            self._next, self._restored = self._chosen * self._schedule.count, False

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """The state after the indices drawn so far, or after `steps` of the latest loop.

        A plain `DataLoader` with workers draws ahead, so tell it how many steps were received.
        """
        if steps is None:
            return super().state_dict()
        position = self._epoch_from(self._began).schedule.after(self._began, whole("steps", steps))
        return {**super().state_dict(), "position": position}
