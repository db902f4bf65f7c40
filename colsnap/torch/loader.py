"""The loader: a stream's batches, made in this process or by a `DataLoader`'s workers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Self, Unpack

import torch.utils.data

from colsnap.codecs.aliases import Batch, Element
from colsnap.dataset import Dataset
from colsnap.dataset.iterating import StepOptions
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.mixture import Mix
from colsnap.torch.ahead import Ahead, Steps
from colsnap.torch.batches import Batches
from colsnap.torch.epochs import Epochs, distributed_place
from colsnap.torch.nesting import NumberedSteps, StepNumbers, refuse_nesting
from colsnap.torch.seeding import for_a_thread, with_globals
from colsnap.torch.tally import ADVICE
from colsnap.torch.transfer import Receiver
from colsnap.views.stream import Stream

_TASK_BYTES = 1 << 21  # enough to drown the cost of a message between processes
_PADDING_GROWTH = 4
_PINNED_AHEAD = 2


class Loader(Epochs):
    """Batches of writable tensors. Each `for` loop runs an epoch, or the rest of a restored one.

    Args:
        data: a dataset, a view or a mix.
        batch_size: elements in each of this rank's batches. None yields single elements,
            unless there is a `budget`.
        collate: makes each batch from a list of NumPy elements, in place of the loader.
        transform: applied to each batch, with the global generators of `random`, NumPy and torch
            seeded from the seed and the batch's place in the stream.
        prefetch: how many batches a thread keeps ready. Without workers, `collate` and `transform`
            run on it, and must then draw from `batch_rng()` and not from the global generators.
        num_workers: processes that read and transform. They last until `close`.
        multiprocessing_context: how those start, as for `DataLoader`.
        pin_memory: whether tensors come in page-locked memory. It does nothing without CUDA.
            A thread does the copying, unless `collate` or `transform` runs in the caller's.
        rank: with `world_size`, by default what `torch.distributed` says.
        options: `Dataset.iterate`'s, except `epochs`.
    """

    _ahead: Ahead | None = None  # the running loop's thread

    def __init__(
        self,
        data: Dataset | Mix,
        batch_size: int | None = None,
        *,
        collate: Callable[[list[Element]], Batch] | None = None,
        transform: Callable[[Batch], object] | None = None,
        prefetch: int = 0,
        num_workers: int = 0,
        multiprocessing_context: str | BaseContext | None = None,
        pin_memory: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        super().__init__(data, batch_size, rank, world_size, dict(options))
        for name, function in (("collate", collate), ("transform", transform)):
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be callable, found {function!r:.80}")
        if collate is not None and (self._stream.padders or not self._stream.batched):
            raise UsageError("collate= needs a batch_size or a budget, and does its own padding")
        self._batches = Batches(self._stream, collate, transform, int(options.get("seed", 0)))
        self._stream = self._batches.stream
        self._workers, self._context = whole("num_workers", num_workers), multiprocessing_context
        # A transform's cost and output are unknown, so workers then take one step at a time.
        self._task_bytes = 0 if self._batches.custom else _TASK_BYTES
        if self._stream.padders:
            self._task_bytes //= _PADDING_GROWTH
        self._awaited = False  # whether the latest iterator has yet to be drawn from
        self._pool: Any = None
        self._drop_pool: Callable[[], object] = int
        self._receiver = Receiver()
        self._pin = pin_memory and torch.cuda.is_available()
        self._depth = whole("prefetch", prefetch)
        if self._pin and (self._workers or not self._batches.custom):
            self._depth = self._depth or _PINNED_AHEAD

    def _check_rank(self) -> None:
        if self._rank_given:
            return
        rank, world_size = self._schedule.rank, self._schedule.world_size
        if distributed_place() != (rank, world_size):
            raise UsageError(
                f"this was made as rank {rank} of {world_size}, and torch.distributed now says "
                "otherwise: make it after init_process_group, under Lightning in train_dataloader()"
            )

    def __iter__(self) -> Iterator[Any]:
        self._epoch_from(self._next_start())  # so that a mistake is raised at once
        self._awaited = True
        return self._run()

    def _in_use(self) -> bool:
        return self._running is not None and not self._awaited

    def _run(self) -> Iterator[Any]:
        tally, self._awaited = self._tally, False
        if tally.epoch is not None and tally.epoch == tally.closed:
            return
        if not self._rank_given:
            refuse_nesting(self._schedule.world_size)
        if tally.epoch is None and tally.resume and tally.resume.ends_loop(tally.length):
            # A trainer is drawing ahead, in an epoch that other loaders have not finished.
            self._chosen, tally.held = self.epoch - 1, 1
        self._stop_thread()  # an unfinished loop's would take this one's batches from the workers
        stream, ahead = self._begin(), None
        try:
            steps = self._from_workers(stream) if self._workers else self._here(stream)
            if self._depth:
                self._ahead = ahead = Ahead(steps, self._depth, self._pin, self._batches.custom)
                steps = ahead.steps
            elif self._pin:
                steps = map(Steps.pinned, steps)
            for ends, values, _ in steps:
                for position, value in zip(ends, values, strict=True):
                    self._position = position
                    yield value
                    if self._running is not stream:
                        self._check_running(stream)
            if ahead:
                self._check_running(stream)  # a `close` during the wait ends the steps early
            self._position, self._spent = stream.schedule.stop or self._position, True
        except Exception:
            if self._running is stream:
                self.close()  # a worker may have died, and the next loop needs them all
                self._placed = True  # and tries the step that failed again
            raise
        finally:
            if self._running is stream:
                self._running = None
            if ahead and self._ahead is ahead:
                self._stop_thread()

    def _stop_thread(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.stop()

    def _after_fork(self) -> None:
        super()._after_fork()
        if self._ahead:  # its thread was left behind, so the loop would wait for ever
            self._running = None

    def _check_running(self, stream: Stream) -> None:
        if self._running is not stream:
            advice = f". To resume it beside a loader that has no length, {ADVICE}"
            raise UsageError(
                "the loader was moved, closed or started again since this loop began"
                + (advice if self._tally.held else "")
            )

    def _here(self, stream: Stream) -> Iterator[Steps]:
        seeded = for_a_thread() if self._depth else with_globals
        for run, picks in stream.planned_reads(stream.first):
            yield Steps(run.ends(), self._batches.values(run, picks, seeded))

    def _from_workers(self, stream: Stream) -> Iterator[Steps]:
        if (
            self._pool is not None
            and stream.order.lanes
            and self._pool.dataset.stream.order is not stream.order
        ):
            self._pool = None  # a state has brought other blocks
            self._drop_pool()
        if self._pool is None:
            self._pool = torch.utils.data.DataLoader(
                self._batches.for_workers(stream),  # type: ignore[arg-type]
                batch_size=None,
                sampler=_Tasks(),
                collate_fn=tuple,
                num_workers=self._workers,
                persistent_workers=True,
                multiprocessing_context=self._context,
                generator=torch.Generator(),  # or each loop would draw from the model's
            )
            # Held from outside, the pool is never part of a collected cycle, where its queues
            # would be closed first and each worker then waited for in vain.
            self._drop_pool = weakref.finalize(self, id, self._pool)
        self._pool.sampler.plan = stream.planned_reads(stream.first, self._task_bytes, here=False)
        # Only `_pool` may keep the workers alive, or a loop left unfinished would outlast `close`.
        messages, receiver = weakref.proxy(iter(self._pool)), self._receiver
        while (received := next(messages, None)) is not None:
            task, message = received
            if message is None:  # reading it here fails at the right step, with the error's type
                yield Steps(task[0].ends(), self._batches.values(*task), self._batches.custom)
            else:
                yield Steps(task.ends(), self._batches.received(task, receiver.open(message)))

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """The state after the batches yielded so far, or after `steps` of the latest loop.

        Pass `steps` if something between the loader and the model holds batches back.
        """
        if steps is None and self._tally.held and not self._spent:
            steps = max(0, self._steps_taken(self._began, self._position) - self._tally.held)
        state = super().state_dict() if steps is None else self._state_after(whole("steps", steps))
        return self._with_tally(state, self._began)

    def _loop_without(self, skipped: int) -> Iterator[Any]:
        """A loop that passes over its first steps, unless a loaded state has done so already."""
        if skipped and not (self._restored and self._tally.resume):
            stream = self._epoch_from(self._next_start())
            self._move(stream.schedule.after(stream.first, skipped))
            if self._position == stream.schedule.stop:
                return iter(())
        return iter(self)

    # Accelerate's `skip_first_batches` builds a `DataLoader` from these four.
    prefetch_factor = None

    @property
    def batch_sampler(self) -> StepNumbers:
        """Numbers the steps of a loop."""
        return StepNumbers(self)

    @property
    def dataset(self) -> NumberedSteps:
        """Gives the batch for each of those numbers."""
        return NumberedSteps(self._loop_without, None if self._endless else self._schedule.count)

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        """Leaves a batch as it is."""
        return batch

    def close(self) -> None:
        """End the running loop, the thread and the workers. A later loop starts new ones."""
        self._running = None
        self._stop_thread()
        self._pool = None  # a DataLoader's workers end when it is dropped
        self._drop_pool()
        self._receiver = Receiver()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        fresh = {
            "_ahead": None,
            "_pool": None,
            "_drop_pool": int,
            "_running": None,
            "_receiver": Receiver(),
            "_placed": True,
        }
        return {**super().__getstate__(), **fresh}


class _Tasks:
    """The sampler of a loader's workers, which outlive the plan for one epoch."""

    plan: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plan)
