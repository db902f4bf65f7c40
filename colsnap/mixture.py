"""A mix: an endless stream that draws from several datasets in fixed proportions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

from colsnap.codecs.aliases import Spec
from colsnap.dataset import Dataset, sources_of
from colsnap.errors import UsageError
from colsnap.index import mixing
from colsnap.index.cursor import Cursor, as_state
from colsnap.index.keys import whole
from colsnap.views.iterator import Iterator
from colsnap.views.mix import Mixture

Place: TypeAlias = Mapping[str, Any] | Cursor
"""A saved state, or an iterator or `Loader` where it now stands."""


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

    def given(self, at: Place | None = None) -> list[int]:
        """How many elements each dataset has given to all ranks, in this mix and those before it.

        `at` is a state, an iterator or a `Loader`. By default it is where this mix begins.
        """
        source = self._source
        progress = source.begun if at is None else source.progress(_state_of(at))
        return [standing.given for standing in progress.standings[: len(source.sources)]]

    def iterate(self, *args: Any, **options: Any) -> Iterator:
        """An endless iterator. The options are `Dataset.iterate`'s, but for the epochs."""
        if len(args) > 3 or options.get("epoch") or options.get("epochs") is not None:
            raise UsageError("a mix has no epochs; to begin further on, pass start=")
        start = self._source.begun.position + whole("start", options.get("start", 0))
        options.update(epochs=None, start=start, drop_last=True)  # every step is full
        return Dataset(self._source).iterate(*args, **options)

    def __repr__(self) -> str:
        after = f", after they gave {self.given()}" if self._source.begun.position else ""
        return f"<colsnap.Mix of {len(self.weights)} datasets, weights {self.weights}{after}>"


def _state_of(place: Place) -> Mapping[str, Any]:
    return place.state_dict() if isinstance(place, Cursor) else deepcopy(dict(as_state(place)))


def mix(
    datasets: Iterable[Dataset],
    weights: Iterable[float],
    *,
    after: Place | None = None,
    source: str | None = None,
) -> Mix:
    """An endless stream that draws elements from datasets in proportion to their weights.

    Args:
        datasets: datasets or views, whose specs may differ as for `concat`.
        weights: one for each, in any unit.
        after: a state, iterator or `Loader` of an earlier mix, or of one of the datasets. Each
            dataset goes on from where it stood there, and one that is new from its beginning.
        source: the name of a column to add, with the place in `datasets` of each element's.
    """
    sources, state = sources_of(datasets), None if after is None else _state_of(after)
    return Mix(Mixture(sources, mixing.slots_of(weights, len(sources)), state, source))
