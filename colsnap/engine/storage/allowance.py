"""How much memory the page cache can have for this process's files."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic

OVERFULL = 1.5
"""Up to this many times the room, data still gains more from the cache than its misses cost."""

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_MIN_ROOM = 1 << 24
_MAX_LIMIT = 1 << 60  # version 1 of cgroups spells "no limit" as a number above this


def cache_room() -> int:
    """The bytes that no program has taken, in the machine and under every cgroup's limit."""
    return _room_at(int(monotonic()))


def exceeds(size: float) -> bool:
    """Whether this many bytes do not fit in the `cache_room`."""
    return size > _MIN_ROOM and size > cache_room()


@lru_cache(maxsize=1)
def _room_at(second: int) -> int:
    rooms = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with suppress(OSError, KeyError, ValueError):  # not Linux
        rooms.append(_numbers(_PROC / "meminfo")["MemAvailable:"] << 10)
    with suppress(OSError, KeyError, ValueError):
        rooms.extend(_under_limits())
    return max(_MIN_ROOM, min(rooms))


def _numbers(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}


def _under_limits() -> Iterator[int]:
    """What is left in this process's cgroup, and in each above it, if it has a limit."""
    lines = (line.split(":", 2) for line in (_PROC / "self/cgroup").read_text().splitlines())
    groups = {kind: path.lstrip("/") for _, kinds, path in lines for kind in kinds.split(",")}
    if "memory" in groups:  # version 1
        top, own, total = _CGROUPS / "memory", Path(groups["memory"]), "total_"
        limits, usage = ["memory.limit_in_bytes"], "memory.usage_in_bytes"
    else:
        top, own, total = _CGROUPS, Path(groups[""]), ""
        limits, usage = ["memory.max", "memory.high"], "memory.current"
    for group in (own, *own.parents):
        with suppress(FileNotFoundError):  # a container may see its own group as the top one
            texts = [(top / group / name).read_text().strip() for name in limits]
            limit = min(_MAX_LIMIT if text == "max" else int(text) for text in texts)
            if limit < _MAX_LIMIT:
                counts = _numbers(top / group / "memory.stat")
                cached = counts[f"{total}active_file"] + counts[f"{total}inactive_file"]
                yield limit - max(0, int((top / group / usage).read_text()) - cached)
