"""What a saved state is a position in, and which other streams it fits.

A state fits wherever the same elements come in the same order, and the columns that are read hold
what they held. So it records the elements under `"data"`, and under `"changed"` a stamp for each
column that has been written since those were settled.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from colsnap.errors import UsageError

TRAINER_KEY = "trainer"
"""The key under which a state holds a trainer's own count. It has no bearing on the order."""

GAINED = "+"
"""Begins the stamp of a column that was not there when the elements were settled."""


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


def check_stamps(saved: object, stamps: Mapping[str, str], read: Iterable[str]) -> None:
    """Raise if a column that is read has been written since `saved` were the stamps."""
    if not isinstance(saved, Mapping):
        raise UsageError(f"a state's 'changed' must be a dict, found {saved!r:.80}")
    for name in read:
        then, now = saved.get(name), stamps.get(name, "")
        if then != now and not (then is None and now[:1] in ("", GAINED)):
            raise UsageError(
                f"the state was saved for other data: column {name!r} has other values here. "
                "Open the version that the run began with, or leave that column out"
            )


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
        check_stamps(state.get("changed", {}), self.get("changed", {}), self.read)

    def fits(self, state: Mapping[str, Any]) -> bool:
        """Whether `check` passes."""
        try:
            self.check(state)
        except UsageError:
            return False
        return True
