"""How far each dataset of a mix has come, so that another mix can go on from there.

A dataset's own stream is settled by its elements, the seed, a salt and the length of its blocks.
A state lists those under `"datasets"`, with how much of that stream has been given. Datasets that
have left the mix stay at the end of the list, in case they come back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from colsnap.errors import UsageError
from colsnap.index.identity import TRAINER_KEY, Identity, rewritten

ENDLESS = 1 << 62
"""The length of a mix's only epoch."""

_NOT_OPTIONS = ("data", "changed", "position", "mix", "block", "datasets", TRAINER_KEY)


class Member(NamedTuple):
    """A dataset of a mix, as a state could know it again.

    Attributes:
        lineage: the same for all versions of the stored datasets that it reads.
        stored: the same while those have the same elements.
        version: the number of the version that it reads, if there is only one.
    """

    identity: Identity
    lineage: str
    stored: str
    version: int | None


class Standing(NamedTuple):
    """Where one dataset stands. The fields are the keys of its entry in a state."""

    data: str
    salt: str
    given: int = 0
    block: int | None = None
    changed: Mapping[str, str] | None = None
    lineage: str | None = None
    stored: str | None = None
    version: int | None = None

    @classmethod
    def of(cls, entry: Any) -> Standing:
        """From an entry of a state."""
        with suppress(TypeError):
            found = cls(**entry)
            texts = found.data, found.salt, found.lineage or "", found.stored or ""
            if (
                all(isinstance(text, str) for text in texts)
                and isinstance(found.changed or {}, Mapping)
                and _is_count(found.given)
                and _is_count(found.version or 0)
                and (found.block is None or is_block(found.block))
            ):
                return found
        raise UsageError(f"expected where a dataset stands in the state, found {entry!r:.200}")

    def entry(self, given: int) -> dict[str, Any]:
        """For a state, once this many elements have been given."""
        entry = {key: value for key, value in self._asdict().items() if value is not None}
        return entry | {"given": given} | ({"changed": dict(self.changed)} if self.changed else {})

    def is_other_version(self, member: Member) -> bool:
        """Whether a dataset reads the same stored data, with other elements or other values."""
        then, now = self.changed or {}, member.identity.get("changed", {})
        edited = self.stored != member.stored or bool(rewritten(then, now, {**then, **now}))
        return self.lineage == member.lineage and edited


def _is_count(number: object) -> bool:
    return type(number) is int and 0 <= number < ENDLESS


def is_block(length: object) -> bool:
    """Whether a value from a state can be the length of a block."""
    return type(length) is int and 0 < length < 1 << 32


class Progress(NamedTuple):
    """A position in a mix, and where each dataset stands there."""

    position: int = 0
    standings: Sequence[Standing] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Progress:
        """From the state of a mix, or of one dataset by itself."""
        if not _is_count(position := state["position"]):
            raise UsageError(f"expected a count as the state's position, found {position!r:.80}")
        if option := next((key for key in ("budget", "weights") if key in state), None):
            raise UsageError(f"a mix takes no {option}=, so it cannot go on after a run with that")
        if "mix" not in state:
            own = {key: state[key] for key in ("data", "block", "changed") if key in state}
            return cls(position, [Standing.of({**own, "salt": "", "given": position})])
        if "datasets" not in state:
            raise UsageError(
                "this state, from release 0.2.0, does not say where each dataset stands: load it "
                "into an iterator of the mix that saved it, and pass that iterator"
            )
        if not isinstance(entries := state["datasets"], list | tuple):
            raise UsageError(f"a state's 'datasets' must be a list, found {entries!r:.80}")
        return cls(position, list(map(Standing.of, entries)))

    def matched(self, members: Sequence[Member]) -> Progress:
        """With a standing for each of these datasets in turn, and then those that have left."""
        waiting: dict[str, list[Standing]] = {}
        for standing in self.standings:
            waiting.setdefault(standing.data, []).append(standing)
        queues = [waiting.get(member.identity["data"]) for member in members]
        found = [queue.pop(0) if queue else None for queue in queues]
        left = [standing for some in waiting.values() for standing in some if standing.given]
        used = {standing.salt for standing in self.standings}
        salts = (salt for number in count() if (salt := f"{number}:") not in used)
        standings = []
        for number, (member, known) in enumerate(zip(members, found, strict=True)):
            if known is None:
                _refuse_other_version(number, member, left)
            standing = known or Standing(member.identity["data"], next(salts))
            changed, (_, lineage, stored, version) = member.identity.get("changed"), member
            standings.append(
                standing._replace(changed=changed, lineage=lineage, stored=stored, version=version)
            )
        return Progress(self.position, standings + left)


def _refuse_other_version(number: int, member: Member, left: list[Standing]) -> None:
    """Raise if a dataset only seems new, since it would silently give its elements again."""
    for standing in left:
        if standing.is_other_version(member):
            version = "that version" if standing.version is None else f"version={standing.version}"
            raise UsageError(
                f"dataset {number} reads another version of data that has given {standing.given} "
                f"elements, which would come again. To go on, open it with {version}, and list "
                "any appended elements as a dataset of their own. To begin anew, keep the earlier "
                f"version in the mix at weight 0, or remove the entry for {standing.data!r} from "
                "the state's 'datasets'"
            )


def options_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state or an order's identity says of `iterate`'s options, such as the seed."""
    return {key: value for key, value in state.items() if key not in _NOT_OPTIONS}
