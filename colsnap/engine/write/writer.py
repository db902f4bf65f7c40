"""The writer: what it writes appears in one atomic commit, or not at all."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypedDict, cast

from colsnap.codecs import features, nest
from colsnap.codecs.aliases import Batch, Element, Spec
from colsnap.codecs.column import UNTYPED, Column
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.cleaning import mention_waste
from colsnap.engine.catalog.group import WrittenShard
from colsnap.engine.catalog.manifest import Manifest
from colsnap.engine.storage import PathLike, StorageOptions, locate, unique_name
from colsnap.engine.write import copying
from colsnap.engine.write.batches import write_batch
from colsnap.engine.write.intake import Compression as Compression
from colsnap.engine.write.intake import Intake
from colsnap.engine.write.sink import SHARD_SIZE, Sink
from colsnap.errors import (
    ConflictError,
    Error,
    ExistsError,
    SpecError,
    UsageError,
)

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Mode: TypeAlias = Literal["create", "overwrite", "append"]
GivenSpec: TypeAlias = "Column | DTypeLike | Mapping[Any, GivenSpec] | tuple[GivenSpec, ...]"
"""A `Spec` in which a bare dtype may stand for a column of scalars."""

MAX_METADATA = 16 << 20


class ShardOptions(TypedDict, total=False):
    """The options of `Writer` that say how to write, and not what."""

    mode: Mode
    compression: Compression
    shard_size: int


class WriterOptions(ShardOptions, total=False):
    """The options of `Writer`, for functions that pass them on."""

    spec: GivenSpec | None
    metadata: Mapping[str, Any] | None
    storage_options: StorageOptions


class Writer:
    """Writes a dataset. As a context manager it commits on a clean exit, never after an exception.

    It has taken its copy by the time `write` or `write_batch` returns. One that raises `SpecError`
    has added nothing, and the writer can go on. Use a writer from one thread at a time.

    Args:
        path: the dataset's folder.
        mode: `"create"` refuses an existing dataset, `"overwrite"` commits a new version with only
            these elements, and `"append"` one with these after the others.
        compression: None, `"snappy"`, `"zstd"` or `"zstd:LEVEL"`, or a dict of these by column.
        shard_size: about how many bytes go in each shard, before compression.
        spec: a nest of `Column` to enforce. By default it comes from the data.
        metadata: a dict that JSON can hold. An append adds its keys to those that are there.
            By default, that of a dataset which is given to `write_all`.
        storage_options: the endpoint, credentials and other settings for a bucket.

    Attributes:
        manifest: what the last commit published, or None before the first.
        settings: what a task needs in order to write shards as this writer would.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        mode: Mode = "create",
        compression: Compression = None,
        shard_size: int = SHARD_SIZE,
        spec: GivenSpec | None = None,
        metadata: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if mode not in ("create", "overwrite", "append"):
            raise UsageError(f"mode must be 'create', 'overwrite' or 'append', found {mode!r}")
        self.root = locate(path, storage_options)
        self._mode, self._metadata = mode, _checked_metadata(metadata)
        self._inherits_metadata = metadata is None
        self._inherited: dict[str, Any] = {}
        self.manifest: Manifest | None = None
        if mode == "create" and versions.numbers(self.root):
            raise self._exists()
        base = versions.base_for_commit(self.root) if mode != "create" else None
        self._extended = base if mode == "append" else None
        start = None if spec is None else nest.as_spec(spec)
        if base and mode == "append" and not _is_blank(base):
            start = None if start is None else nest.with_classes_of(base.spec, start)
            joined = base.spec if start is None else nest.join_specs(base.spec, start)
            start = joined if start is None else nest.unflatten(joined, nest.match(joined, start))
        first = base.count if base and mode == "append" else 0
        self._sink = Sink(self.root, shard_size)
        self._intake = Intake(self._sink, start, spec is not None, first, compression)
        self.settings = (start, spec is not None, compression, shard_size)
        self._made = self.root.make_folder()
        self._ended: str | None = None

    def _exists(self) -> ExistsError:
        return ExistsError(
            f"there is a dataset at {self.root} already; use mode='overwrite' or mode='append'"
        )

    def __len__(self) -> int:
        """The elements so far, with those that were there before an append."""
        return self._intake.count

    def write(self, element: Element) -> None:
        """Add one element."""
        if self._ended:
            raise UsageError(self._ended)
        try:
            self._intake.write(element)
        except BaseException as error:
            self._fail(error)
            raise

    def write_all(self, elements: Iterable[Element]) -> None:
        """Add each of `elements`.

        A dataset or a view brings its spec and metadata, unless the writer was given its own. Keys
        of metadata that the target has already keep their values.
        """
        if self._ended:
            raise UsageError(self._ended)
        write: Callable[[Element | Batch], None] = self._intake.write
        if (source := copying.source_behind(elements)) is not None:
            if self._inherits_metadata:
                self._inherited = _checked_metadata(source.metadata | self._inherited)
            if copying.has_same_columns(source, spec := self._intake.spec):
                write, elements = self._intake.write_batch, copying.batches_of(source, spec)
        for element in elements:
            try:
                write(element)
            except BaseException as error:
                self._fail(error)
                raise

    def write_through(self, elements: Iterable[Element]) -> Iterator[Element]:
        """Add each of `elements`, and then yield it. For colsnap's use."""
        write = self._intake.write
        for element in elements:
            write(element)
            yield element

    def write_batch(self, batch: Batch) -> None:
        """Add elements, nested as one is, with an array or a list of rows at each leaf."""
        if self._ended:
            raise UsageError(self._ended)
        try:
            write_batch(self._intake, batch)
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, SpecError):  # rows may be lost, so no commit may follow
            self._end(f"this writer failed earlier, and cannot go on: {error!r}")

    def commit(self) -> None:
        """Publish what is written so far, and go on. Once this returns, it survives a power cut."""
        if self._ended:
            raise UsageError(self._ended)
        try:
            self._commit()
        except BaseException as error:
            self._end(f"a commit failed, and this writer cannot go on: {error!r}")
            raise

    def _commit(self) -> None:
        self._intake.drain()
        if self.manifest and not self._sink.flush():
            return
        self.manifest = self._sink.commit(self._mode, self._change)
        if self._mode == "overwrite" and self.manifest.version > 2:
            mention_waste(self.root, self.manifest)
        self._mode, self._extended, self._made = "append", self.manifest, []

    def _change(self, base: Manifest | None, written: list[WrittenShard]) -> Manifest:
        return self.manifest_after(base, self._intake.spec, written)

    def manifest_after(
        self, base: Manifest | None, found: Spec | None, written: list[WrittenShard]
    ) -> Manifest:
        """`base` with shards of the spec `found`, as this writer's mode says. For colsnap's use."""
        spec = UNTYPED if found is None else found
        if base and self._mode == "create":
            raise self._exists()
        if self._extended and (base is None or base.lineage != self._extended.lineage):
            raise ConflictError(f"{self.root} was replaced while this writer was appending to it")
        if self._extended and base and base.renames != self._extended.renames:
            raise ConflictError(f"columns of {self.root} were renamed while this writer was open")
        appends = base is not None and self._mode == "append"
        if base is None or not appends or _is_blank(base):
            lineage = base.lineage if base and appends else unique_name()
            target = replace(
                Manifest.empty(spec, lineage), condemned=base.condemned if base else []
            )
        else:
            target = base
            features.check_noted_classes(base.metadata, self._inherited | self._metadata, base.spec)
            try:
                spec = base.spec if found is None else nest.join_specs(base.spec, spec)
            except SpecError as error:
                raise ConflictError(f"another writer changed {self.root} first: {error}") from None
        metadata = self._inherited | (base.metadata if base and appends else {}) | self._metadata
        return replace(
            target.appended(written, spec), metadata=features.with_classes_of(spec, metadata)
        )

    def close(self) -> None:
        """Commit, and end the writer."""
        if self._ended != _CLOSED:
            self.commit()
            self._end(_CLOSED)

    def abort(self) -> None:
        """End the writer, and delete what it has not committed."""
        self._end(_CLOSED)

    def _end(self, why: str) -> None:
        self._ended = why
        self._sink.close()
        made, self._made = self._made, []
        with suppress(Error):  # only empty folders go
            for folder in (
                [self.root / "shards", self.root / "versions", *made[::-1]] if made else []
            ):
                folder.delete()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abort()


_CLOSED = "this writer is closed"
_MUST_YIELD = "the function must yield its elements, but it returned"


def elements_of(given: object, rule: str = _MUST_YIELD) -> Iterable[Element]:
    """What a user gave, once it is known to be a series of elements."""
    if isinstance(given, Mapping | str | bytes) or not (
        isinstance(given, Iterable) or hasattr(given, "__getitem__")
    ):
        found = "None" if given is None else f"a {type(given).__name__}"
        hint = (
            "; a dict of columns is a batch, as for Writer.write_batch"
            if isinstance(given, Mapping)
            else ""
        )
        raise UsageError(f"{rule} {found}{hint}")
    return cast(Iterable[Element], given)


def _is_blank(manifest: Manifest) -> bool:
    """Whether nothing has fixed even the nesting."""
    return manifest.spec == UNTYPED and not manifest.count


def _checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        given = dict(metadata or {})
        text = json.dumps(given, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a dict that JSON can hold: {error}") from None
    if len(text) > MAX_METADATA:
        raise UsageError(f"metadata takes {len(text)} bytes, and the limit is {MAX_METADATA}")
    _check_keys(given, 0)
    return dict(json.loads(text))


def _check_keys(node: object, depth: int) -> None:
    if depth > nest.MAX_DEPTH:
        raise UsageError(f"metadata may be nested at most {nest.MAX_DEPTH} levels deep")
    if isinstance(node, dict) and (odd := [key for key in node if not isinstance(key, str)]):
        raise UsageError(
            f"metadata keys must be strings, or JSON would change them: found {odd[0]!r}"
        )
    if isinstance(node, dict | list | tuple):
        for item in node.values() if isinstance(node, dict) else node:
            _check_keys(item, depth + 1)
