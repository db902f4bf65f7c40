"""PyTorch: a loader, and a sampler for those who keep their own `DataLoader`."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed
import torch.utils.data
from torch.utils.data._utils.pin_memory import pin_memory as pinned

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
_FRAMES = 8  # from a sampler up to a DataLoader's iterator, with a few wrappers between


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


class Loader(_Epochs):
    """Batches of writable tensors. A `for` loop goes on from the last batch to the epoch's end.

    Args:
        data: a dataset, a view or a mix.
        batch_size: elements in each of this rank's batches. None yields single elements.
        transform: applied to each batch, with the global generators of `random`, NumPy and torch
            seeded from the seed and the batch's place in the stream.
        num_workers: processes that read and transform. They last until `close`.
        multiprocessing_context: how those start, as for `DataLoader`.
        pin_memory: whether tensors come in page-locked memory. It does nothing without CUDA.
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
        pin_memory: bool = False,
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
        self._pin = pin_memory and torch.cuda.is_available()

    def __len__(self) -> int:
        """How many batches the running loop yields in all, or else the next one."""
        return self._steps_from(self._running.first if self._running else self._position)

    def __iter__(self) -> Iterator[Any]:
        self._running = stream = self._epoch_from(self._position)
        return self._run(stream)

    def _run(self, stream: Stream) -> Iterator[Any]:
        try:
            self._check_running(stream)
            self._restored, self._chosen = False, None
            if self._workers:
                steps = self._from_workers(stream)
            else:
                steps = self._here(stream.reads(stream.first))
            for run, values in steps:
                position = run.position
                for value in map(pinned, values) if self._pin else values:
                    self._position = position = position + run.stride
                    yield value
                    if self._running is not stream:
                        self._check_running(stream)
            self._position = stream.schedule.stop or self._position
        except Exception:
            if self._running is stream:
                self.close()  # a worker may have died, and the next loop needs them all
            raise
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        """Torch tells a sampler nothing, so only the stack shows that queues are being filled."""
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
