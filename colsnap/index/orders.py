"""From `iterate`'s options to an order."""

from __future__ import annotations

from typing import Any

import numpy as np

from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.index.lanes import LANES, MAX_LANES, Lanes, Spread
from colsnap.index.shuffle import BlockShuffled, Order, Shuffled, block_length


def order_of(
    count: int,
    nbytes: int,
    shuffle: Any,
    seed: Any,
    salt: str = "",
    lanes: Any = None,
    block: int | None = None,
    spread: Spread | None = None,
) -> Order:
    """The order that the options ask for, over `count` elements of `nbytes` in all.

    `block` is the length of blocks that a saved state recorded.
    """
    seed, kind = whole("seed", seed), shuffle if isinstance(shuffle, str) else None
    if kind == "lanes":
        if (lanes := whole("lanes", LANES if lanes is None else lanes, 1)) > MAX_LANES:
            raise UsageError(f"lanes must be at most {MAX_LANES}, found {lanes}")
        spread = spread or Spread(nbytes / max(1, count))
        piece = block or spread.piece(count, lanes)
        nbytes = min(nbytes, round(spread.row_bytes * count))  # elements may overlap
        return Lanes(count, seed, salt, lanes, piece, nbytes, spread.grain)
    if lanes is not None:
        raise UsageError(f"lanes= goes with shuffle='lanes', and shuffle is {shuffle!r:.80}")
    if kind == "blocks":
        return BlockShuffled(count, seed, salt, block or block_length(count, nbytes), nbytes)
    if not isinstance(shuffle, bool | np.bool_):
        raise UsageError(f"shuffle must be True, False, 'lanes' or 'blocks', found {shuffle!r:.80}")
    return Shuffled(count, seed, salt) if shuffle else Order(count)
