"""What a saved state is a position in, and which other streams it fits.

A state fits wherever the same elements come in the same order, and the columns that are read hold
what they held. So it records the elements under `"data"`, and under `"changed"` a stamp for each
column that has been written since those were settled.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from colsnap.codecs.tensors import Array
from colsnap.errors import UsageError

TRAINER_KEY = "trainer"
"""The key under which a state holds a trainer's own count. It has no bearing on the order."""

GAINED = "+"
"""Begins the stamp of a column that was not there when the elements were settled."""


def digest_of(lengths: Array) -> Array:
    """Names the lengths that a plan rests on, as one more of its arrays.

    A view's fingerprint needs that, since its source's stays the same when values are updated.
    """
    return np.array([xxh3_64_intdigest(np.ascontiguousarray(lengths, "<i8").data)], np.uint64)


def joint_stamps(of_datasets: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """One stamp for each column that any of these datasets has one for."""
    found: dict[str, set[str]] = {}
    for stamps in of_datasets:
        for name, stamp in stamps.items():
            found.setdefault(name, set()).add(stamp)
    return {
        name: GAINED * all(stamp.startswith(GAINED) for stamp in stamps)
        + xxh3_64_hexdigest("".join(sorted(stamps)).encode())
        for name, stamps in found.items()
    }


def rewritten(
    saved: Mapping[str, str], stamps: Mapping[str, str], names: Iterable[str]
) -> list[str]:
    """Those of some columns that had other values when `saved` were the stamps."""
    pairs = ((name, saved.get(name), stamps.get(name, "")) for name in names)
    return [
        name
        for name, then, now in pairs
        if then != now and not (then is None and now[:1] in ("", GAINED))
    ]


class Identity(dict[str, Any]):
    """A state less its position. `read` has the stored names of the columns that are read."""

    read: Collection[str] = ()

    @classmethod
    def of(cls, data: str, stamps: dict[str, str], read: Collection[str]) -> Identity:
        """The identity of some elements, in no order yet."""
        identity = cls({"data": data, "changed": stamps} if stamps else {"data": data})
        identity.read = read
        return identity

    def plus(self, more: Mapping[str, Any]) -> Identity:
        """This with more that a state must agree on."""
        identity = Identity({**self, **more})
        identity.read = self.read
        return identity

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise unless a state's position means the same here."""
        # Keys that only the state has must agree too: a mix or a later release wrote them.
        for key in {**self, **state}:
            if key in ("position", "changed", TRAINER_KEY):
                continue
            if (saved := state.get(key)) != (mine := self.get(key)):
                what = "other data" if key == "data" else "another order"
                raise UsageError(
                    f"the state was saved for {what}: its {key} is {saved!r}, and here it is "
                    f"{mine!r}"
                )
        if not isinstance(stamps := state.get("changed", {}), Mapping):
            raise UsageError(f"a state's 'changed' must be a dict, found {stamps!r:.80}")
        if names := rewritten(stamps, self.get("changed", {}), self.read):
            raise UsageError(
                f"the state was saved for other data: column {names[0]!r} has other values here. "
                "Open the version that the run began with, or leave that column out"
            )

    def fits(self, state: Mapping[str, Any]) -> bool:
        """Whether `check` passes."""
        try:
            self.check(state)
        except UsageError:
            return False
        return True
