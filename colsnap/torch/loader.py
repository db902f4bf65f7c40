"""The loader: a stream's batches, made in this process or by a `DataLoader`'s workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch.utils.data
from torch.utils.data._utils.pin_memory import pin_memory as pinned

from colsnap.dataset import Dataset
from colsnap.engine.stream import Read, Stream
from colsnap.errors import UsageError
from colsnap.index.cursor import Run, whole
from colsnap.mixture import Mix
from colsnap.torch.batches import Batches
from colsnap.torch.epochs import Epochs
from colsnap.torch.transfer import Receiver

_TASK_BYTES = 1 << 21  # enough to drown the cost of a message between processes
_PADDING_GROWTH = 4


class Loader(Epochs):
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
        self._pool.sampler.plan = stream.plan(stream.first, self._task_bytes)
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
