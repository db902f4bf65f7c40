"""Several sources, with an endless order that draws from them in fixed proportions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.index import mixing
from colsnap.index.shuffle import Order, order_of
from colsnap.views.base import fingerprint
from colsnap.views.concat import Concat


class Mixture(Concat):
    """Sources end to end, with an order that gives each its `slots` in every period."""

    def __init__(self, sources: Sequence[Source], slots: Sequence[int]) -> None:
        for number, (source, share) in enumerate(zip(sources, slots, strict=True)):
            if share and not source.count:
                raise UsageError(f"dataset {number} is empty, so its weight must be 0")
        super().__init__(sources)
        self._sources, self._slots, self.table = sources, slots, mixing.Table(slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self._sources, self._slots)

    def order(self, shuffle: bool | str, seed: int, lanes: int | None = None) -> Order:
        orders = [
            order_of(source.count, source.nbytes, shuffle, seed, f"{number}:")
            for number, source in enumerate(self._sources)
        ]
        layout = [(order.count, order.identity.get("block")) for order in orders]
        identity = {key: value for key, value in orders[0].identity.items() if key != "block"}
        identity["mix"] = fingerprint(self.table.slots.tolist(), layout)
        return mixing.Mixed(self.table, orders, **identity)
