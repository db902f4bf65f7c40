"""A remap agrees with a list from which rows are deleted and in which they are replaced."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from colsnap.codecs.chunk import expand
from colsnap.index.remap import Remap, rows_between

ROWS = st.integers(0, 49)


@given(st.lists(ROWS, unique=True), st.lists(ROWS), ROWS, ROWS)
def test_elements_lead_to_their_rows_and_back(deleted, replaced, start, size):
    latest = {row: 50 + place for place, row in enumerate(replaced)}
    kept = [row for row in range(50) if row not in deleted]
    rows, indices = [latest.get(row, row) for row in kept], np.arange(len(kept))
    remap = Remap(50, np.array(deleted, np.int64), np.array(replaced, np.int64))
    assert rows_between(np.array(sorted(deleted), np.int64), indices).tolist() == kept
    assert remap.rows_of(indices).tolist() == [*map(remap.row_of, range(len(kept)))] == rows
    if wanted := rows[start : start + size]:
        assert expand(*remap.ranges(start, start + len(wanted))).tolist() == wanted
    found = [index for span in remap.elements_at(start, start + size) for index in range(*span)]
    assert found == [index for index, row in enumerate(rows) if start <= row < start + size]
