"""Cuts chunks into shards, and writes each on a thread while the next one fills."""

from __future__ import annotations

import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Container
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import IO, NamedTuple, TypeAlias

from colsnap.codecs import compression
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.codecs.forms.layout import Encoder
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.group import WrittenShard
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.catalog.shard import write_shard
from colsnap.engine.storage import Location, unique_name
from colsnap.errors import CommitUnknownError, ConflictError, Error, ExistsError, UsageError

Change: TypeAlias = Callable[[Manifest | None, list[WrittenShard]], Manifest]

SHARD_SIZE = 128 << 20
_CHUNK_COST = 400  # the Python objects around a chunk, which many tiny batches add up


class Mark(NamedTuple):
    """A moment that a sink can go back to."""

    columns: dict[str, Column]
    pending: list[list[Chunk]]
    batches: int
    size: int
    shards: int


class Sink:
    """Takes rows as a chunk for each column. It holds at most two shards in memory.

    Attributes:
        writer_id: the start of the name of each shard that it writes.
    """

    def __init__(self, root: Location, shard_size: int) -> None:
        if not hasattr(shard_size, "__index__") or shard_size < 1:
            raise UsageError(f"shard_size must be a positive number of bytes, found {shard_size!r}")
        self.root, self.shard_size, self.writer_id = root, int(shard_size), unique_name()
        self._encoders: dict[str, Encoder] = {}
        self._lease: IO[bytes] | None = None
        self._columns: dict[str, Column] = {}
        self._pending: list[list[Chunk]] = []
        self._size = self._named = 0
        self._shards: list[Future[WrittenShard]] = []
        self._unpublished: list[str] = []
        self._thread: threading.Thread | None = None
        self._process = os.getpid()

    def start(self, settings: dict[str, compression.Setting | None]) -> None:
        """Name the columns to come, with their compression. No rows may be waiting."""
        self._encoders = {name: Encoder(setting) for name, setting in settings.items()}

    def add(self, chunks: list[Chunk], borrowed: Container[int] = ()) -> None:
        """Add rows, in columns at least as wide as all before.

        The chunks at the `borrowed` places are the caller's memory, and are not used afterwards.
        """
        self._refuse_fork()
        self._widen(dict(zip(self._encoders, [chunk.column for chunk in chunks], strict=True)))
        count, done, used = chunks[0].count, 0, 0

        def size(rows: int) -> int:
            return sum(chunk.size(rows) for chunk in chunks)

        total, in_place = size(count), False
        while done < count:
            limit = used + self.shard_size - self._size
            stop = (
                count if total <= limit else bisect_right(range(count), limit, done, key=size) - 1
            )
            if stop <= done and self._pending:
                self._seal()
                continue
            stop = max(stop, done + 1)
            piece = [chunk.slice(done, stop) for chunk in chunks]
            # What fills a shard goes to the disk straight from the caller's memory.
            lend = bool(borrowed) and stop < count and total > self.shard_size // 2
            self._pending.append(
                [c.copy() if at in borrowed and not lend else c for at, c in enumerate(piece)]
            )
            in_place |= lend
            reached = total if stop == count else size(stop)
            self._size += reached - used
            done, used = stop, reached
            if done < count or len(self._pending) * len(chunks) * _CHUNK_COST > max(
                self.shard_size, 1 << 26
            ):
                self._seal()
        if in_place:
            self._shards[-1].result()

    def _refuse_fork(self) -> None:
        if os.getpid() != self._process:
            raise UsageError("a writer belongs to the process that made it, not to a forked one")

    def _widen(self, columns: dict[str, Column]) -> None:
        if self._pending and columns != self._columns:
            # Each earlier None of a column that now has a shape would need a slot of that shape.
            slots = sum(
                column.slot_bytes
                for name, column in columns.items()
                if self._columns[name].stored_as == "untyped"
            )
            self._size += slots * sum(batch[0].count for batch in self._pending)
            if self._size > self.shard_size:
                self._seal()
        self._columns = columns

    def _seal(self) -> None:
        if self._shards:
            self._shards[-1].result()  # bounds memory, and reports a failed write
        name, self._named = f"{self.writer_id}-{self._named}", self._named + 1
        self._unpublished.append(name)
        future: Future[WrittenShard] = Future()

        def write(columns: dict[str, Column], batches: list[list[Chunk]]) -> None:
            try:
                future.set_result(self._write(name, columns, batches))
            except BaseException as error:
                future.set_exception(error)

        # Not an executor, which would refuse the work once the main thread has ended.
        self._thread = threading.Thread(
            target=write, args=(self._columns, self._pending), name="colsnap-writer"
        )
        self._thread.start()
        self._shards.append(future)
        self._pending, self._size = [], 0

    def _write(
        self, name: str, columns: dict[str, Column], batches: list[list[Chunk]]
    ) -> WrittenShard:
        segments, items, raw_sizes = {}, {}, {}
        for (key, column), *stored in zip(columns.items(), *batches, strict=True):
            chunks = [fit.conform(chunk, column) for chunk in stored]
            segments[key] = self._encoders[key].encode(chunks)
            items[key] = sum(len(chunk.values) for chunk in chunks)
            raw_sizes[key] = sum(chunk.size(chunk.count) for chunk in chunks)
        file = versions.shard_file(self.root, name)
        if self._lease is None:
            file.parent.make_folder()
            self._lease = versions.lease_file(self.root, self.writer_id).hold()
        entry, sizes = write_shard(file, name, sum(batch[0].count for batch in batches), segments)
        return WrittenShard(entry, items, sizes, raw_sizes)

    def mark(self) -> Mark:
        """The present moment, for `rewind`."""
        return Mark(self._columns, self._pending, len(self._pending), self._size, len(self._shards))

    def rewind(self, mark: Mark) -> None:
        """Forget the rows that were added since `mark`."""
        self._refuse_fork()
        dropped = self._shards[mark.shards :]
        wait(dropped)
        self._delete(self._unpublished[mark.shards :])
        del self._shards[mark.shards :], self._unpublished[mark.shards :]
        self._columns, self._size = mark.columns, mark.size
        self._pending = mark.pending[: mark.batches]

    def flush(self) -> list[WrittenShard]:
        """Write out the rest. Returns every shard since the last `release`, each synced."""
        self._refuse_fork()
        if self._pending:
            self._seal()
        return [shard.result() for shard in self._shards]

    def release(self) -> None:
        """Give up the shards so far, which a manifest may now name."""
        self._shards, self._unpublished = [], []

    def commit(self, operation: str, change: Change) -> Manifest:
        """Publish `change(newest version, shards since the last commit)`."""
        written, names = self.flush(), self._unpublished
        self.release()  # from here on, even an interrupt may leave them published
        try:
            return versions.commit(self.root, operation, lambda base: change(base, written), names)
        except Error as error:
            # In a bucket, a request that was given up on may still land.
            lost_race = isinstance(error, ConflictError | ExistsError)
            if lost_race or not (self.root.is_remote or isinstance(error, CommitUnknownError)):
                self._delete(names)
            raise

    def close(self) -> None:
        """End the thread, and delete the shards that were not released."""
        if os.getpid() != self._process:  # the parent may have committed them since the fork
            return
        if self._thread and self._thread.is_alive():
            self._thread.join()
        self._delete(self._unpublished)
        self._pending = []
        self.release()
        if self._lease:
            with self._lease, suppress(Error):
                versions.lease_file(self.root, self.writer_id).delete()
            self._lease = None

    def _delete(self, names: list[str]) -> None:
        for name in names:
            with suppress(Error):  # a later clean gets it
                versions.shard_file(self.root, name).delete()
