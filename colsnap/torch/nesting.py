"""Loaders and samplers inside other libraries' loaders, which may share their data out again."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from colsnap.errors import UsageError
from colsnap.torch.epochs import Epochs


def refuse_nesting(world_size: int) -> None:
    """Raise if a loader that chose its own rank runs where something else shares out the data."""
    if get_worker_info() is not None:
        raise UsageError(
            "a Loader inside a DataLoader's worker would give every worker the same batches in "
            "every epoch: use Loader(num_workers=...) with no DataLoader around it"
        )
    prepared = running_prepared_loader() if world_size > 1 else None
    if prepared is not None and isinstance(prepared.dataset, IterableDataset):
        raise UsageError(
            "Accelerate is sharing an IterableDataset among the ranks, and a Loader inside it "
            "would lose elements by sharing them too: loop over the Loader itself. If this one is "
            "not inside it, pass rank= and world_size="
        )


def running_prepared_loader() -> Any:
    """The `DataLoader` from Accelerate's `prepare` that is being looped over, or None."""
    if "accelerate" not in sys.modules:
        return None
    from accelerate.state import GradientState

    return GradientState().active_dataloader


def ranks_sharing(sampler: object, prepared: Any) -> int:
    """Among how many ranks a prepared loader shares this sampler's batches. 1 if it has another."""
    ranks, wrapper = 1, prepared
    while wrapper is not None and wrapper is not sampler:
        ranks *= getattr(wrapper, "num_processes", 1)
        inner = getattr(wrapper, "batch_sampler", None)
        wrapper = getattr(wrapper, "sampler", None) if inner is None else inner
    return 1 if wrapper is None else ranks


class StepNumbers:
    """A batch sampler that numbers the steps of a loop. Skipping one reads nothing."""

    def __init__(self, loader: Epochs) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[object, int]]:
        # The loader ends the loop, since a restored one may have any number of steps left.
        return zip(itertools.repeat(object()), itertools.count())


class NumberedSteps:
    """The dataset for `StepNumbers`. The first number of a loop says how many steps to skip."""

    def __init__(self, loop_without: Callable[[int], Iterator[Any]], elements: int | None) -> None:
        self._loop_without, self._elements = loop_without, elements
        self._loop: object = None
        self._batches: Iterator[Any] = iter(())

    def __len__(self) -> int:
        if self._elements is None:
            raise TypeError("a mix never ends, so it has no length")
        return self._elements

    def __getitems__(self, step: tuple[object, int]) -> Any:
        loop, number = step
        if loop is not self._loop:
            self._loop, self._batches = loop, self._loop_without(number)
        return next(self._batches)
