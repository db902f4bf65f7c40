"""The forms that a column can have. Each is one class, which alone knows its rows' bytes."""

from __future__ import annotations

from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Form
from colsnap.codecs.forms.blob import Blob
from colsnap.codecs.forms.json import Json
from colsnap.codecs.forms.numbers import Fixed, Variable
from colsnap.codecs.forms.paged import Paged
from colsnap.codecs.forms.strings import Bytes, Text
from colsnap.codecs.forms.untyped import Untyped

FORMS: list[type[Form]] = [Fixed, Variable, Json, Text, Bytes, Blob, Paged, Untyped]


def form_of(column: Column) -> Form:
    """A column's form: the first in `FORMS` that holds it."""
    for form in FORMS:
        if form.holds(column):
            return form(column)
    raise NotImplementedError(f"no form holds {column}")
