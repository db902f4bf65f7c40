"""The sampler: a stream's indices for a `DataLoader`.

A sampler is only ever asked for more. It cannot see how many of its batches the model has had, nor
whether a framework shares them among ranks again, so it asks its caller for both.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NoReturn, Self, Unpack

import torch.utils.data

from colsnap.dataset import Dataset
from colsnap.dataset.iterating import StepOptions
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.index.picks import as_array
from colsnap.mixture import Mix
from colsnap.torch.epochs import Epochs, TrainerHook, distributed_place
from colsnap.torch.nesting import ranks_sharing, running_prepared_loader
from colsnap.views.stream import Stream

_ASK_FOR_STEPS = (
    "a Sampler cannot see how many of its batches have been trained on: call state_dict(steps) "
    "with the number received in this loop, from a DataLoader that keeps them in order, or use "
    "colsnap.torch.Loader, which counts them"
)


class Sampler(Epochs, torch.utils.data.Sampler[Any]):
    """Indices for a `DataLoader`: lists for its `batch_sampler`, given a `batch_size` or `budget`.

    The arguments are `Loader`'s, but on several ranks `rank` and `world_size` must be given:
    0 and 1 if a framework will share the batches out.
    """

    def __new__(cls, *_: Any, world_size: int | None = None, **__: Any) -> Self:
        shared = cls is Sampler and world_size not in (None, 1)
        made: Any = object.__new__(_RankSampler if shared else cls)
        return made  # type: ignore[no-any-return]

    def __init__(
        self,
        data: Dataset,
        batch_size: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        if isinstance(data, Mix):
            raise UsageError("a mix has no indices to sample; use colsnap.torch.Loader")
        super().__init__(data, batch_size, rank, world_size, dict(options))
        self.batch_size = batch_size  # Accelerate evens out the ranks by this
        self._draws: weakref.ref[_Draws] | None = None  # the latest loop
        self._shared_out = False  # by Accelerate
        # `StatefulDataLoader` asks the sampler and its loop for a state, in either order. Until
        # the next draw: a state that waits for the loop's position, or the loop's position.
        self._unfilled: dict[str, Any] | None = None
        self._vouched: int | None = None
        self._check_rank()

    def _check_rank(self) -> None:
        if not self._rank_given and (ranks := distributed_place()[1]) > 1:
            raise UsageError(
                f"there are {ranks} ranks, and a Sampler cannot tell who shares the data among "
                "them: pass this process's rank= and world_size=, or rank=0, world_size=1 if "
                "Accelerate's prepare will. colsnap.torch.Loader needs neither"
            )

    def __iter__(self) -> Iterator[Any]:
        self._epoch_from(self._next_start())  # so that a mistake is raised at once
        self._unfilled = self._vouched = None
        return _Draws(self)

    @property
    def batch_sampler(self) -> TrainerHook:
        """Where Hugging Face's `Trainer` looks for `set_epoch`."""
        return self.sampler

    def _begin(self) -> Stream:
        prepared = running_prepared_loader()
        ranks = ranks_sharing(self, prepared)
        if ranks > 1 and self._schedule.world_size > 1:
            raise UsageError(
                "this Sampler gives one rank's share, and Accelerate would share that out again: "
                "leave its DataLoader out of prepare, or pass rank=0, world_size=1"
            )
        self._shared_out = ranks > 1
        if ranks > 1 and self._chosen is None and self._tally.epoch != prepared.iteration:
            self._follow_trainer(prepared.iteration)  # `skip_first_batches` hides it from set_epoch
        return super()._begin()

    def _latest(self) -> _Draws | None:
        return self._draws() if self._draws else None

    def _move(self, position: int) -> None:
        if draws := self._latest():
            draws.overtaken = True
        super()._move(position)
        self._unfilled = self._vouched = None

    def _aim(self, start: int) -> None:
        running, epoch_of = self._running, self._schedule.epoch_of
        if running and epoch_of(running.first) == epoch_of(start):
            # Lightning names the epoch once the workers have started on it, so that loop goes on.
            self._position, self._placed = start, True
        else:
            self._move(start)

    def state_dict(self, steps: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """The state after `steps` batches of the latest loop.

        Before a loop, and after one over a `batch_sampler` has ended, `steps` may be left out.
        A sampler that has no `batch_size` of its own needs the `DataLoader`'s.
        """
        if steps is not None:
            if self._shared_out:
                raise UsageError(
                    "Accelerate shares this Sampler's batches among the ranks, so it cannot count "
                    "their steps: use colsnap.torch.Loader with register_for_checkpointing"
                )
            steps = whole("steps", steps)
            if not self._stream.batched:
                steps *= whole("the DataLoader's batch_size", batch_size, 1)
            return self._state_after(steps)
        state, vouched, self._vouched = super().state_dict(), self._vouched, None
        if vouched is not None:
            state["position"] = vouched
        elif not self._between_loops():
            state["position"], self._unfilled = PassStepsToStateDict(), state
        return state

    def _between_loops(self) -> bool:
        if self._latest():
            return self._running is None
        # A DataLoader lets go of its batch sampler's loop only when it has delivered everything.
        direct = self._stream.batched and not self._shared_out
        return self._placed or (direct and self._position == self._end_of(self._began))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and isinstance(state.get("position"), PassStepsToStateDict):
            raise UsageError(_ASK_FOR_STEPS)
        super().load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_draws": None, "_running": None}


class _RankSampler(Sampler, torch.utils.data.DistributedSampler[Any]):  # type: ignore[override]
    """One rank's share. Lightning shares out any `sampler=` that is no `DistributedSampler`."""


class PassStepsToStateDict:
    """Stands for a position that the sampler cannot know, and refuses to be saved.

    `state_dict` cannot raise at once, because `StatefulDataLoader` makes the very same call.
    """

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError(_ASK_FOR_STEPS)

    __reduce_ex__ = __eq__ = __index__ = _refuse

    def __repr__(self) -> str:
        return "<unknown: call state_dict(steps)>"


class _Draws:
    """One loop over a sampler. `StatefulDataLoader` keeps its state with each batch it draws."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._stream: Stream | None = None
        self._steps: Iterator[tuple[int, Any]] = iter(())
        self._drawn = 0
        self._on_trial = False
        self.overtaken = False  # whether the sampler was moved after this loop began

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        sampler = self._sampler
        if self._stream is None:
            self._stream = sampler._begin()
            self._steps, self._drawn = _steps_of(self._stream), self._stream.first
            sampler._draws = weakref.ref(self)
        elif self.overtaken:
            raise UsageError(
                "the Sampler was moved after this DataLoader had begun to draw from it, so the "
                "loop would repeat an earlier order. Lightning does that when it resumes a "
                "DataLoader with workers: give it a colsnap.torch.Loader"
            )
        sampler._unfilled = sampler._vouched = None
        stream, stop = self._stream, self._stream.schedule.stop or 0
        self._drawn, step = next(self._steps, (stop, None))
        if sampler._running is stream and stop > stream.first:
            sampler._placed = self._on_trial and self._drawn < stop
            sampler._position = stream.first if sampler._placed else self._drawn
            if sampler._tally.resume:  # a trainer may have named its epoch since the first draw
                sampler._tally.loop_begins(stream.first)
        if step is None:
            sampler._spent |= sampler._running is stream
            raise StopIteration
        return step

    def state_dict(self) -> dict[str, Any]:
        sampler = self._sampler
        start = sampler._next_start() if self._stream is None else self._stream.first
        position = start if self._stream is None else self._drawn
        if sampler._unfilled is None:
            sampler._vouched = position
        else:
            sampler._unfilled["position"], sampler._unfilled = position, None
        return sampler._with_tally(sampler._state_at(position), start)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)
        self._stream, self.overtaken = None, False
        # After a finished epoch, `StatefulDataLoader` lets its workers start on this loop and then
        # drops it for a new one. So here the sampler stays put until the last draw.
        self._on_trial = not self._sampler.position % self._sampler._schedule.count


def _steps_of(stream: Stream) -> Iterator[tuple[int, Any]]:
    """The position after each step, and its index or indices."""
    for run, picks in stream.planned_reads(stream.first):
        steps = as_array(picks).tolist()
        if stream.batched:
            steps = [steps[start:stop] for start, stop in pairwise(run.bounds())]
        yield from zip(run.ends(), steps, strict=True)
