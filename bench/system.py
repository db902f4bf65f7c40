"""What the benchmarks need from the operating system. The counters and cgroups are Linux's."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class Unavailable(Exception):
    """This machine cannot take the measurement."""


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in files(folder))


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


def read_through(folder: Path) -> None:
    """Reads every file from front to back, which leaves it in the page cache."""
    buffer = bytearray(1 << 20)
    for path in files(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(folder: Path) -> None:
    """Drops synced files from the page cache."""
    if not hasattr(os, "posix_fadvise"):
        raise Unavailable("this system cannot evict files from its cache")
    gc.collect(1)  # pages stay as long as a forgotten reader maps them
    for path in files(folder):
        with _descriptor(path) as descriptor:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def warm_memory(nbytes: int) -> None:
    """Touches and frees memory, since a virtual machine is slow to hand out a fresh page."""
    np.ones(nbytes, np.uint8)


def keep_freed_memory() -> None:
    """Has glibc reuse a freed batch's memory, as the allocator that Arrow brings along does.

    Otherwise it may hand each large batch back to the kernel, and the page faults of the next one
    cost more than reading it. Whether it does depends on what the process allocated before.
    """
    trim_threshold, mmap_threshold = -1, -3
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)


def _counter(file: str, key: str) -> int:
    try:
        return int(Path("/proc/self", file).read_text().split(f"\n{key}:")[1].split()[0])
    except (OSError, IndexError):
        raise Unavailable(f"this system has no {key} in /proc/self/{file}") from None


def bytes_read() -> int:
    """What this process has fetched from the disk so far."""
    return _counter("io", "read_bytes")


def private_memory() -> int:
    return _counter("status", "RssAnon") << 10


def peak_growth(work: Callable[[], Any]) -> int:
    """How far `work` raises this process's resident memory."""
    with suppress(AttributeError):  # freed memory that is still resident would hide the growth
        ctypes.CDLL(None).malloc_trim(0)
    before = _counter("status", "VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    work()
    return (_counter("status", "VmHWM") - before) << 10


def in_child(function: Callable[..., T], *args: Any) -> T:
    """Calls a module-level function in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextmanager
def memory_cap(nbytes: int) -> Iterator[Path]:
    """A cgroup for children to `join`, which caps their memory, page cache included."""
    root = Path("/sys/fs/cgroup")
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = {kind: path.lstrip("/") for _, kind, path in (x.split(":", 2) for x in lines)}
        if "memory" in own:
            parent, limit = root / "memory" / own["memory"], "memory.limit_in_bytes"
        else:  # in version 2, a group that holds processes cannot have capped children
            parent, limit = root / Path(own.get("", "")).parent, "memory.max"
        group = parent / f"colsnap-bench-{os.getpid()}"
        group.mkdir()
        try:
            (group / limit).write_text(str(nbytes))
        except OSError:
            group.rmdir()
            raise
    except OSError as error:
        raise Unavailable(f"may not cap memory with a cgroup: {error}") from None
    try:
        yield group
    finally:
        group.rmdir()


def join(group: Path) -> None:
    """Moves this process into a cgroup. Memory that it already holds is not charged there."""
    try:
        (group / "cgroup.procs").write_text(str(os.getpid()))
    except OSError as error:
        raise Unavailable(f"may not join a cgroup: {error}") from None


def held_memory(group: Path) -> int:
    """What a cgroup's processes hold, apart from the page cache."""
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(counts.get(name, 0)) for name in ("rss", "anon", "shmem"))


def empty(group: Path) -> None:
    """Ends whatever the children that joined a cgroup have left running there."""
    while left := (group / "cgroup.procs").read_text().split():
        for number in left:
            with suppress(ProcessLookupError):
                os.kill(int(number), signal.SIGKILL)
        time.sleep(0.01)
