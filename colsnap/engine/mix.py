"""An endless stream that draws from several sources in fixed proportions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from colsnap.codecs import nest
from colsnap.engine.iterator import Iterator
from colsnap.engine.source import Source
from colsnap.engine.stream import Stream
from colsnap.engine.views import Concat, fingerprint
from colsnap.errors import UsageError
from colsnap.index import mixing
from colsnap.index.shuffle import order_of


class Mix:
    """Datasets in proportion, from `colsnap.mix`. It has no length and no indices."""

    def __init__(self, sources: Sequence[Source], weights: Any) -> None:
        self._source = Concat(sources)
        self._sizes = [(source.count, source.nbytes) for source in sources]
        slots = mixing.slots_of(weights, len(sources))
        for number, (source, share) in enumerate(zip(sources, slots, strict=True)):
            if share and not source.count:
                raise UsageError(f"dataset {number} is empty, so its weight must be 0")
        self._table = mixing.Table(slots)

    @property
    def spec(self) -> Any:
        """The nesting of an element, with a `Column` at each leaf."""
        return nest.map_leaves(lambda column: column, self._source.spec)

    @property
    def weights(self) -> list[float]:
        """The share that each dataset really gets, after rounding."""
        return [slots / len(self._table.sources) for slots in self._table.slots.tolist()]

    def stream(
        self, batch_size: int | None, shuffle: bool | str = False, seed: int = 0, **options: Any
    ) -> Stream:
        """The stream for `iterate`'s options. For colsnap's own modules."""
        orders = [
            order_of(count, nbytes, shuffle, seed, f"{number}:")
            for number, (count, nbytes) in enumerate(self._sizes)
        ]
        layout = [(order.count, order.identity.get("block")) for order in orders]
        identity = {key: value for key, value in orders[0].identity.items() if key != "block"}
        identity["mix"] = fingerprint(self._table.slots.tolist(), layout)
        order = mixing.Mixed(self._table, orders, **identity)
        if options.get("epoch") or options.get("epochs") is not None:
            raise UsageError("a mix has no epochs; to begin further on, pass start=")
        options.update(epochs=None, drop_last=True)  # every step is full
        return Stream.of(self._source, batch_size, order, **options)

    def iterate(
        self,
        batch_size: int | None = None,
        shuffle: bool | str = False,
        seed: int = 0,
        *,
        prefetch: int = 0,
        **options: Any,
    ) -> Iterator:
        """An endless iterator. The options are `Dataset.iterate`'s, but for the epochs."""
        return Iterator(self.stream(batch_size, shuffle, seed, **options), prefetch)

    def __repr__(self) -> str:
        return f"<colsnap.Mix of {len(self._sizes)} datasets, weights {self.weights}>"
