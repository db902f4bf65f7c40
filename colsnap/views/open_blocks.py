"""The blocks that one rank is reading, and those that it will read next.

Every so often the rank looks at its own coming steps. The blocks of the next few are due, and those
of the steps one `reach` further on are started, so that they have arrived when their turn comes.
"""

from __future__ import annotations

from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.engine.read.ahead import Need
from colsnap.engine.read.source import Source
from colsnap.engine.storage import allowance
from colsnap.index.picks import as_array
from colsnap.index.schedule import Run, Schedule
from colsnap.index.shuffle import Order

_LOOKS = 8  # in one reach
_MAX_LOOKED_AT = 1 << 16  # elements, in one look
_RANKS_PER_MACHINE = 8
_WORTH_A_REQUEST = 1 << 20  # a request of its own pays if it avoids fetching this many bytes
# The room that blocks need, in windows: with the last still leaving, and with the next too.
_WINDOWS_OPEN = 1.5
_WINDOWS_AHEAD_IN_MEMORY, _WINDOWS_AHEAD_IN_CACHE = 2.5, 1.9
_WINDOWS_AT_EASE = 5  # in a smaller cache, or in memory, the next wait until the last have left
_EARLY = 1.25  # how far the blocks that are open may grow before a read needs them


def _rows(blocks: list[range]) -> int:
    return sum(map(len, blocks))


class OpenBlocks:
    """Follows one rank's reads, which should rise. It only advises the source.

    Args:
        holds: whether this process makes the reads, and so gains from holding a lane's blocks.
        fetches: whether it starts blocks ahead. A loader does that for its workers.
        copies: how many of this rank's processes hold the same blocks.
    """

    def __init__(
        self,
        source: Source,
        order: Order,
        schedule: Schedule,
        holds: bool,
        fetches: bool = True,
        copies: int = 1,
    ) -> None:
        self._source, self._order, self._schedule = source, order, schedule
        self._holds, self._fetches = holds and bool(order.lanes), fetches
        self._copies = copies
        self._remote = roots = [origin.root for origin in source.origins() if origin.root.is_remote]
        self._cache = min((root.cache_room() for root in roots), default=None)
        self._never_stays = allowance.exceeds(source.nbytes)
        self._prepared: range | None = None  # the positions that the due blocks are for
        self._due, self._coming = dict[range, None](), dict[range, None]()

    @classmethod
    def of_worker(
        cls, source: Source, order: Order, schedule: Schedule, workers: int
    ) -> OpenBlocks | None:
        """For a loader's worker, if holding whole blocks costs less than checking its rows' own."""
        blocks = cls(source, order, schedule, holds=True, fetches=False, copies=workers)
        pays = order.lanes and blocks._cache is not None and source.step(BLOCK_BYTES) > 1
        return blocks if pays else None

    def _window(self, ranks: int) -> float:
        """The bytes that so many neighbouring ranks have open."""
        world_size, lanes = self._schedule.world_size, max(1, self._order.lanes)
        return self._order.window * -(-lanes * min(ranks, world_size) // world_size) / lanes

    def _has_room(self, in_memory: float, in_cache: float) -> bool:
        if self._cache is not None:
            return self._window(1) * in_cache <= self._cache
        return not allowance.exceeds(self._window(_RANKS_PER_MACHINE) * in_memory)

    def _is_at_ease(self) -> bool:
        needed = self._window(_RANKS_PER_MACHINE) * _WINDOWS_AT_EASE
        return self._cache is not None and needed <= self._cache

    def _pays(self) -> bool:
        """Among many ranks, a machine needs so little of a block that single rows are cheaper."""
        elsewhere = self._schedule.world_size // max(1, self._order.lanes) - _RANKS_PER_MACHINE
        wanted = elsewhere <= self._source.step(_WORTH_A_REQUEST)
        return wanted and self._has_room(_WINDOWS_OPEN, _WINDOWS_OPEN)

    def _is_failing(self) -> bool:
        return any(root.is_failing() for root in self._remote)

    def prepare(self, run: Run) -> bool:
        """Get the blocks for a read. False if rows are better read one by one, from here on."""
        prepared = self._prepared
        if prepared and prepared.start <= run.position and run.end <= prepared.stop:
            return True
        if not self._pays():
            return False
        if self._is_failing():  # begin anew once a read has got through
            self.close()
            self._prepared = None
        elif prepared is None:  # the first batch waits for nothing but its own blocks
            self._prepared = range(0)
            # From a bucket even that needs them whole, or it would be a request a row.
            if self._cache is not None:
                self._turn_to(self._blocks(run), [])
        elif self._never_stays or self._source.is_cold():
            self._look(run)
        elif self._due:
            self.close()
        return True

    def _look(self, run: Run) -> None:
        schedule, stride = self._schedule, self._schedule.batch_size * self._schedule.world_size
        reach = -(-self._order.reach // stride)
        steps = max(run.steps, min(reach // _LOOKS, _MAX_LOOKED_AT // schedule.batch_size))
        span, coming = schedule.run(run.position, steps) or run, []
        due = self._blocks(span)
        staying = [block for block in due if block in self._due]
        if self._order.lanes and self._due and _rows(due) > _EARLY * _rows(staying):
            # Lanes turn to new blocks all at once, so go read by read, or both sets stay open.
            span, due = run, list(dict.fromkeys(staying + self._blocks(run)))
        self._prepared = range(span.position, span.end)
        if self._fetches and self._has_room(_WINDOWS_AHEAD_IN_MEMORY, _WINDOWS_AHEAD_IN_CACHE):
            if self._order.lanes and not self._is_at_ease():
                reach -= 3 * steps
            later = schedule.run(run.position + max(reach, steps) * stride, steps)
            coming = self._blocks(later) if later and later.epoch == run.epoch else []
        self._turn_to(due, coming)

    def _blocks(self, run: Run) -> list[range]:
        blocks = self._order.blocks(run.epoch, self._order.deal(run))
        if run.size == self._schedule.batch_size:
            return blocks
        # An epoch's short last step is shared out unevenly, and may stray into others' lanes.
        return [block for block in blocks if block in self._due] if self._due else blocks

    def _turn_to(self, due: list[range], coming: list[range]) -> None:
        before, self._due = self._due, dict.fromkeys(due)
        new = [block for block in due if block not in before]
        unheard = [
            b for b in dict.fromkeys(new + coming) if b not in self._coming and b not in before
        ]
        self._announce(unheard, "later")
        self._coming = {b: None for b in [*self._coming, *unheard] if b not in self._due}
        fits = not allowance.exceeds(
            self._window(_RANKS_PER_MACHINE) * _WINDOWS_OPEN * self._copies
        )
        self._announce(new, "hold" if self._holds and fits else "now")
        if self._holds:
            self._announce([block for block in before if block not in self._due], "drop")

    def _announce(self, blocks: list[range], need: Need) -> None:
        for block in blocks:
            if need != "drop" and self._is_failing():
                return  # or each block would wait out its retries before a read could fail
            self._source.announce(as_array(block), need)

    def close(self) -> None:
        """Let go of the blocks that are held."""
        self._turn_to([], [])
        self._coming = {}
