"""Rows of figures, their targets, and the table that shows them. Less is always better."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

PEER = "peer"  # stands for whichever peer did best
_PACKAGES = (
    "colsnap numpy pyarrow lmdb bagz array-record pylance datasets tensorflow-cpu tensorflow "
    "torch h5py litdata duckdb vortex-data mosaicml-streaming"
)
_UNITS = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")),
    "B": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")),
    "": ((1, ""),),
}


@dataclass(frozen=True)
class Target:
    """A bound on colsnap's figure against another. Made by `faster` and `within`."""

    against: str
    factor: float
    ahead: bool

    def ratio(self, ours: float, theirs: float) -> float:
        top, bottom = (theirs, ours) if self.ahead else (ours, theirs)
        return top / bottom if bottom else float("inf")

    def met(self, ratio: float) -> bool:
        return ratio >= self.factor if self.ahead else ratio <= self.factor

    def __str__(self) -> str:
        if self.ahead:
            return f"{self.factor:g}x ahead of {self.against}"
        return f"within {self.factor:g} of {self.against}"


def faster(factor: float, than: str = PEER) -> Target:
    return Target(than, factor, ahead=True)


def within(factor: float, of: str = "floor") -> Target:
    return Target(of, factor, ahead=False)


@dataclass(frozen=True)
class Row:
    """One measurement. It is met if any of its targets is.

    `figures` has "colsnap", perhaps "floor", and peers under any other name. `baselines` has
    figures that a target may name but that are no peer's, such as colsnap's own with one shard.
    """

    work: str
    workload: str
    figures: dict[str, float]
    targets: Sequence[Target] = ()
    baselines: dict[str, float] = field(default_factory=dict)
    unit: Literal["s", "B", ""] = "s"

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.figures if name not in ("colsnap", "floor")]
        return min(peers, key=self.figures.__getitem__, default=None)

    def ratio(self, target: Target) -> float | None:
        name = self.best_peer if target.against == PEER else target.against
        ours, theirs = self.figures.get("colsnap"), (self.figures | self.baselines).get(name or "")
        return None if ours is None or theirs is None else target.ratio(ours, theirs)

    @property
    def verdict(self) -> str:
        """Empty if there is no target, or if a store that could decide it did not run."""
        ratios = [(target, self.ratio(target)) for target in self.targets]
        met = [None if ratio is None else target.met(ratio) for target, ratio in ratios]
        return "met" if any(met) else "MISSED" if met and None not in met else ""

    def to_json(self) -> dict[str, Any]:
        targets = {str(target): self.ratio(target) for target in self.targets}
        return vars(self) | {"targets": targets, "verdict": self.verdict.lower()}


def figure(value: float | None, unit: str) -> str:
    if not value:
        return "-" if value is None else "0"
    scale, name = next((pair for pair in _UNITS[unit] if value >= pair[0]), _UNITS[unit][-1])
    return f"{number(value / scale)} {name}" if name else f"{round(value, 3):g}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _line(*cells: str) -> str:
    return "{:<36} {:<8} {:>8}  {:<20} {:>8}  {:>13}  {:<6}  {}".format(*cells).rstrip()


HEADER = _line("work", "workload", "colsnap", "best peer", "floor", "ratio", "", "target")


def render(row: Row, every_store: bool = False) -> str:
    def shown(name: str) -> str:
        return figure((row.figures | row.baselines).get(name), row.unit)

    peer = row.best_peer
    notes = "".join(f" ({shown(name)})" for name in row.baselines)
    line = _line(
        row.work,
        row.workload,
        shown("colsnap"),
        f"{shown(peer):>8} {peer}" if peer else f"{'-':>8}",
        shown("floor"),
        " / ".join(number(row.ratio(target)) for target in row.targets or [faster(1)]),
        row.verdict,
        " or ".join(map(str, row.targets)) + notes,
    )
    if every_store and peer:
        ranked = sorted(row.figures, key=row.figures.__getitem__)
        line += "\n    " + ", ".join(f"{name} {shown(name)}" for name in ranked)
    return line


def machine() -> dict[str, str]:
    """The hardware, and the version of everything that is measured."""
    cpu = platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return {
        "hardware": f"{cpu}, {os.cpu_count()} cores, {memory / 2**30:.0f} GiB",
        "system": platform.platform(),
        "versions": ", ".join(versions),
    }
