"""Tells slow storage what a stream is about to read, so that it can fetch that meanwhile.

A source is cold while its reads have to wait for a disk or a bucket. A global shuffle then
announces the elements of its next read. Lanes and block shuffles announce whole blocks, since they
will soon need every element in them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from typing import TypeAlias

from colsnap.engine.read.source import Source
from colsnap.engine.storage import allowance
from colsnap.index.picks import Picks, as_array
from colsnap.index.schedule import Run, Schedule
from colsnap.index.shuffle import Order
from colsnap.views.open_blocks import OpenBlocks

PlannedReads: TypeAlias = Iterator[tuple[Run, Picks]]
"""Reads that are yet to be made: the steps of each, and the elements that those take."""

_COLD_ROWS = 256  # about as many requests as a disk's queue holds


def announce(
    reads: PlannedReads, source: Source, order: Order, schedule: Schedule, here: bool
) -> PlannedReads:
    """The same steps. While the source is cold, it hears of each read before that is made.

    Unless the reads are made `here`, only whole blocks are announced, since caches share those.
    """
    if type(order) is Order:  # storage reads ahead of a scan by itself
        return reads
    by_rows = _one_read_ahead(reads, source) if here else reads
    if not order.reach:
        return by_rows
    return chain(_blocks_ahead(reads, OpenBlocks(source, order, schedule, holds=here)), by_rows)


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


def _blocks_ahead(reads: PlannedReads, blocks: OpenBlocks) -> PlannedReads:
    """The reads, for as long as whole blocks are worth fetching."""
    is_finalizing = sys.is_finalizing  # by then this module may have been emptied
    try:
        for run, picks in reads:
            goes_on = blocks.prepare(run)
            if not goes_on:
                blocks.close()
            yield run, picks
            if not goes_on:
                return
    finally:
        if not is_finalizing():
            blocks.close()
