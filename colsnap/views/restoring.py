"""A cursor in a stream, whose state may settle more of the order than the options do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from colsnap.index.cursor import Cursor, as_state
from colsnap.index.mixing import Mixed
from colsnap.index.progress import is_block, options_of
from colsnap.views.mix import Mixture
from colsnap.views.stream import Stream


class StreamCursor(Cursor):
    """Takes from a state the length of its blocks, and where each dataset of a mix stands."""

    _stream: Stream

    def _state_at(self, position: int) -> dict[str, Any]:
        state = super()._state_at(position)
        if isinstance(order := self._stream.order, Mixed):
            state["datasets"] = order.entries(position)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, whatever batch size and world size it was saved under."""
        source, order, state = self._stream.source, self._stream.order, as_state(state)
        if isinstance(source, Mixture):
            order, state = source.restored(order, state)
        elif "block" in order.identity and is_block(block := state.get("block")):
            order = source.own_order(**options_of(order.identity), block=block)
        stream = replace(self._stream, order=order)
        identity = self._identity.plus(order.identity)
        position = self._position_in(state, identity)
        with self._lock:
            self._stream, self._identity = stream, identity
            self._move(position)
