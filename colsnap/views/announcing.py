"""Tells slow storage what a stream is about to read, so that it can fetch that meanwhile.

A source is cold while its reads have to wait for a disk or a bucket. A global shuffle then
announces the elements of its next read. A block shuffle announces whole blocks, since it will
soon need every element in them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from typing import TypeAlias

import numpy as np

from colsnap.engine.read.source import Source
from colsnap.engine.storage import allowance
from colsnap.index.picks import Picks, as_array
from colsnap.index.schedule import Run, Schedule
from colsnap.index.shuffle import Order

PlannedReads: TypeAlias = Iterator[tuple[Run, Picks]]
"""Reads that are yet to be made: the steps of each, and the elements that those take."""

_SAMPLE = 128  # consecutive positions: enough to meet every block that is being mixed
_LOOKED_AT = 2048  # elements of a read; a block that none of them is in can wait for the next
_RANKS_PER_MACHINE = 8
_COLD_ROWS = 256  # about as many requests as a disk's queue holds
# The memory that a block shuffle needs, in windows: with the last still leaving, and the next too.
_WINDOWS_HELD, _WINDOWS_AHEAD = 1.5, 3
_WORTH_A_REQUEST = 1 << 20  # a request of its own pays if it avoids fetching this many bytes


def announce(
    reads: PlannedReads, source: Source, order: Order, schedule: Schedule, here: bool
) -> PlannedReads:
    """The same steps. While the source is cold, it hears of each read before that is made.

    Unless the reads are made `here`, only whole blocks are announced, since caches share those.
    """
    if type(order) is Order:  # storage reads ahead of a scan by itself
        return reads
    by_rows = _one_read_ahead(reads, source) if here else reads
    # Among many ranks, a machine needs so little of a block that single elements are cheaper.
    ranks_elsewhere = schedule.world_size - _RANKS_PER_MACHINE
    if order.reach and ranks_elsewhere <= source.step(_WORTH_A_REQUEST):
        return chain(_blocks_ahead(reads, source, order, schedule), by_rows)
    return by_rows


def _one_read_ahead(reads: PlannedReads, source: Source) -> PlannedReads:
    yield from islice(reads, 1)  # only a first read can tell whether the source is cold
    reads = _short_while_cold(reads, source)
    for current in reads:
        while source.is_cold() and (following := next(reads, None)):
            # Only the very `take` that was announced gets what was begun: no range, and one step.
            run, indices = following[0], as_array(following[1])
            source.announce(indices[: source.most_gathered], "next")
            yield current
            current = run, indices
        yield current


def _short_while_cold(reads: PlannedReads, source: Source) -> PlannedReads:
    """Each cold row brings whole blocks, and the caller waits for all those of a read."""
    local = cache(lambda: not any(origin.root.is_remote for origin in source.origins()))
    for run, picks in reads:
        steps = max(1, _COLD_ROWS // run.size)
        if steps < run.steps and source.is_cold() and allowance.exceeds(source.nbytes) and local():
            for step in range(0, run.steps, steps):
                yield run.part(step, steps), picks[run.rows(step, steps)]
        else:
            yield run, picks


def _blocks_ahead(
    reads: PlannedReads, source: Source, order: Order, schedule: Schedule
) -> PlannedReads:
    """The reads, until they end or memory no longer holds the blocks that are in use."""
    remote = any(origin.root.is_remote for origin in source.origins())
    never_stays = allowance.exceeds(source.nbytes)

    def has_room(windows: float) -> bool:
        return remote or not allowance.exceeds(order.window * windows)

    # Only the blocks of the last two periods count as announced. Older ones are announced again
    # when they come up in the next epoch, since a cache may have dropped them by then.
    recent, earlier, period_end = set[range](), set[range](), 0
    loading = set[range]()
    for number, (run, picks) in enumerate(reads):
        if not has_room(_WINDOWS_HELD):
            yield run, picks
            return
        # From a bucket even the first read needs whole blocks, or it would be a request a row.
        if (never_stays or source.is_cold()) if number else remote:
            due, coming = order.blocks(as_array(picks[:: len(picks) // _LOOKED_AT + 1])), []
            if number and run.position >= period_end:
                recent, earlier, period_end = set(), recent, run.position + order.reach // 2
                coming = _coming(order, run, schedule) if has_room(_WINDOWS_AHEAD) else []
            for block in due + coming:
                if block not in recent and block not in earlier:
                    source.announce(as_array(block), "later")
                    loading.add(block)
                recent.add(block)
            for block in filter(loading.__contains__, due):
                loading.remove(block)
                source.announce(as_array(block), "now")
        yield run, picks


def _coming(order: Order, run: Run, schedule: Schedule) -> list[range]:
    """This rank's share of the blocks that come next. A machine's ranks share one cache."""
    later = run.offset + order.reach + np.arange(min(_SAMPLE, order.reach))
    if later[-1] >= order.count:
        return []
    ranks = min(schedule.world_size, _RANKS_PER_MACHINE)
    blocks = order.blocks(order.indices(run.epoch, later))
    return [block for block in blocks if hash(block) % ranks == schedule.rank % ranks]
