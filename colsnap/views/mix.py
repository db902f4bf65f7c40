"""An endless stream that draws from several datasets in fixed proportions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from colsnap.dataset import Dataset, sources_of
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.index import mixing
from colsnap.index.shuffle import Order, order_of
from colsnap.views.iterator import Iterator
from colsnap.views.select import Concat, fingerprint


class _Mixture(Concat):
    """Sources end to end, with an order that gives each its `slots` in every period."""

    def __init__(self, sources: Sequence[Source], slots: Sequence[int]) -> None:
        super().__init__(sources)
        self._sources, self._slots, self.table = sources, slots, mixing.Table(slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mixture, (self._sources, self._slots)

    def order(self, shuffle: bool | str, seed: int) -> Order:
        orders = [
            order_of(source.count, source.nbytes, shuffle, seed, f"{number}:")
            for number, source in enumerate(self._sources)
        ]
        layout = [(order.count, order.identity.get("block")) for order in orders]
        identity = {key: value for key, value in orders[0].identity.items() if key != "block"}
        identity["mix"] = fingerprint(self.table.slots.tolist(), layout)
        return mixing.Mixed(self.table, orders, **identity)


class Mix:
    """Datasets in proportion, from `colsnap.mix`. It has no length and no indices."""

    def __init__(self, source: _Mixture) -> None:
        self._source = source

    @property
    def spec(self) -> Any:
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
    slots = mixing.slots_of(weights, len(sources))
    for number, (source, share) in enumerate(zip(sources, slots, strict=True)):
        if share and not source.count:
            raise UsageError(f"dataset {number} is empty, so its weight must be 0")
    return Mix(_Mixture(sources, slots))
