"""JSON rows in the columns of a spec that the user gives."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Key
from colsnap.codecs.arrow import inward
from colsnap.codecs.column import Column
from colsnap.codecs.forms import fit
from colsnap.codecs.forms.stage import Misfit, encode_rows
from colsnap.engine.storage import Location
from colsnap.errors import SpecError
from colsnap.formats.text import json_arrow, json_records, json_rows
from colsnap.formats.text.guessing import Parser
from colsnap.formats.text.json_kinds import IRREGULAR, Kind
from colsnap.formats.text.json_records import Records
from colsnap.formats.text.json_rows import Rows, rows_of
from colsnap.formats.text.seen import Seen

_SEEN = {"str": Seen.TEXT, "bool": Seen.BOOL, "float64": Seen.FLOAT}
_NAIVE_TIME = re.compile(r"\d{4}-[\d-]+([T ][\d:.]+)?")


class Specified(Parser[Records, bool]):
    """Fits the values to the user's spec, and leaves out the keys that it does not name."""

    def pieces(self, file: Location) -> Iterator[Records]:
        return json_records.records(file, self.options.encoding)

    def parse(self, piece: Records, known: bool | None) -> tuple[bool, Iterator[Batch]]:
        with suppress(*json_arrow.DECLINED):
            return True, iter([self._through_arrow(piece)])
        return True, self._batches(piece)

    def _through_arrow(self, piece: Records) -> Batch:
        if not isinstance(self.spec, dict):
            raise json_arrow.Doubt
        kinds = {str(key): _kind_for(spec) for key, spec in self.spec.items()}
        parsed, _ = json_arrow.parse(piece.block.data, kinds, others="ignore")
        piece.block.check()
        batch = {}
        for key, column in self.spec.items():
            chunk = inward.chunk_of(parsed.field(str(key)), column, True, "")
            batch[key] = replace(fit.fit("", chunk, column, 0, True), owned=True)
        return batch

    def _batches(self, piece: Records) -> Iterator[Batch]:
        by_key = isinstance(self.spec, dict) or hasattr(self.spec, "_fields")
        wanted = (nest.children(self.spec) or {}) if by_key else {None: self.spec}
        rows = rows_of(piece, not by_key).rows
        for first in range(0, len(rows), step := json_rows.BATCH_CELLS // max(1, len(wanted))):
            part = Rows(piece, first, rows[first : first + step])
            found = {key: _under(part, key, spec) for key, spec in wanted.items()}
            yield nest.like(self.spec, found) if by_key else found[None]

    def join(self, first: bool, second: bool) -> bool:
        return True

    def suits(self, before: bool, after: bool) -> bool:
        return True


def _kind_for(spec: Any) -> Kind:
    """The kind of the values that Arrow may parse for a part of a spec."""
    if not isinstance(spec, Column) or spec.classes or spec.kind != "dense" or len(spec.dims) > 1:
        return IRREGULAR
    integer = Seen.INTEGER if "int" in str(spec.dtype) else Seen.IRREGULAR
    item = Kind(_SEEN.get(spec.dtype, integer))
    return Kind(Seen.LIST, item) if spec.dims else item


def _under(rows: Rows, key: Key | None, spec: Any) -> Any:
    """The chunks for one top-level key, or for the whole of each row."""
    name = None if key is None else str(key)
    if isinstance(spec, Column) and spec.is_json:
        chunk = rows.json_chunk(rows.texts(name))
        if spec.optional or not chunk.column.optional:
            return chunk
    present = iter(rows.values(name))
    return _fitted(
        rows, [next(present) if has else None for has in rows.having(name)], spec, name or ""
    )


def _time(value: Any, dtype: np.dtype[Any]) -> Any:
    """A date or time in ISO 8601 as NumPy's, if `dtype` holds it. Anything else as it is."""
    if isinstance(value, str) and _NAIVE_TIME.fullmatch(value):
        with suppress(ValueError):
            if (time := np.datetime64(value)) == time.astype(dtype):
                return time.astype(dtype)
    return value


def _fitted(rows: Rows, values: list[Any], spec: Any, name: str) -> Any:
    def refusal(row: int, expected: object, found: object) -> SpecError:
        column = f", column {name!r}" if name else ""
        return SpecError(f"{rows.place(row)}{column}: expected {expected}, found {found}")

    if (children := nest.children(spec)) is None:
        if spec.stored_as == "numbers" and spec.item_dtype.kind == "M":
            values = [_time(value, spec.item_dtype) for value in values]
        try:
            return encode_rows(values, spec)
        except Misfit as misfit:
            raise refusal(misfit.row, spec, misfit.found) from None
    by_place = type(spec) is tuple
    for row, value in enumerate(values):
        if by_place and isinstance(value, list) and len(value) == len(children):
            values[row] = dict(zip(map(str, children), value, strict=True))
        elif by_place or not isinstance(value, dict | None):
            expected = f"a list of {len(children)}" if by_place else "an object"
            raise refusal(row, expected, f"{value!r:.60}")
    found = {
        key: _fitted(
            rows, [(v or {}).get(str(key)) for v in values], child, f"{name}/{key}".lstrip("/")
        )
        for key, child in children.items()
    }
    return nest.like(spec, found)
