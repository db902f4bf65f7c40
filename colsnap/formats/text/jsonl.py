"""JSON Lines, and JSON arrays.

A block whose types are known already goes through `json_arrow`. Any other is split into the text of
each top-level value, which a JSON column stores as it is and any other column has parsed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from colsnap.codecs import json_text, nest
from colsnap.codecs.aliases import Batch
from colsnap.codecs.arrow import inward
from colsnap.codecs.arrow_arrays import from_numbers
from colsnap.codecs.column import JSON
from colsnap.engine.storage import Location
from colsnap.errors import Error, FormatError, UsageError
from colsnap.formats import table
from colsnap.formats.base import streams
from colsnap.formats.base.foreign import Foreign, Request
from colsnap.formats.text import blocks, json_arrow, json_kinds, json_records, json_rows
from colsnap.formats.text.guessing import Parser, open_text
from colsnap.formats.text.json_export import target
from colsnap.formats.text.json_kinds import ABSENT, IRREGULAR, Kind
from colsnap.formats.text.json_records import Records
from colsnap.formats.text.json_rows import Rows, rows_of, stray
from colsnap.formats.text.json_specified import Specified

__all__ = ["read", "recognises", "target"]

MAX_KEYS = 10_000
_FEW_KEYS = 256

Kinds: TypeAlias = "dict[str | None, Kind]"
"""The kind of each top-level key's values. Where rows are no objects, the one key is None."""


_LOOKS_LIKE_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"([^"\\\0-\x1f]|\\.)*"\s*:')


def recognises(file: Location, head: bytes) -> bool:
    """By its name, or else by an object at its start, unless its name is another format's."""
    suffix = blocks.suffix_of(file)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    if any(suffix in format.suffixes for format in table.FORMATS):
        return False
    return bool(_LOOKS_LIKE_JSON.match(streams.open_contents(file, head).read(1024).tobytes()))


def read(request: Request) -> Foreign:
    """An element for each value. A spec that is just `"json"` keeps each whole."""
    return open_text("JSON Lines", _Inferred if request.spec is None else Specified, request)


class _Inferred(Parser[Records, Kinds]):
    def pieces(self, file: Location) -> Iterator[Records]:
        return json_records.records(file, self.options.encoding)

    def parse(self, piece: Records, known: Kinds | None) -> tuple[Kinds | None, Iterator[Batch]]:
        if known and None not in known:
            with suppress(*json_arrow.DECLINED):
                return self._through_arrow(piece, known)
        if not (start := re.search(rb"\S", piece.block.data.data)):
            return known, iter(())
        whole = start[0] != b"{" if known is None else None in known
        rows = rows_of(piece, whole)
        if whole and True in (objects := [bytes(t[:1]) == b"{" for t in rows.texts(None)]):
            raise stray(piece, objects.index(True))
        keys = list(dict.fromkeys(chain(known or (), chain.from_iterable(rows.rows))))
        keys = keys if whole else self._wanted(keys, known or {}, rows)
        step = json_rows.BATCH_CELLS // max(1, len(keys))

        @lru_cache(len(keys))  # all are parsed once, unless there are several steps
        def values(start: int, key: str | None) -> list[Any]:
            return some(start).values(key)

        def some(start: int) -> Rows:
            return Rows(piece, start, rows.rows[start : start + step])

        starts = range(0, len(rows.rows), step)
        for first in starts:
            part = some(first)
            settled = {key for key, kind in (known or {}).items() if _is_json(kind)}
            found = {
                key: IRREGULAR if key in settled else _kind_of(part, values(first, key))
                for key in keys
            }
            known = found if known is None else self.join(known, found)

        def batches(kinds: Kinds) -> Iterator[Batch]:
            for first in starts:
                part = some(first)
                yield self._picked(
                    {
                        key: part.json_chunk(part.texts(key))
                        if _is_json(kind)
                        else _from_values(part, key, values(first, key), kind)
                        for key, kind in kinds.items()
                    }
                )

        return known, batches(known or {})

    def _through_arrow(self, piece: Records, known: Kinds) -> tuple[Kinds, Iterator[Batch]]:
        parsed, added = json_arrow.parse(piece.block.data, known)
        found = self.join(known, added)
        specs = {key: json_kinds.spec_of(kind) for key, kind in found.items()}
        if JSON in nest.flatten(specs).values():
            raise json_arrow.Doubt
        return found, map(self._picked, [_from_array(parsed, specs)])

    def _wanted(self, keys: list[Any], known: Kinds, rows: Rows) -> list[Any]:
        """The keys to follow. Arrow must know them all, so a few are kept though not wanted."""
        if self.columns is not None and len(keys) > _FEW_KEYS:
            tops = {name[0] if isinstance(name, tuple) else name for name in self.columns}
            paths = [f"{name}/" for name in tops]
            return [k for k in keys if k in known or any(p.startswith(f"{k}/") for p in paths)]
        if len(keys) > MAX_KEYS or not json_kinds.is_unicode(keys):
            many = f"there are more than {MAX_KEYS:,} top-level keys"
            raise FormatError(
                f"{rows.place(len(rows.rows) - 1)}: by here "
                f"{many if len(keys) > MAX_KEYS else 'a key is not Unicode'}; name some with "
                "columns= (--columns), or keep each row whole with spec='json'"
            )
        return keys

    def _picked(self, by_key: dict[Any, Any]) -> Any:
        whole = by_key.get(None, by_key)
        if self.columns is None:
            return whole
        return nest.select(whole, nest.names_under(whole, self.columns))

    def _spec(self, known: Kinds) -> Any:
        return self._picked({key: json_kinds.spec_of(kind) for key, kind in known.items()})

    def join(self, first: Kinds, second: Kinds) -> Kinds:
        return {
            key: json_kinds.join(first.get(key, ABSENT), second.get(key, ABSENT))
            for key in first | second
        }

    def suits(self, before: Kinds, after: Kinds) -> bool:
        return not self.doubt(before) and json_kinds.suits(self._spec(before), self._spec(after))

    def doubt(self, known: Kinds) -> Callable[[Sequence[Location]], Error] | None:
        if self.columns is None:
            return None if known else lambda files: FormatError(f"no row of {files[0]} has a key")
        try:
            self._spec(known)
        except UsageError as error:
            return partial(_in_files, str(error))
        return None


def _in_files(problem: str, files: Sequence[Location]) -> Error:
    return UsageError(f"{files[0]}: {problem}")


def _is_json(kind: Kind) -> bool:
    return bool(json_kinds.spec_of(kind) == JSON)


def _kind_of(rows: Rows, values: list[Any]) -> Kind:
    """The kind of the values under a key, which some of the rows may lack."""
    return json_kinds.kind_of(values if len(values) == len(rows.rows) else [*values, None])


def _from_values(rows: Rows, top: str | None, values: list[Any], kind: Kind) -> Any:
    """Values from the rows that have the key `top`, as a chunk for all rows or a nest of them."""
    spec = json_kinds.spec_of(kind)
    if kind.fields and isinstance(spec, dict):
        return {
            key: _from_values(rows, top, [value[key] for value in values], field)
            for key, field in kind.fields.items()
        }
    if spec == JSON:
        return rows.json_chunk(rows.each(json_text.encode, values))
    array = json_kinds.array_of(values, json_kinds.type_of(kind))
    if len(values) < len(rows.rows):
        having = np.frombuffer(bytes(rows.having(top)), bool)
        array = array.take(from_numbers(having.cumsum() - 1, valid=having))
    return _from_array(array, spec)


def _from_array(array: pa.Array, spec: Any) -> Any:
    if isinstance(spec, dict):
        return {key: _from_array(array.field(key), child) for key, child in spec.items()}
    chunk = inward.chunk_of(array, spec, False, "")
    chunk.owned = True
    return chunk
