"""Several sources, with an endless order that draws from them in fixed proportions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from colsnap.codecs.aliases import FlatBatch, Spec
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.source import STEP_BYTES, Source
from colsnap.errors import UsageError
from colsnap.index import mixing
from colsnap.index.identity import Identity
from colsnap.index.progress import Member, Progress, options_of
from colsnap.index.runs import Runs
from colsnap.index.shuffle import Order
from colsnap.views.base import View, fingerprint
from colsnap.views.concat import Concat


class Mixture(View):
    """Sources end to end, with an order that gives each its `slots` in every period.

    Args:
        after: the state to go on from.
        key: where each element gets the number of its source.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        slots: Sequence[int],
        after: Mapping[str, Any] | None = None,
        key: str | None = None,
    ) -> None:
        for number, (source, share) in enumerate(zip(sources, slots, strict=True)):
            if share and not source.count:
                raise UsageError(f"dataset {number} is empty, so its weight must be 0")
        self.latest = self._all = joined = Concat(sources)
        spec = joined.spec if key is None else _with_key(joined.spec, key)
        super().__init__(spec, joined.count, joined.fingerprint, joined.nbytes, joined.copy)
        self.parts, self.table = [joined], mixing.Table(slots)
        self.sources, self._slots, self._after, self._key = sources, slots, after, key
        self._runs = Runs([source.count for source in sources])
        self._members = list(map(_member, sources))
        self.begun = Progress().matched(self._members) if after is None else self.progress(after)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self.sources, self._slots, self._after, self._key)

    def progress(self, state: Mapping[str, Any]) -> Progress:
        """Where these sources stand in a state of any mix, or of one of them."""
        if "mix" not in state and all(state["data"] != s.fingerprint for s in self.sources):
            raise UsageError("the state is neither a mix's nor that of one of these datasets")
        return Progress.of(state).matched(self._members)

    def order(self, shuffle: bool | str, seed: int, lanes: int | None = None) -> Order:
        order = self._order(self.begun, shuffle, seed, lanes)
        options = options_of(order.identity)
        if self._after is not None and (saved := options_of(self._after)) != options:
            raise UsageError(
                f"this mix goes on after a state with {_spelled(saved)}, and under "
                f"{_spelled(options)} elements would repeat or be skipped: pass the state's options"
            )
        return order

    def _order(
        self, begun: Progress, shuffle: bool | str, seed: int = 0, lanes: int | None = None
    ) -> Order:
        orders, standings = [], list(begun.standings)
        for number, source in enumerate(self.sources):
            standing = standings[number]
            order = source.own_order(shuffle, seed, lanes, standing.salt, standing.block)
            orders.append(order)
            standings[number] = standing._replace(block=order.identity.get("block"))
        layout = [(order.count, order.identity.get("block")) for order in orders]
        named = fingerprint(self.table.slots.tolist(), layout)
        begun = Progress(begun.position, standings)
        return mixing.Mixed(self.table, orders, begun, **options_of(orders[0].identity), mix=named)

    def restored(self, order: Order, state: Mapping[str, Any]) -> tuple[Order, Mapping[str, Any]]:
        """The order that a state is a position in, and the state as that order's would be."""
        options = options_of(order.identity)
        if self._after is not None and _place(state) == _place(self._after):
            # A trainer that resumes from a checkpoint loads the very state that this mix follows.
            order = self._order(self.begun, **options)
            return order, {**self.identity, **order.identity, "position": self.begun.position}
        if state["data"] == self.fingerprint and "mix" in state:
            # Release 0.2.0 listed no datasets, since all of them began at position 0.
            saved = Progress.of(state) if "datasets" in state else Progress()
            order = self._order(saved.matched(self._members), **options)
            if order.identity["mix"] == state["mix"]:
                return order, {key: state[key] for key in state if key != "datasets"}
        Identity(options).check(options_of(state))
        same_data = state["data"] == self.fingerprint
        what = "another order, such as other weights" if same_data else "other data"
        raise UsageError(
            f"the state was saved for {what}. For each dataset to go on from where it stood, "
            "pass the state to colsnap.mix as after="
        )

    def take(self, indices: Array, copy: bool) -> FlatBatch:
        return self._numbered(self._all.take(indices, copy), indices)

    def read_range(self, start: int, stop: int, copy: bool) -> FlatBatch:
        return self._numbered(self._all.read_range(start, stop, copy), np.arange(start, stop))

    def _numbered(self, flat: FlatBatch, indices: Array) -> FlatBatch:
        return flat if self._key is None else [*flat, self._runs.which(indices)]

    def step(self, size: int = STEP_BYTES) -> int:
        return self._all.step(size)

    def announce(self, indices: Array, need: Need) -> None:
        self._all.announce(indices, need)

    def fan_out(self) -> int:
        return self._all.fan_out()


def _member(source: Source) -> Member:
    manifests = [origin.manifest for origin in source.origins()]
    lineages = sorted({manifest.lineage for manifest in manifests})
    stored = sorted({manifest.elements or manifest.fingerprint for manifest in manifests})
    versions = {manifest.version for manifest in manifests}
    names = fingerprint(lineages)[:16], fingerprint(stored)[:16]
    return Member(source.identity, *names, versions.pop() if len(versions) == 1 else None)


def _with_key(spec: Spec, key: object) -> Spec:
    if not isinstance(key, str):
        raise UsageError(f"source must be the name of a new column, found {key!r:.80}")
    if not isinstance(spec, dict):
        raise UsageError("source= adds a key to each element, so elements must be dicts")
    if key in map(str, spec):
        raise UsageError(f"the datasets already have a column {key!r}: choose another source=")
    return {**spec, key: Column("int64")}


def _place(state: Mapping[str, Any]) -> tuple[Any, ...]:
    return state["data"], state.get("mix"), state["position"], options_of(state)


def _spelled(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in options.items())
