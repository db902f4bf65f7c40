"""A mix: an endless stream that draws from several datasets in fixed proportions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from colsnap.codecs.aliases import Spec
from colsnap.dataset import Dataset, sources_of
from colsnap.errors import UsageError
from colsnap.index import mixing
from colsnap.views.iterator import Iterator
from colsnap.views.mix import Mixture


class Mix:
    """Datasets in proportion, from `colsnap.mix`. It has no length and no indices."""

    def __init__(self, source: Mixture) -> None:
        self._source = source

    @property
    def spec(self) -> Spec:
        """The nesting of an element, with a `Column` at each leaf."""
        return Dataset(self._source).spec

    @property
    def weights(self) -> list[float]:
        """The share that each dataset really gets, after rounding."""
        slots = self._source.table.slots
        return list((slots / slots.sum()).tolist())

    def iterate(self, *args: Any, **options: Any) -> Iterator:
        """An endless iterator. The options are `Dataset.iterate`'s, but for the epochs."""
        if len(args) > 3 or options.get("epoch") or options.get("epochs") is not None:
            raise UsageError("a mix has no epochs; to begin further on, pass start=")
        options.update(epochs=None, drop_last=True)  # every step is full
        return Dataset(self._source).iterate(*args, **options)

    def __repr__(self) -> str:
        return f"<colsnap.Mix of {len(self.weights)} datasets, weights {self.weights}>"


def mix(datasets: Iterable[Dataset], weights: Iterable[float]) -> Mix:
    """An endless stream that draws elements from datasets in proportion to their weights."""
    sources = sources_of(datasets)
    return Mix(Mixture(sources, mixing.slots_of(weights, len(sources))))
